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

// A device's number, and whether the kernels are built to read images.
using Build = std::pair<int, bool>;

// A call passes the kernel's parameters, then one extent for each axis of the launch.
struct Kernel {
  struct Axis {
    bool counts_groups;
    int dimension;
  };
  std::string name;
  std::vector<DLDataType> parameters;
  std::vector<Axis> axes;
  // By its place among the parameters, the bytes of an image's texel.
  std::map<size_t, size_t> images;
  std::map<Build, Handle> built;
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
    for (auto& [key, kernel] : kernels_) FindImages(kernel);
  }

  ~Module() {
    if (forked) return;
    for (auto& [name, kernel] : kernels_) {
      for (auto& [index, handle] : kernel.built) driver().ReleaseKernel(handle);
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

  // hooks/opencl_images.py lists them in a comment.
  void FindImages(Kernel& kernel) const {
    std::string label = "// Images of " + kernel.name + ":";
    size_t start = source_.find(label);
    if (start == source_.npos) return;
    start += label.size();
    std::istringstream line(source_.substr(start, source_.find('\n', start) - start));
    for (size_t place, bytes; line >> place >> bytes;) {
      Cursor::Expect(place < kernel.parameters.size() && bytes);
      kernel.images[place] = bytes;
    }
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

  Handle Prepared(Kernel& kernel, Device& device, bool with_images) {
    Build build{current_device, with_images};
    if (auto found = kernel.built.find(build); found != kernel.built.end()) return found->second;
    if (!programs_.count(build)) {
      std::string choice = with_images ? "" : "#define TVM_EXT_NO_IMAGES\n#line 1\n";
      programs_.emplace(build, BuildProgram(device, choice + WithShortNames()));
    }
    Status status;
    std::string name = Shortened(kernel.name);
    Handle handle = driver().CreateKernel(programs_[build], name.c_str(), &status);
    Check(status, "creating a kernel");
    auto local =
        Number<uint64_t>(driver().GetKernelWorkGroupInfo, handle, device.id, kKernelLocalMemorySize);
    if (local > device.local_memory) {
      driver().ReleaseKernel(handle);
      Fail(kernel.name + " needs " + Size(local) + " of local memory, but " + device.name +
               " has " + Size(device.local_memory) + ".", kCompileForIt);
    }
    return kernel.built[build] = handle;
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
    std::map<size_t, Handle> images;
    for (auto [place, texel_bytes] : kernel.images) {
      auto* buffer = static_cast<Buffer*>(arguments[place].cast<void*>());
      if (Handle image = buffer ? device.ImageOf(*buffer, texel_bytes) : nullptr) images[place] = image;
    }
    bool with_images = device.max_texels && images.size() == kernel.images.size();
    Handle handle = Prepared(kernel, device, with_images);
    for (size_t i = 0; i < count; ++i) {
      if (with_images && images.count(i)) {
        Check(driver().SetKernelArg(handle, i, sizeof(Handle), &images[i]), "passing an image");
        ++counters.images_read;
      } else {
        SetParameter(handle, i, kernel.parameters[i], arguments[i]);
      }
    }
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
  std::map<Build, Handle> programs_;
  std::mutex mutex_;
};

}  // namespace tvm_ext::cl
