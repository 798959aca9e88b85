/* One pool of POSIX threads for all the models of a process. Start it once; then pass
 * tvm_ext_pool_for to a standalone model's run_parallel. Its threads run until the process ends.
 */
#pragma once

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* As TVM's TVMParallelGroupEnv. Shares need not run at the same time, so there is no barrier. */
typedef struct {
  void* barrier;
  int32_t shares;
} TvmExtLoop;

/* Into how many shares a loop is cut for each thread, unless the caller says. */
enum { TVM_EXT_SHARES_PER_THREAD = 4 };

typedef int (*TvmExtShare)(int share, TvmExtLoop* loop, void* data);

/* Takes the place of TVMBackendParallelLaunch. `shares` is the most to cut the loop into, or 0. */
int tvm_ext_pool_launch(TvmExtShare run, void* data, int shares);

/* Gives the pool `size` threads, callers included, unless it has some or `size` is 0.
 * Returns its size, which is 0 at first and again in a forked child. */
int tvm_ext_pool_start(int size);

/* Calls task(data, index) for each index below `count`. `unused` may be null. */
void tvm_ext_pool_for(void* unused, int count, void (*task)(void* data, int index), void* data);

#ifdef __cplusplus
}
#endif
