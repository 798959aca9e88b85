/* The threads that run the parallel loops of every model in a process. It is C and C++ alike.
 *
 * A caller offers one share of a loop to each free worker and runs the first share itself. It then
 * takes back the offers that nobody has picked up, so a worker that is asleep or descheduled holds
 * nothing up. Callers that overlap divide the threads among them.
 */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "pool.h"

#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#ifdef __linux__
#include <sys/syscall.h>
#endif

enum { FREE, RESERVED, OFFERED, RUNNING, DONE };
enum { MOST_THREADS = 1024 };

/* A worker stays awake this long, which bridges a model's serial layers and back-to-back runs. */
static const int64_t AWAKE_NS = 1000000;
/* Beyond this it yields as it waits, in case it shares a core with a thread that has work. */
static const int64_t POLITE_NS = 5000;
/* About what it costs to sleep and be woken. */
static const int64_t WAKE_NS = 50000;

/* Neighbouring cache lines are fetched in pairs. */
typedef struct __attribute__((aligned(128))) {
  int state, sleepers;
  int share, status;
  TvmExtShare run;
  void* data;
  TvmExtLoop loop;
} Worker;

static Worker workers[MOST_THREADS - 1];
static __attribute__((aligned(128))) int threads, callers, started;

#define LOAD(place) __atomic_load_n(place, __ATOMIC_SEQ_CST)
#define STORE(place, value) __atomic_store_n(place, value, __ATOMIC_SEQ_CST)
#define ADD(place, amount) __atomic_add_fetch(place, amount, __ATOMIC_SEQ_CST)

static bool change(int* place, int from, int to) {
  return LOAD(place) == from &&
         __atomic_compare_exchange_n(place, &from, to, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
}

static int64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * (int64_t)1000000000 + time.tv_nsec;
}

static void relax(void) {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__) || defined(__arm__)
  __asm__ volatile("yield");
#endif
}

/* `doze` sleeps unless `*place` has changed from `seen`, until a call of `wake`. */
#ifdef SYS_futex
enum { WAIT_PRIVATE = 128, WAKE_PRIVATE = 129 };
static void doze(int* place, int seen) { syscall(SYS_futex, place, WAIT_PRIVATE, seen, NULL); }
static void wake(int* place) { syscall(SYS_futex, place, WAKE_PRIVATE, INT_MAX); }
#else
static pthread_mutex_t bedroom = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t bell = PTHREAD_COND_INITIALIZER;

static void doze(int* place, int seen) {
  pthread_mutex_lock(&bedroom);
  if (LOAD(place) == seen) pthread_cond_wait(&bell, &bedroom);
  pthread_mutex_unlock(&bedroom);
}

static void wake(int* place) {
  (void)place;
  pthread_mutex_lock(&bedroom);
  pthread_cond_broadcast(&bell);
  pthread_mutex_unlock(&bedroom);
}
#endif

static void announce(Worker* worker, int state) {
  STORE(&worker->state, state);
  if (LOAD(&worker->sleepers)) wake(&worker->state);
}

/* Spins, yields and finally sleeps. After a sleep the state may be any. */
static void await(Worker* worker, int wanted, int64_t yield_at, int64_t sleep_at) {
  for (int turn = 1, seen; (seen = LOAD(&worker->state)) != wanted; ++turn) {
    relax();
    if (turn % 16) continue;
    int64_t time = now();
    if (time >= sleep_at) {
      ADD(&worker->sleepers, 1);
      doze(&worker->state, seen);
      ADD(&worker->sleepers, -1);
      return;
    }
    if (time >= yield_at) sched_yield();
  }
}

static void* work(void* argument) {
  Worker* worker = (Worker*)argument;
  for (;;) {
    int64_t time = now();
    await(worker, OFFERED, time + POLITE_NS, time + AWAKE_NS);
    if (!change(&worker->state, OFFERED, RUNNING)) continue;
    worker->status = worker->run(worker->share, &worker->loop, worker->data);
    announce(worker, DONE);
  }
  return NULL;
}

int tvm_ext_pool_launch(TvmExtShare run, void* data, int shares) {
  int size = LOAD(&threads), wanted = size / ADD(&callers, 1) - 1, count = 0;
  Worker* helpers[MOST_THREADS];
  if (shares > 0 && wanted >= shares) wanted = shares - 1;
  for (int at = 0; at < size - 1 && count < wanted; ++at) {
    if (change(&workers[at].state, FREE, RESERVED)) helpers[count++] = &workers[at];
  }
  TvmExtLoop loop = {NULL, count + 1};
  for (int at = 0; at < count; ++at) {
    Worker* helper = helpers[at];
    helper->run = run, helper->data = data, helper->loop = loop, helper->share = at + 1;
    announce(helper, OFFERED);
  }

  int64_t start = now();
  int status = run(0, &loop, data);
  int64_t patience = now() - start + WAKE_NS;
  for (int at = 0; at < count; ++at) {
    if (!change(&helpers[at]->state, OFFERED, FREE)) continue;
    helpers[at] = NULL;
    if (!status) status = run(at + 1, &loop, data);
  }
  /* A helper that is this late has lost its core. Sleeping hands it ours. */
  int64_t late = now() + patience;
  for (int at = 0; at < count; ++at) {
    Worker* helper = helpers[at];
    if (!helper) continue;
    while (LOAD(&helper->state) != DONE) await(helper, DONE, late, late);
    /* A kernel leaves its error with the thread that ran it, so fail again here. */
    if (helper->status && !status) status = run(at + 1, &loop, data) | helper->status;
    STORE(&helper->state, FREE);
  }
  ADD(&callers, -1);
  return status;
}

typedef struct {
  int count;
  void (*task)(void* data, int index);
  void* data;
} Tasks;

static int run_tasks(int share, TvmExtLoop* loop, void* data) {
  Tasks* tasks = (Tasks*)data;
  for (int index = share; index < tasks->count; index += loop->shares) {
    tasks->task(tasks->data, index);
  }
  return 0;
}

void tvm_ext_pool_for(void* unused, int count, void (*task)(void* data, int index), void* data) {
  (void)unused;
  Tasks tasks = {count, task, data};
  tvm_ext_pool_launch(run_tasks, &tasks, count);
}

#ifdef _WIN32 /* It has neither forks nor signals. */
static void watch_forks(void) {}
#else
/* A forked child has none of the other threads. */
static void forget(void) {
  if (started) memset(workers, 0, sizeof(Worker) * (started - 1));
  threads = callers = started = 0;
}

static void watch_forks(void) { pthread_atfork(NULL, NULL, forget); }
#endif

int tvm_ext_pool_start(int size) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, watch_forks);
  if (size > MOST_THREADS) size = MOST_THREADS;
  if (size < 1 || !change(&started, 0, size)) return LOAD(&started);
#ifndef _WIN32
  /* Signals are for the program's own threads. */
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
#endif
  int running = 1;
  pthread_t id;
  while (running < size && !pthread_create(&id, NULL, work, &workers[running - 1])) {
#ifdef __linux__
    pthread_setname_np(id, "tvm_ext");
#endif
    pthread_detach(id);
    ++running;
  }
#ifndef _WIN32
  pthread_sigmask(SIG_SETMASK, &before, NULL);
#endif
  STORE(&threads, running);
  return size;
}
