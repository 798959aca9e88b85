/* Calls one kernel without TVM's runtime, whose wheels have no ARMv7 build.
 * Each argument is FILE:DTYPE:SIZE,SIZE,...; the last file is written back. */
#include <dlpack/dlpack.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tvm/ffi/c_api.h>

typedef struct {
  void* sync;
  int32_t tasks;
} Group;
typedef int (*Task)(int, Group*, void*);

static int launch(Task task, void* data, int tasks) {
  Group group = {NULL, 3};
  int failed = 0;
  for (int id = group.tasks - 1; id >= 0; --id) failed |= task(id, &group, data);
  return failed;
}
static void* allocate(int type, int id, uint64_t bytes, int code, int bits) {
  return aligned_alloc(64, (bytes + 63) / 64 * 64);
}
static int release(int type, int id, void* memory) { return free(memory), 0; }

void* __TVMBackendParallelLaunch = launch;
void* __TVMBackendAllocWorkspace = allocate;
void* __TVMBackendFreeWorkspace = release;
void TVMFFIErrorSetRaisedFromCStrParts(const char* kind, const char** parts, int32_t count) {
  for (int i = 0; i < count; ++i) fputs(parts[i], stderr);
}
int __tvm_ffi_kernel(void* self, TVMFFIAny* args, int count, TVMFFIAny* result);

int main(int argc, char** argv) {
  enum { kMost = 32 };
  static DLTensor tensors[kMost];
  static int64_t shapes[kMost][kMost], strides[kMost][kMost];
  static TVMFFIAny args[kMost], result;
  char* path = NULL;
  size_t count = 0;
  for (int i = 0; i < argc - 1; ++i) {
    path = strtok(argv[i + 1], ":");
    char* type = strtok(NULL, ":");
    int kind = *type == 'f' ? kDLFloat : *type == 'i' ? kDLInt : kDLUInt;
    DLDataType dtype = {kind, atoi(strpbrk(type, "0123456789")), 1};
    int rank = 0;
    for (char* size; (size = strtok(NULL, ","));) shapes[i][rank++] = atoi(size);
    count = 1;
    for (int axis = rank - 1; axis >= 0; --axis) strides[i][axis] = count, count *= shapes[i][axis];
    count *= dtype.bits / 8;
    void* data = allocate(0, 0, count, 0, 0);
    FILE* file = fopen(path, "rb");
    if (!file || fread(data, 1, count, file) != count) return 2;
    fclose(file);
    tensors[i] = (DLTensor){data, {kDLCPU, 0}, rank, dtype, shapes[i], strides[i], 0};
    args[i].type_index = kTVMFFIDLTensorPtr;
    args[i].v_ptr = &tensors[i];
  }
  if (__tvm_ffi_kernel(NULL, args, argc - 1, &result)) return 1;
  FILE* file = fopen(path, "wb");
  return fwrite(tensors[argc - 2].data, 1, count, file) != count || fclose(file);
}
