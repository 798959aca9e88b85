// What a model calls around its layers that run on the host. Nothing here depends on OpenCL.
#pragma once

#include <tvm/ffi/container/tensor.h>
#include <tvm/runtime/device_api.h>

#include <map>
#include <mutex>
#include <new>

namespace tvm_ext::transfers {

namespace rt = tvm::runtime;
using tvm::ffi::Tensor;

struct HostStorage {
  static constexpr std::align_val_t kAlignment{rt::kAllocAlignment};
  void AllocData(DLTensor* tensor) {
    tensor->data = operator new(tvm::ffi::GetDataSize(*tensor), kAlignment);
  }
  void FreeData(DLTensor* tensor) { operator delete(tensor->data, kAlignment); }
};

inline Tensor HostTensor(tvm::ffi::Shape shape, DLDataType dtype) {
  return Tensor::FromNDAlloc(HostStorage(), shape, dtype, DLDevice{kDLCPU, 0});
}

inline void Copy(DLTensor* from, DLTensor* to) {
  DLDevice device = from->device.device_type == kDLCPU ? to->device : from->device;
  rt::DeviceAPI::Get(device)->CopyDataFromTo(from, to, nullptr);
  rt::DeviceAPI::Get(device)->StreamSync(device, nullptr);
}

inline Tensor ToHost(Tensor tensor) {
  if (tensor.device().device_type == kDLCPU) return tensor;
  Tensor copy = HostTensor(tensor.shape(), tensor.dtype());
  DLTensor from = *tensor.GetDLTensorPtr(), to = *copy.GetDLTensorPtr();
  Copy(&from, &to);
  return copy;
}

// The VM puts every constant on the device. Those that the host needs come back only once.
inline Tensor ConstantOnHost(Tensor constant) {
  struct Entry {
    Tensor original, copy;
  };
  static std::mutex mutex;
  static auto& known = *new std::map<const void*, Entry>;
  std::lock_guard lock(mutex);
  const void* key = constant.GetDLTensorPtr();
  if (auto found = known.find(key); found != known.end()) return found->second.copy;
  for (auto entry = known.begin(); entry != known.end();) {
    bool model_is_gone = entry->second.original.use_count() == 1;
    entry = model_is_gone ? known.erase(entry) : std::next(entry);
  }
  return known.emplace(key, Entry{constant, ToHost(constant)}).first->second.copy;
}

}  // namespace tvm_ext::transfers
