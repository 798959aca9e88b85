/* Runs a model several times, and reports what the allocator was asked for after the first. */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tvm_ext.h"

void* __libc_malloc(size_t);
void* __libc_calloc(size_t, size_t);
void* __libc_memalign(size_t, size_t);

static atomic_size_t aligned_calls, largest;

static void note(size_t bytes) {
  if (bytes > largest) largest = bytes;
}
void* malloc(size_t bytes) { return note(bytes), __libc_malloc(bytes); }
void* calloc(size_t n, size_t bytes) { return note(n * bytes), __libc_calloc(n, bytes); }
void* aligned_alloc(size_t alignment, size_t bytes) {
  return ++aligned_calls, note(bytes), __libc_memalign(alignment, bytes);
}
void* memalign(size_t alignment, size_t bytes) { return aligned_alloc(alignment, bytes); }
int posix_memalign(void** result, size_t alignment, size_t bytes) {
  return (*result = aligned_alloc(alignment, bytes)) ? 0 : ENOMEM;
}

static int count_threads(void) {
  int entries = 0;
  for (DIR* tasks = opendir("/proc/self/task"); readdir(tasks);) ++entries;
  return entries - 2;
}

int main(int argc, char** argv) {
  TvmExtModel* model = tvm_ext_open(argv[argc - 1]);
  if (!model) return puts(tvm_ext_last_error()), 1;
  const void* inputs[8];
  void* outputs[8];
  /* One byte in, so that no buffer is aligned. */
  for (int i = 0; i < tvm_ext_num_inputs(model); ++i) {
    inputs[i] = (char*)calloc(tvm_ext_input(model, i)->bytes + 1, 1) + 1;
  }
  for (int i = 0; i < tvm_ext_num_outputs(model); ++i) {
    outputs[i] = (char*)malloc(tvm_ext_output(model, i)->bytes + 1) + 1;
  }

  aligned_calls = 0;
  int failures = tvm_ext_run(model, inputs, outputs);
  size_t first = aligned_calls;
  aligned_calls = largest = 0;
  for (int run = 0; run < 5; ++run) failures += tvm_ext_run(model, inputs, outputs);
  size_t later = aligned_calls, largest_later = largest;

  printf("{\"first\": %zu, \"later\": %zu, \"largest_later\": %zu, \"threads\": %d}\n", first,
         later, largest_later, count_threads());
  tvm_ext_close(model);
  return failures;
}
