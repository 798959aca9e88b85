// OpenCL for TVM's runtime: its device interface, timers and module loader.

#include <tvm/ffi/extra/json.h>
#include <tvm/runtime/device_api.h>
// timer.h includes tensor.h, which it does not need and whose own includes the wheel lacks.
#define TVM_RUNTIME_TENSOR_H_
#include <tvm/runtime/timer.h>

#include "module.h"
#include "transfers.h"

namespace tvm_ext::cl {
namespace {

namespace rt = tvm::runtime;
namespace json = ffi::json;

Handle MemoryOf(const void* data) { return static_cast<const Buffer*>(data)->memory; }

class Interface final : public rt::DeviceAPI {
 public:
  void SetDevice(DLDevice device) final { current_device = device.device_id; }

  void GetAttr(DLDevice where, rt::DeviceAttrKind kind, ffi::Any* answer) final {
    if (kind == rt::kExist) {
      try {
        DeviceAt(where.device_id);
        *answer = 1;
      } catch (const ffi::Error&) {
        *answer = 0;
      }
      return;
    }
    Device& device = DeviceAt(where.device_id);
    switch (kind) {
      case rt::kDeviceName: *answer = device.name; break;
      case rt::kDriverVersion: *answer = device.AskText(kDriverVersion); break;
      case rt::kMaxThreadsPerBlock: *answer = static_cast<int64_t>(device.max_group); break;
      case rt::kMaxSharedMemoryPerBlock: *answer = static_cast<int64_t>(device.local_memory); break;
      case rt::kTotalGlobalMemory: *answer = static_cast<int64_t>(device.memory); break;
      case rt::kMultiProcessorCount: *answer = device.Ask<uint32_t>(kComputeUnits); break;
      case rt::kWarpSize: *answer = 1; break;  // OpenCL promises no items in lockstep.
      default: break;
    }
  }

  void* AllocDataSpace(DLDevice device, size_t bytes, size_t, DLDataType) final {
    return DeviceAt(device.device_id).Allocate(bytes);
  }
  void FreeDataSpace(DLDevice device, void* data) final {
    if (!forked) DeviceAt(device.device_id).Free(static_cast<Buffer*>(data));
  }
  void* AllocWorkspace(DLDevice device, size_t bytes, DLDataType) final {
    return DeviceAt(device.device_id).Borrow(bytes);
  }
  void FreeWorkspace(DLDevice device, void* data) final {
    DeviceAt(device.device_id).Return(static_cast<Buffer*>(data));
  }
  void StreamSync(DLDevice device, TVMStreamHandle) final { DeviceAt(device.device_id).Finish(); }

 protected:
  void CopyDataFromTo(const void* source, size_t source_offset, void* target, size_t target_offset,
                      size_t bytes, DLDevice from, DLDevice to, DLDataType, TVMStreamHandle) final {
    if (bytes == 0) return;
    if (from.device_type != kDLOpenCL) {
      Upload(static_cast<const char*>(source) + source_offset, to, target, target_offset, bytes);
    } else if (to.device_type != kDLOpenCL) {
      Download(from, source, source_offset, static_cast<char*>(target) + target_offset, bytes);
    } else if (from.device_id != to.device_id) {
      std::vector<char> between(bytes);
      Download(from, source, source_offset, between.data(), bytes);
      Upload(between.data(), to, target, target_offset, bytes);
    } else {
      Transfer(to, [&](Handle queue, Handle* event) {
        return driver().EnqueueCopyBuffer(queue, MemoryOf(source), MemoryOf(target), source_offset,
                                          target_offset, bytes, 0, nullptr, event);
      });
    }
  }

 private:
  static constexpr uint32_t kBlocking = 1;

  template <typename Command>
  static void Transfer(DLDevice device, Command command) {
    Check(DeviceAt(device.device_id).Enqueue(command), "copying a tensor");
  }

  static void Upload(const char* host, DLDevice to, void* data, size_t offset, size_t bytes) {
    ++counters.uploads;
    Transfer(to, [&](Handle queue, Handle* event) {
      return driver().EnqueueWriteBuffer(queue, MemoryOf(data), kBlocking, offset, bytes, host, 0,
                                         nullptr, event);
    });
  }

  static void Download(DLDevice from, const void* data, size_t offset, char* host, size_t bytes) {
    ++counters.downloads;
    Transfer(from, [&](Handle queue, Handle* event) {
      return driver().EnqueueReadBuffer(queue, MemoryOf(data), kBlocking, offset, bytes, host, 0,
                                        nullptr, event);
    });
    DeviceAt(from.device_id).NoteDownload();
  }
};

// From the start of the first command to the end of the last, by the device's clock.
class EventTimer final : public rt::TimerNode {
 public:
  explicit EventTimer(Device& device) : device_(device) {}
  ~EventTimer() {
    device_.StopTiming(&span_);
    for (Handle event : {span_.first, span_.last}) {
      if (event) driver().ReleaseEvent(event);
    }
  }

  void Start() final {
    device_.StartTiming(&span_);
    started_ = std::chrono::steady_clock::now();
  }
  void Stop() final {
    device_.StopTiming(&span_);
    whole_ = std::chrono::steady_clock::now() - started_;
    if (span_.downloaded) on_host_ = std::chrono::steady_clock::now() - *span_.downloaded;
  }
  int64_t SyncAndGetElapsedNanos() final {
    if (span_.lent) return whole_.count();
    if (!span_.first) return 0;
    Handle last = span_.last ? span_.last : span_.first;
    Check(driver().WaitForEvents(1, &last), "running kernels");
    return Number<uint64_t>(driver().GetEventProfilingInfo, last, kCommandEnd) -
           Number<uint64_t>(driver().GetEventProfilingInfo, span_.first, kCommandStart) +
           on_host_.count();
  }

  TVM_FFI_DECLARE_OBJECT_INFO_FINAL("tvm_ext.opencl.EventTimer", EventTimer, rt::TimerNode);

 private:
  Device& device_;
  Span span_;
  std::chrono::steady_clock::time_point started_;
  std::chrono::nanoseconds on_host_{0}, whole_{0};
};

ffi::String DescribeDevices() {
  json::Array list;
  for (const Device* device : devices()) {
    bool dedicated = device->Ask<uint32_t>(kLocalMemoryType) == kDedicatedLocalMemory;
    list.push_back(json::Object{
        {"name", device->name},
        {"vendor", device->AskText(kDeviceVendor)},
        {"platform", device->platform},
        {"is_cpu", device->type & kCpuType && !(device->type & kGpuType)},
        {"cores", device->Ask<uint32_t>(kComputeUnits)},
        {"float_width", device->Ask<uint32_t>(kNativeFloatWidth)},
        {"max_threads", static_cast<int64_t>(device->max_group)},
        {"local_memory", static_cast<int64_t>(dedicated ? device->local_memory : 0)},
        {"max_buffer", static_cast<int64_t>(device->max_buffer)},
        {"fp16", device->Has("cl_khr_fp16")},
        {"fp64", device->Has("cl_khr_fp64")},
    });
  }
  return json::Stringify(list);
}

ffi::String DescribeCounters() {
  return json::Stringify(json::Object{{"uploads", counters.uploads.load()},
                                      {"downloads", counters.downloads.load()},
                                      {"launches", counters.launches.load()},
                                      {"images_read", counters.images_read.load()},
                                      {"programs_built", counters.programs_built.load()},
                                      {"programs_reused", counters.programs_reused.load()}});
}

void* GetInterface() {
  static rt::DeviceAPI* interface = new Interface;
  return interface;
}

ffi::Module Load(ffi::Bytes saved) { return ffi::Module(ffi::make_object<Module>(saved)); }

template <typename Callable>
void Define(const char* name, Callable callable) {
  if (!ffi::Function::GetGlobal(name)) {
    ffi::Function::SetGlobal(name, ffi::Function::FromTyped(callable));
  }
}

}  // namespace

TVM_FFI_STATIC_INIT_BLOCK() {
  // These two names are taken if TVM has OpenCL of its own, or if Python forwards them here.
  bool in_charge = !ffi::Function::GetGlobal("device_api.opencl") ||
                   ffi::Function::GetGlobal("tvm_ext.opencl.forwarded");
  Define("device_api.opencl", GetInterface);
  Define("ffi.Module.load_from_bytes.opencl", Load);
  if (in_charge) {
    Define("runtime.timer.opencl", [](DLDevice device) {
      return rt::Timer(ffi::make_object<EventTimer>(DeviceAt(device.device_id)));
    });
    Define("tvm_ext.opencl.queue", [](int index) { return DeviceAt(index).LendQueue(); });
  }
  Define("tvm_ext.opencl.interface", GetInterface);
  Define("tvm_ext.opencl.load", Load);
  Define("tvm_ext.opencl.adopt", [](ffi::Module built) { return Load(built->SaveToBytes()); });
  Define("tvm_ext.opencl.devices", DescribeDevices);
  Define("tvm_ext.opencl.counters", DescribeCounters);
  Define("tvm_ext.opencl.find",
         [](std::string wish) { return static_cast<int>(Position(devices(), wish)); });
  Define("tvm_ext.host_tensor", transfers::HostTensor);
  Define("tvm_ext.to_host", transfers::ToHost);
  Define("tvm_ext.constant_on_host", transfers::ConstantOnHost);
  Define("tvm_ext.copy", transfers::Copy);
}

}  // namespace tvm_ext::cl
