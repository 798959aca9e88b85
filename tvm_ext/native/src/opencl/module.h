// A runnable module, from the bytes that TVM saves for generated OpenCL.
#pragma once

#include <tvm/ffi/cast.h>
#include <tvm/ffi/extra/module.h>
#include <tvm/ffi/function.h>

#include <cstring>

#include "programs.h"

namespace tvm_ext::cl {

namespace ffi = tvm::ffi;

// Strings and lists follow their 64-bit lengths.
class Cursor {
 public:
  explicit Cursor(std::string_view bytes) : rest_(bytes) {}

  template <typename Value>
  Value Read() {
    if constexpr (std::is_same_v<Value, std::string>) {
      return std::string(Take(Read<uint64_t>()));
    } else {
      Value value;
      std::memcpy(&value, Take(sizeof value).data(), sizeof value);
      return value;
    }
  }

  template <typename Value>
  std::vector<Value> ReadList() {
    std::vector<Value> list;
    for (uint64_t left = Read<uint64_t>(); left; --left) list.push_back(Read<Value>());
    return list;
  }

  static void Expect(bool holds) {
    if (!holds) Fail("The model's OpenCL code is damaged, or from another TVM.", "Compile it again.");
  }
  bool done() const { return rest_.empty(); }

 private:
  std::string_view Take(uint64_t count) {
    Expect(count <= rest_.size());
    std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  std::string_view rest_;
};

// A call passes the kernel's parameters, then one extent for each axis of the launch.
struct Kernel {
  struct Axis {
    bool counts_groups;
    int dimension;
  };
  std::string name;
  std::vector<DLDataType> parameters;
  std::vector<Axis> axes;
  std::map<int, Handle> by_device;
};

class Module final : public ffi::ModuleObj {
 public:
  explicit Module(ffi::Bytes saved) : saved_(std::move(saved)) {
    Cursor cursor({saved_.data(), saved_.size()});
    Cursor::Expect(cursor.Read<std::string>() == "cl");
    for (uint64_t left = cursor.Read<uint64_t>(); left; --left) {
      Kernel& kernel = kernels_[cursor.Read<std::string>()];
      kernel.name = cursor.Read<std::string>();
      kernel.parameters = cursor.ReadList<DLDataType>();
      for (const std::string& tag : cursor.ReadList<std::string>()) {
        kernel.axes.push_back(AxisOf(tag));
      }
      cursor.ReadList<int32_t>();  // Marks on parameters that only CUDA uses.
    }
    source_ = cursor.Read<std::string>();
    Cursor::Expect(cursor.done());
  }

  ~Module() {
    if (forked) return;
    for (auto& [name, kernel] : kernels_) {
      for (auto& [index, handle] : kernel.by_device) driver().ReleaseKernel(handle);
    }
    for (auto& [index, program] : programs_) driver().ReleaseProgram(program);
  }

  const char* kind() const final { return "opencl"; }
  int GetPropertyMask() const final {
    return ffi::Module::kBinarySerializable | ffi::Module::kRunnable;
  }
  ffi::Bytes SaveToBytes() const final { return saved_; }
  ffi::String InspectSource(const ffi::String&) const final { return source_; }

  ffi::Optional<ffi::Function> GetFunction(const ffi::String& name) final {
    auto found = kernels_.find(name);
    if (found == kernels_.end()) return std::nullopt;
    auto call = [this, alive = ffi::GetRef<ffi::Module>(this), kernel = &found->second](
                    ffi::PackedArgs arguments, ffi::Any*) { Launch(*kernel, arguments); };
    return ffi::Function::FromPacked(call);
  }

 private:
  static Kernel::Axis AxisOf(const std::string& tag) {
    for (int dimension = 0; dimension < 3; ++dimension) {
      if (tag == std::string("blockIdx.") + "xyz"[dimension]) return {true, dimension};
      if (tag == std::string("threadIdx.") + "xyz"[dimension]) return {false, dimension};
    }
    Fail("A kernel is launched with " + tag + ", which OpenCL lacks.",
         "Bind loops to blockIdx and threadIdx only, and use the scope \"shared\".");
  }

  // A fused kernel is named after all its operators. PoCL makes that a file's name, and aborts if
  // it is too long for one.
  static std::string Shortened(const std::string& name) {
    return name.size() <= 64 ? name : name.substr(0, 48) + Digest(name);
  }

  std::string WithShortNames() const {
    std::string macros;
    for (const auto& [key, kernel] : kernels_) {
      std::string name = Shortened(kernel.name);
      if (name != kernel.name) macros += "#define " + kernel.name + " " + name + "\n";
    }
    return macros.empty() ? source_ : macros + "#line 1\n" + source_;
  }

  Handle Prepared(Kernel& kernel, Device& device) {
    if (auto found = kernel.by_device.find(current_device); found != kernel.by_device.end()) {
      return found->second;
    }
    if (!programs_.count(current_device)) {
      programs_.emplace(current_device, BuildProgram(device, WithShortNames()));
    }
    Status status;
    std::string name = Shortened(kernel.name);
    Handle handle = driver().CreateKernel(programs_[current_device], name.c_str(), &status);
    Check(status, "creating a kernel");
    auto local =
        Number<uint64_t>(driver().GetKernelWorkGroupInfo, handle, device.id, kKernelLocalMemorySize);
    if (local > device.local_memory) {
      driver().ReleaseKernel(handle);
      Fail(kernel.name + " needs " + Size(local) + " of local memory, but " + device.name +
               " has " + Size(device.local_memory) + ".", kCompileForIt);
    }
    return kernel.by_device[current_device] = handle;
  }

  static void SetParameter(Handle kernel, uint32_t position, DLDataType type, ffi::AnyView given) {
    auto set = [&](const auto& value, size_t bytes) {
      Check(driver().SetKernelArg(kernel, position, bytes, &value), "passing an argument");
    };
    if (type.code == kDLOpaqueHandle) {
      auto* buffer = static_cast<Buffer*>(given.cast<void*>());
      set(buffer ? buffer->memory : nullptr, sizeof(Handle));
    } else if (type.code == kDLFloat && type.bits == 32) {
      set(static_cast<float>(given.cast<double>()), sizeof(float));
    } else if (type.code == kDLFloat) {
      set(given.cast<double>(), sizeof(double));
    } else {
      set(given.cast<int64_t>(), (type.bits + 7) / 8);  // The low bytes come first.
    }
  }

  void Launch(Kernel& kernel, ffi::PackedArgs arguments) {
    size_t count = kernel.parameters.size();
    Cursor::Expect(static_cast<size_t>(arguments.size()) == count + kernel.axes.size());
    size_t total[] = {1, 1, 1}, group[] = {1, 1, 1};
    for (size_t i = 0; i < kernel.axes.size(); ++i) {
      int64_t extent = arguments[count + i].cast<int64_t>();
      if (extent <= 0) return;
      total[kernel.axes[i].dimension] *= extent;
      if (!kernel.axes[i].counts_groups) group[kernel.axes[i].dimension] = extent;
    }
    Device& device = DeviceAt(current_device);
    std::lock_guard lock(mutex_);  // A kernel's arguments are state that threads would share.
    Handle handle = Prepared(kernel, device);
    for (size_t i = 0; i < count; ++i) SetParameter(handle, i, kernel.parameters[i], arguments[i]);
    Status status = device.Enqueue([&](Handle queue, Handle* event) {
      return driver().EnqueueNDRangeKernel(queue, handle, 3, nullptr, total, group, 0, nullptr,
                                           event);
    });
    if (status == kInvalidGroupSize || status == kInvalidItemSize || status == kOutOfResources) {
      // Registers may hold a kernel below the device's limit.
      auto most =
          Number<size_t>(driver().GetKernelWorkGroupInfo, handle, device.id, kKernelGroupSize);
      size_t items = group[0] * group[1] * group[2];
      if (items > most || status != kOutOfResources) {
        Fail(kernel.name + " has work-groups of " + std::to_string(items) + " items, but " +
                 device.name + " allows it " + std::to_string(most) + ".", kCompileForIt);
      }
    }
    Check(status, "launching a kernel");
    ++counters.launches;
  }

  static constexpr const char* kCompileForIt =
      "Compile for this device with the target \"opencl\", or use smaller work-groups.";

  ffi::Bytes saved_;
  std::string source_;
  std::map<std::string, Kernel> kernels_;
  std::map<int, Handle> programs_;
  std::mutex mutex_;
};

}  // namespace tvm_ext::cl
