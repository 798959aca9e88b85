// What the routes to NVIDIA's libraries share: a handle for each device, its stream, and workspace.
#pragma once

#include <tvm/ffi/extra/c_env_api.h>

#include <algorithm>

#include "descriptors.h"

namespace {

// An algorithm that needs more than this is left out.
constexpr size_t kMostWorkspace = size_t{1} << 30;

struct Driver : Library {
  Driver() : Library(nullptr, {"libcuda.so.1"}, "NVIDIA's driver (libcuda.so.1) was not found.") {}
  TVM_EXT_FUNCTION(int, cuMemAlloc_v2, void**, size_t);
  TVM_EXT_FUNCTION(int, cuMemFree_v2, void*);
};

// By device.
struct Common {
  std::map<int, Owned> handles;
  std::map<int, std::pair<size_t, std::shared_ptr<void>>> largest_workspace;
};

Handle HandleFor(const Call& call, int (*create)(Handle*), int (*destroy)(Handle)) {
  Owned& handle = kept->common->handles[call.device().device_id];
  if (!handle.get()) {
    Handle made = nullptr;
    Check(create(&made));
    handle = Owned(made, destroy);
  }
  return handle;
}

// The one that TVM is using.
void* StreamFor(const Call& call) {
  return TVMFFIEnvGetStream(call.device().device_type, call.device().device_id);
}

// Null if the device has no room.
std::shared_ptr<void> Allocate(size_t bytes) {
  static const Driver driver;
  void* data = nullptr;
  if (driver.cuMemAlloc_v2(&data, std::max<size_t>(bytes, 1))) return nullptr;
  return std::shared_ptr<void>(data, driver.cuMemFree_v2);
}

// Layers share the largest so far. Each keeps the one that it got: a CUDA graph holds its address.
std::shared_ptr<void> Workspace(const Call& call, size_t bytes) {
  auto& [size, memory] = kept->common->largest_workspace[call.device().device_id];
  if (!memory || size < bytes) {
    size = bytes > kMostWorkspace / 8 ? bytes : std::max(bytes, 2 * size);
    memory = Allocate(size);
  }
  if (!memory) Fail("The GPU has no memory left for the library's workspace. Use a smaller batch.");
  return memory;
}

// Both libraries number float32 0, and float16 2.
int TypeOf(const DLTensor& tensor) { return tensor.dtype.bits == 16 ? 2 : 0; }

}  // namespace
