// The threads that oneDNN, and the model's own kernels beside it, run on.
#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>

#include "dnnl.h"
#include "../thread_count.h"
#include "route.h"

struct TaskGroup {
  void* barrier;
  int32_t tasks;
};
using Task = int (*)(int, TaskGroup*, void*);
using Launch = int (*)(Task, void*, int);

// The pointer through which the model's own kernels start their threads, if any does.
extern "C" {
extern __attribute__((weak, visibility("default"))) Launch __TVMBackendParallelLaunch;
}

namespace {

// The kernel's flag PF_FORKNOEXEC is in the seventh field after the program's name.
bool IsForked() {
  char text[512] = {};
  if (FILE* file = std::fopen("/proc/self/stat", "re")) {
    text[std::fread(text, 1, sizeof text - 1, file)] = 0;
    std::fclose(file);
  }
  unsigned flags = 0;
  const char* name_end = std::strrchr(text, ')');
  if (name_end) std::sscanf(name_end, ") %*c %*d %*d %*d %*d %*d %u", &flags);
  return flags & 0x40;
}

// GCC's OpenMP keeps a team for each thread that calls it. After a fork, the thread that forked
// would wait for ever for its team, whoever had started that. New threads get new teams.
struct OpenMpHome {
  // The process that cannot have inherited a team, if any.
  pid_t process = dlopen("libgomp.so.1", RTLD_LAZY | RTLD_NOLOAD) && IsForked() ? 0 : getpid();
};
const OpenMpHome& home = OneForTheProcess<OpenMpHome>("tvm_ext.dnnl.home");

std::atomic<int> thread_count{0};

// How many threads a call from this one may use.
int Threads() {
  pid_t process = getpid();
  if (process != home.process && syscall(SYS_gettid) == process) return 1;
  if (!thread_count) thread_count = ThreadCount();
  return thread_count;
}

// While this lives, oneDNN has that many threads. OpenMP's other users keep their own number.
class ThreadLimit {
 public:
  explicit ThreadLimit(int count) : before_(lib().GOMP_parallel ? lib().omp_get_max_threads() : 0) {
    if (before_) lib().omp_set_num_threads(count);
  }
  ~ThreadLimit() {
    if (before_) lib().omp_set_num_threads(before_);
  }

 private:
  int before_;
};

// Two pools would each spin on the cores that the other needs. While this lives, the model's
// kernels run on OpenMP's.
class KernelsOnOpenMp {
 public:
  KernelsOnOpenMp() {
    if (lib().GOMP_parallel && &__TVMBackendParallelLaunch) before_ = Install(LaunchOnOpenMp);
  }
  ~KernelsOnOpenMp() {
    if (before_) Install(before_);
  }

 private:
  static Launch Install(Launch launch) {
    return __atomic_exchange_n(&__TVMBackendParallelLaunch, launch, __ATOMIC_SEQ_CST);
  }

  static int LaunchOnOpenMp(Task task, void* closure, int tasks) {
    struct Job {
      Task task;
      void* closure;
      int tasks;
      std::atomic<int> status{0};
    } job{task, closure, tasks};
    auto work = [](void* shared) {
      Job& job = *static_cast<Job*>(shared);
      int team = lib().omp_get_num_threads();
      TaskGroup group{nullptr, job.tasks ? job.tasks : team};
      for (int at = lib().omp_get_thread_num(); at < group.tasks; at += team) {
        if (job.task(at, &group, job.closure)) job.status = -1;
      }
    };
    lib().GOMP_parallel(work, &job, Threads(), 0);
    if (job.status) TVMFFIErrorSetRaisedFromCStr("RuntimeError", "A kernel ran out of memory.");
    return job.status;
  }

  Launch before_ = nullptr;
};

}  // namespace
