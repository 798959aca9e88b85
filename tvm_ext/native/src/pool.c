/* The threads that run the parallel loops of every model in a process. It is C and C++ alike.
 *
 * A caller gives itself and each free worker a stretch of a loop's shares: the same from loop to
 * loop, so that a thread finds what it wrote in its own cache. Whoever finishes takes shares from
 * the ends of the others' stretches, so a little core or a sleeping worker holds nothing up.
 * Callers that overlap divide the threads among them.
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

enum { IDLE, OFFERED, RUNNING };
enum { MOST_THREADS = 1024 };

/* A worker stays awake this long, which bridges a model's serial layers and back-to-back runs. */
static const int64_t AWAKE_NS = 1000000;
/* Beyond this it yields as it waits, in case it shares a core with a thread that has work. */
static const int64_t POLITE_NS = 5000;
/* About what it costs to sleep and be woken. */
static const int64_t WAKE_NS = 50000;

/* A stretch of shares is its first, plus its end times this. */
enum { END = 1 << 14 };

/* What a worker waits on, and what others take shares from, are in different pairs of lines:
 * neighbouring cache lines are fetched together. */
typedef struct __attribute__((aligned(128))) {
  int state, sleepers;
  int stretch __attribute__((aligned(128)));
  int place;
  TvmExtShare run;
  void* data;
  TvmExtLoop loop;
  struct Launch* launch;
} Worker;

typedef struct Launch {
  int count, status, failed;
  Worker* members[MOST_THREADS];
} Launch;

static Worker workers[MOST_THREADS - 1];
static __attribute__((aligned(128))) int threads, callers, started, enlisted[MOST_THREADS];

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

/* The next share from the front of a stretch, or from its back; or -1. */
static int take(Worker* owner, bool from_back) {
  for (int seen; seen = LOAD(&owner->stretch), seen % END < seen / END;) {
    if (change(&owner->stretch, seen, from_back ? seen - END : seen + 1)) {
      return from_back ? seen / END - 1 : seen % END;
    }
  }
  return -1;
}

/* Runs a member's own shares, and then those that the others have not begun. */
static void take_part(Worker* self) {
  Launch* launch = self->launch;
  TvmExtLoop loop = self->loop;
  for (int turn = 0; turn < launch->count; ++turn) {
    Worker* owner = turn ? launch->members[(self->place + turn) % launch->count] : self;
    for (int share; (share = take(owner, turn > 0)) >= 0;) {
      int status = self->run(share, &loop, self->data);
      if (status) STORE(&launch->status, status), STORE(&launch->failed, share);
    }
  }
}

static void* work(void* argument) {
  Worker* worker = (Worker*)argument;
  for (;;) {
    int64_t time = now();
    await(worker, OFFERED, time + POLITE_NS, time + AWAKE_NS);
    if (!change(&worker->state, OFFERED, RUNNING)) continue;
    take_part(worker);
    STORE(&worker->state, IDLE);
    if (LOAD(&worker->sleepers)) wake(&worker->state);
  }
  return NULL;
}

/* Makes up to `wanted` of the first `size` workers members. No worker's own line is touched. */
static void enlist(Launch* launch, int size, int wanted) {
  for (int at = 0; at < size && launch->count <= wanted; ++at) {
    if (change(&enlisted[at], 0, 1)) launch->members[launch->count++] = &workers[at];
  }
}

int tvm_ext_pool_launch(TvmExtShare run, void* data, int shares) {
  int size = LOAD(&threads), wanted = size / ADD(&callers, 1) - 1;
  if (shares > 0 && wanted >= shares) wanted = shares - 1;
  Worker self;
  Launch launch;
  launch.members[0] = &self, launch.count = 1, launch.status = 0;
  enlist(&launch, size - 1, wanted);
  int count = launch.count, each = shares > 0 || count == 1 ? 1 : TVM_EXT_SHARES_PER_THREAD;
  TvmExtLoop loop = {NULL, count * each};

  /* Each of these loops touches a line of every worker. Without a fence in it, its misses overlap.
   * All stretches are set before any offer, since a worker may take from any. */
  for (int at = 0; at < count; ++at) {
    Worker* member = launch.members[at];
    member->run = run, member->data = data, member->loop = loop, member->launch = &launch;
    member->place = at;
    __atomic_store_n(&member->stretch, at * each + (at + 1) * each * END, __ATOMIC_RELAXED);
  }
  for (int at = 1; at < count; ++at) {
    __atomic_store_n(&launch.members[at]->state, OFFERED, __ATOMIC_RELEASE);
  }
  __atomic_thread_fence(__ATOMIC_SEQ_CST);
  for (int at = 1; at < count; ++at) {
    if (LOAD(&launch.members[at]->sleepers)) wake(&launch.members[at]->state);
  }

  int64_t start = now();
  take_part(&self);
  /* A helper that is this late has lost its core. Sleeping hands it ours. */
  int64_t end = now(), late = 2 * end - start + WAKE_NS;
  for (int at = 1; at < count; ++at) {
    Worker* helper = launch.members[at];
    change(&helper->state, OFFERED, IDLE);
    while (LOAD(&helper->state) != IDLE) await(helper, IDLE, late, late);
  }
  for (int at = 1; at < count; ++at) {
    __atomic_store_n(&enlisted[launch.members[at] - workers], 0, __ATOMIC_RELEASE);
  }
  ADD(&callers, -1);
  /* A kernel leaves its error with the thread that ran it, so fail again here. */
  return launch.status ? run(launch.failed, &loop, data) | launch.status : 0;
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
  memset(enlisted, 0, sizeof enlisted);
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
