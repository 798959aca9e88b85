/* Uses a model that doubles its input as a server would. Prints what is left afterwards. */
#define _GNU_SOURCE
#include <dirent.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tvm_ext.h"

static TvmExtModel* model;

static void* request(void* number) {
  size_t count = tvm_ext_input(model, 0)->bytes / sizeof(float);
  float *in = malloc(count * sizeof *in), *out = malloc(count * sizeof *out);
  for (size_t at = 0; at < count; ++at) in[at] = (size_t)number + at % 7;
  if (tvm_ext_run(model, (const void*[]){in}, (void*[]){out})) puts(tvm_ext_last_error()), exit(1);
  for (size_t at = 0; at < count; ++at) {
    if (!(fabs(out[at] - 2 * in[at]) < 0.1)) puts("wrong"), exit(1);
  }
  free(in), free(out);
  return NULL;
}

static int entries(const char* path) {
  int count = -2;
  DIR* folder = opendir(path);
  while (readdir(folder)) ++count;
  closedir(folder);
  return count;
}

static int mapped_models(void) {
  return WEXITSTATUS(system("exit $(grep -c memfd:tvm_ext /proc/$PPID/maps)"));
}

int main(int argc, char** argv) {
  if (!(model = tvm_ext_open(argv[argc - 1]))) return puts(tvm_ext_last_error()), 1;
  if (truncate(argv[argc - 1], 0)) return 1;
  for (size_t round = 0; round < 50; ++round) {
    pthread_t callers[4];
    for (size_t at = 0; at < 4; ++at) pthread_create(&callers[at], NULL, request, (void*)(round + at));
    for (size_t at = 0; at < 4; ++at) pthread_join(callers[at], NULL);
  }
  if (fork() == 0) {
    alarm(30);
    request(NULL);
    _exit(entries("/proc/self/task"));
  }
  int child;
  wait(&child);
  int before = mapped_models();
  tvm_ext_close(model);
  printf("threads %d, in the child %d, mapped %d then %d\n", entries("/proc/self/task"),
         WEXITSTATUS(child), before > 0, mapped_models());
  return 0;
}
