// The C interface of tvm_ext.h, on TVM's Relax VM.

#include <dlfcn.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/module.h>

#include <deque>
#include <new>

#include "cpu.h"
#include "manifest.h"
#include "tvm_ext.h"

namespace tvm_ext {
namespace {

namespace ffi = tvm::ffi;
using ffi::Tensor;

constexpr int kManifestFormat = 1;
constexpr DLDevice kCpu{kDLCPU, 0}, kPreferredOpenCL{kDLOpenCL, 0};

thread_local std::string last_error;

std::string Text(const json::Object& object, const char* key) {
  return object.at(key).cast<std::string>();
}

// An input or output. `info` points into the other members, so a Port never moves.
struct Port {
  explicit Port(const json::Object& spec) : name(Text(spec, "name")), dtype(Text(spec, "dtype")) {
    DLDataType type = ffi::StringToDLDataType(dtype);
    size_t bytes = (type.bits * type.lanes + 7) / 8;
    auto dynamic = std::runtime_error("the shape of " + name + " is not fixed; compile the model "
                                      "with --input-shapes");
    auto extents = spec.at("shape").try_cast<json::Array>();
    if (!extents) throw dynamic;
    for (const ffi::Any& extent : *extents) {
      shape.push_back(extent.try_cast<int64_t>().value_or(-1));
      if (shape.back() < 0) throw dynamic;
      bytes *= shape.back();
    }
    info = {name.c_str(), dtype.c_str(), static_cast<int>(shape.size()), shape.data(), bytes};
  }
  Port(const Port&) = delete;

  std::string name, dtype;
  std::vector<int64_t> shape;
  TvmExtTensorInfo info;
};

// Kernels assume this alignment, which a caller's buffers need not have.
struct AlignedStorage {
  static constexpr std::align_val_t kAlignment{64};
  void AllocData(DLTensor* tensor) {
    tensor->data = operator new(ffi::GetDataSize(*tensor), kAlignment);
  }
  void FreeData(DLTensor* tensor) { operator delete(tensor->data, kAlignment); }
};

ffi::Function Global(const char* name) { return ffi::Function::GetGlobalRequired(name); }

// Loads the OpenCL runtime from beside this library, and gives the preferred device's name.
std::string StartOpenCL() {
  if (!dlopen("libtvm_ext_opencl.so", RTLD_NOW)) {
    throw std::runtime_error(std::string("it needs OpenCL, but ") + dlerror() + "; export it again");
  }
  auto devices = json::Parse(Global("tvm_ext.opencl.devices")().cast<ffi::String>());
  return Text(devices.cast<json::Array>()[0].cast<json::Object>(), "name");
}

// Between a tensor, wherever it is, and a caller's buffer.
void Transfer(const Tensor& tensor, void* buffer, bool into_tensor) {
  DLTensor ours = *tensor.GetDLTensorPtr(), theirs = ours;
  if (ours.device.device_type == kDLCPU) {
    void* data = static_cast<char*>(ours.data) + ours.byte_offset;
    std::memcpy(into_tensor ? data : buffer, into_tensor ? buffer : data, ffi::GetDataSize(ours));
    return;
  }
  theirs.data = buffer;
  theirs.device = kCpu;
  theirs.byte_offset = 0;
  Global("tvm_ext.copy")(into_tensor ? &theirs : &ours, into_tensor ? &ours : &theirs);
}

void CheckRunsHere(const json::Object& manifest) {
  if (manifest.at("format").cast<int>() != kManifestFormat) {
    throw std::runtime_error("another release of tvm_ext saved it; export it again");
  }
  if (Text(manifest, "tvm") != TVM_EXT_TVM_VERSION) {
    throw std::runtime_error("it needs TVM " + Text(manifest, "tvm") +
                             ", and this runtime is " TVM_EXT_TVM_VERSION "; export it again");
  }
  if (Text(manifest, "arch") != kArch) {
    throw std::runtime_error("it is for " + Text(manifest, "arch") + ", and this CPU is " + kArch +
                             "; compile it for this CPU");
  }
  std::set<std::string> present = CpuFeatures();
  std::string missing;
  for (const ffi::Any& feature : manifest.at("features").cast<json::Array>()) {
    if (!present.count(feature.cast<std::string>())) missing += " " + feature.cast<std::string>();
  }
  if (!missing.empty()) {
    throw std::runtime_error("this CPU lacks" + missing + "; compile the model for this CPU");
  }
}

// The loader hands back whatever it already has under a name, even if the file has been replaced
// since. So spell the inode's bits into the path, as steps that lead nowhere.
std::string LoaderName(const std::string& path) {
  struct stat status {};
  stat(path.c_str(), &status);
  std::string name = path[0] == '/' ? "/" : "./";
  for (ino_t bits = status.st_ino; bits; bits >>= 1) name += bits & 1 ? "./" : ".//";
  return name + path;
}

ffi::Function Method(const ffi::Module& module, const char* name) {
  auto function = module->GetFunction(name, /*query_imports=*/true);
  if (!function) throw std::runtime_error(std::string("the model has no function ") + name);
  return *function;
}

template <typename Pointer>
Pointer NotNull(Pointer pointer, const char* what) {
  if (!pointer) throw std::runtime_error(std::string(what) + " is NULL");
  return pointer;
}

// Keeps exceptions out of C.
template <typename Result, typename Body>
Result Guarded(Result failure, const char* action, const char* subject, Body body) {
  std::string reason;
  try {
    return body();
  } catch (const ffi::Error& error) {
    reason = error.message();
  } catch (const std::exception& error) {
    reason = error.what();
  }
  if (reason.empty() || reason.back() != '.') reason += ".";
  last_error = std::string("Cannot ") + action + " " + subject + ": " + reason;
  return failure;
}

const TvmExtTensorInfo* Info(const std::deque<Port>& ports, int index) {
  if (index < 0 || static_cast<size_t>(index) >= ports.size()) {
    throw std::runtime_error("index " + std::to_string(index) + " is out of range; the model has " +
                             std::to_string(ports.size()));
  }
  return &ports[index].info;
}

}  // namespace
}  // namespace tvm_ext

using namespace tvm_ext;

struct TvmExtModel {
  explicit TvmExtModel(const std::string& path) {
    json::Object manifest = ReadManifest(path);
    CheckRunsHere(manifest);
    auto target = manifest.at("target").cast<json::Object>();
    bool on_gpu = target.count("gpu");
    std::set<size_t> host_inputs;
    if (on_gpu) {
      device_name = StartOpenCL();
      for (const ffi::Any& at : target.at("host_inputs").cast<json::Array>()) {
        host_inputs.insert(at.cast<int64_t>());
      }
    }
    for (const ffi::Any& spec : manifest.at("inputs").cast<json::Array>()) {
      const Port& port = inputs.emplace_back(spec.cast<json::Object>());
      ffi::Shape shape(port.shape);
      DLDataType type = ffi::StringToDLDataType(port.dtype);
      if (on_gpu && !host_inputs.count(staged.size())) {
        auto allocate = Global("runtime.TVMTensorAllocWithScope");
        staged.push_back(allocate(shape, type, kPreferredOpenCL, nullptr).cast<Tensor>());
      } else {
        staged.push_back(Tensor::FromNDAlloc(AlignedStorage(), shape, type, kCpu));
      }
    }
    arguments.assign(staged.begin(), staged.end());
    for (const ffi::Any& spec : manifest.at("outputs").cast<json::Array>()) {
      outputs.emplace_back(spec.cast<json::Object>());
    }

    // A model looks for TVM among the global symbols, where it is not if we came in by dlopen.
    for (const char* name : {"libtvm_ffi.so", "libtvm_runtime.so"}) {
      dlopen(name, RTLD_LAZY | RTLD_NOLOAD | RTLD_GLOBAL);
    }
    library = ffi::Module::LoadFromFile(LoaderName(path));
    vm = Method(*library, "vm_load_executable")().cast<ffi::Module>();
    constexpr int kPooled = 2, kHost = kDLCPU, kDevice = kDLOpenCL;
    ffi::Function initialize = Method(*vm, "vm_initialization");
    on_gpu ? initialize(kDevice, 0, kPooled, kHost, 0, kPooled) : initialize(kHost, 0, kPooled);
    entry = Method(*vm, "main");
    forget_result = Method(*vm, "tvm_ext_manifest");
  }

  void Run(const void* const* sources, void* const* destinations) {
    // TVM keeps a thread pool for each calling thread.
    [[maybe_unused]] thread_local bool configured = (UseAllCores(), true);
    for (size_t i = 0; i < outputs.size(); ++i) {
      NotNull(NotNull(destinations, "the list of outputs")[i], "an output buffer");
    }
    for (size_t i = 0; i < inputs.size(); ++i) {
      const void* source = NotNull(NotNull(sources, "the list of inputs")[i], "an input buffer");
      Transfer(staged[i], const_cast<void*>(source), /*into_tensor=*/true);
    }
    ffi::Any result;
    entry.CallPacked(arguments.data(), arguments.size(), &result);
    // The VM holds its latest result, which would make the next run take new memory for its own.
    // Any other function of the model displaces it.
    forget_result();
    auto tuple = result.try_cast<ffi::Array<ffi::Any>>().value_or(ffi::Array<ffi::Any>{result});
    for (size_t i = 0; i < outputs.size(); ++i) {
      Tensor tensor = tuple[i].cast<Tensor>();
      if (ffi::GetDataSize(tensor) != outputs[i].info.bytes || !tensor.IsContiguous()) {
        throw std::runtime_error(outputs[i].name + " does not have the shape that was declared");
      }
      Transfer(tensor, destinations[i], /*into_tensor=*/false);
    }
  }

  std::string device_name = "cpu";
  std::deque<Port> inputs, outputs;
  std::vector<Tensor> staged;
  std::vector<ffi::AnyView> arguments;
  ffi::Optional<ffi::Module> library, vm;
  ffi::Function entry, forget_result;
};

TvmExtModel* tvm_ext_open(const char* path) {
  return Guarded<TvmExtModel*>(nullptr, "open", path ? path : "a model",
                               [&] { return new TvmExtModel(NotNull(path, "the path")); });
}

const char* tvm_ext_device_name(const TvmExtModel* model) {
  return Guarded<const char*>(nullptr, "name", "the device",
                              [&] { return NotNull(model, "the model")->device_name.c_str(); });
}

int tvm_ext_num_inputs(const TvmExtModel* model) {
  return Guarded(-1, "count", "inputs", [&] { return NotNull(model, "the model")->inputs.size(); });
}

int tvm_ext_num_outputs(const TvmExtModel* model) {
  return Guarded(-1, "count", "outputs",
                 [&] { return NotNull(model, "the model")->outputs.size(); });
}

const TvmExtTensorInfo* tvm_ext_input(const TvmExtModel* model, int index) {
  return Guarded<const TvmExtTensorInfo*>(
      nullptr, "describe", "an input",
      [&] { return Info(NotNull(model, "the model")->inputs, index); });
}

const TvmExtTensorInfo* tvm_ext_output(const TvmExtModel* model, int index) {
  return Guarded<const TvmExtTensorInfo*>(
      nullptr, "describe", "an output",
      [&] { return Info(NotNull(model, "the model")->outputs, index); });
}

int tvm_ext_run(TvmExtModel* model, const void* const* inputs, void* const* outputs) {
  return Guarded(-1, "run", "the model", [&] {
    NotNull(model, "the model")->Run(inputs, outputs);
    return 0;
  });
}

void tvm_ext_close(TvmExtModel* model) { delete model; }

const char* tvm_ext_last_error(void) { return last_error.c_str(); }
