/* Runs a library with an inaccessible page against each of its buffers, on a painted stack.
 *
 *   guarded THREADS front|back
 *
 * It reads "in0", "in1", ..., writes "out0", "out1", ..., and prints the stack that it used.
 * With "back" the page follows a buffer, and tensors are aligned only as their sizes make them.
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "net.h"

enum { PAGE = 65536, STACK = 1 << 20, PAINT = 0xa5 };

static int threads, at_back, status;
static const void* inputs[NET_NUM_INPUTS];
static void* outputs[NET_NUM_OUTPUTS];
static char *workspace, *stack_top;

static char* guarded(size_t bytes) {
  size_t room = (bytes + PAGE - 1) / PAGE * PAGE;
  char* start = mmap(NULL, room + 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mprotect(start + PAGE, room, PROT_READ | PROT_WRITE)) abort();
  memset(start + PAGE, 0xff, room); /* NaN */
  return start + PAGE + (at_back ? room - bytes : 0);
}

static FILE* open_numbered(const char* stem, int index, const char* mode) {
  char name[32];
  snprintf(name, sizeof name, "%s%d", stem, index);
  return fopen(name, mode);
}

static void backwards(void* pool, int count, void (*task)(void*, int), void* data) {
  if (pool != &threads || count != threads) abort();
  while (count--) task(data, count);
}

static void* run(void* unused) {
  stack_top = __builtin_frame_address(0);
  status = threads == 1 ? net_run(inputs, outputs, workspace)
                        : net_run_parallel(inputs, outputs, workspace, threads, backwards, &threads);
  return unused;
}

int main(int argc, char** argv) {
  threads = atoi(argv[1]), at_back = !strcmp(argv[argc - 1], "back");
  net_tensor tensor;
  for (int at = 0; !net_input(at, &tensor); ++at) {
    inputs[at] = guarded(tensor.bytes);
    if (fread((void*)inputs[at], 1, tensor.bytes, open_numbered("in", at, "rb")) != tensor.bytes) abort();
  }
  for (int at = 0; !net_output(at, &tensor); ++at) outputs[at] = guarded(tensor.bytes);
  workspace = guarded(NET_PARALLEL_WORKSPACE_BYTES(threads));

  char* deepest = memset(aligned_alloc(PAGE, STACK), PAINT, STACK);
  pthread_attr_t attributes;
  pthread_t thread;
  pthread_attr_init(&attributes);
  pthread_attr_setstack(&attributes, deepest, STACK);
  if (pthread_create(&thread, &attributes, run, NULL) || pthread_join(thread, NULL)) abort();
  while (*deepest == (char)PAINT) ++deepest;
  printf("%ld\n", (long)(stack_top - deepest));

  for (int at = 0; !net_output(at, &tensor); ++at) {
    fwrite(outputs[at], 1, tensor.bytes, open_numbered("out", at, "wb"));
  }
  return status;
}
