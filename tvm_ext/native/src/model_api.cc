// The C interface of tvm_ext.h. A model is a flat list of calls, or else runs on TVM's Relax VM.

#include <dlfcn.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/module.h>

#include <atomic>
#include <deque>
#include <mutex>
#include <new>
#include <optional>

#include "cpu.h"
#include "manifest.h"
#include "named_sizes.h"
#include "pool.h"
#include "tvm_ext.h"

namespace tvm_ext {
namespace {

namespace ffi = tvm::ffi;
using ffi::Tensor;

constexpr DLDevice kCpu{kDLCPU, 0};

thread_local std::string last_error;

std::string Text(const json::Object& object, const char* key) {
  return object.at(key).cast<std::string>();
}

// An input or output. `info` points into the other members, so a Port never moves.
struct Port {
  // `usual` is its shape at the typical sizes, if the model has named ones.
  Port(const json::Object& spec, const Sizes* usual)
      : name(Text(spec, "name")), dtype(Text(spec, "dtype")) {
    type = ffi::StringToDLDataType(dtype);
    size_t bytes = (type.bits * type.lanes + 7) / 8;
    auto dynamic = std::runtime_error("the shape of " + name + " is not fixed; compile the model "
                                      "with --input-shapes");
    auto extents = spec.at("shape").try_cast<json::Array>();
    if (!extents) throw dynamic;
    for (const ffi::Any& extent : *extents) {
      shape.push_back(usual ? (*usual)[shape.size()] : extent.try_cast<int64_t>().value_or(-1));
      if (shape.back() < 0) throw dynamic;
      bytes *= shape.back();
    }
    info = {name.c_str(), dtype.c_str(), static_cast<int>(shape.size()), shape.data(), bytes};
  }
  Port(const Port&) = delete;

  std::string name, dtype;
  DLDataType type;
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

struct Borrowed {
  void* data;
  void AllocData(DLTensor* tensor) { tensor->data = data; }
  void FreeData(DLTensor*) {}
};

ffi::Function Global(const char* name) { return ffi::Function::GetGlobalRequired(name); }

Tensor OnHost(const ffi::Shape& shape, DLDataType type) {
  return Tensor::FromNDAlloc(AlignedStorage(), shape, type, kCpu);
}

// Refuses a process that was forked after the first call, since the driver would hang in it.
void CheckOwnsGpu() {
  static const pid_t owner = getpid();
  if (owner != getpid()) {
    throw std::runtime_error("this process was forked from one that had used a GPU; open the model "
                             "after the fork");
  }
}

// Loads the OpenCL runtime from beside this library, and gives the preferred device's name.
std::string StartOpenCL() {
  CheckOwnsGpu();
  if (!dlopen("libtvm_ext_opencl.so", RTLD_NOW)) {
    throw std::runtime_error(std::string("it needs OpenCL, but ") + dlerror() + "; export it again");
  }
  auto devices = json::Parse(Global("tvm_ext.opencl.devices")().cast<ffi::String>());
  return Text(devices.cast<json::Array>()[0].cast<json::Object>(), "name");
}

// The same for CUDA, whose first device is the one to use.
std::string StartCuda() {
  CheckOwnsGpu();
  if (!dlopen("libtvm_runtime_cuda.so", RTLD_NOW | RTLD_GLOBAL)) {
    throw std::runtime_error(std::string("it needs NVIDIA's driver and CUDA 13, but ") + dlerror());
  }
  // Only a model with layers on the host is exported with this, for its copies.
  dlopen("libtvm_ext_opencl.so", RTLD_NOW);
  constexpr int kCuda = kDLCUDA, kExists = 0, kName = 5;
  ffi::Function attribute = Global("runtime.GetDeviceAttr");
  if (!attribute(kCuda, 0, kExists).cast<int>()) {
    throw std::runtime_error("it needs an NVIDIA GPU, and CUDA finds none");
  }
  return attribute(kCuda, 0, kName).cast<std::string>();
}

// Between a tensor, wherever it is, and a caller's buffer.
void Transfer(const Tensor& tensor, void* buffer, bool into_tensor) {
  DLTensor ours = *tensor.GetDLTensorPtr(), theirs = ours;
  if (ours.device.device_type == kDLCPU) {
    void* data = static_cast<char*>(ours.data) + ours.byte_offset;
    std::memcpy(into_tensor ? data : buffer, into_tensor ? buffer : data, ffi::GetDataSize(ours));
    return;
  }
  if (ours.device.device_type == kDLCUDA) {
    Global(into_tensor ? "runtime.TVMTensorCopyFromBytes" : "runtime.TVMTensorCopyToBytes")(
        &ours, buffer, ffi::GetDataSize(ours));
    return;
  }
  theirs.data = buffer;
  theirs.device = kCpu;
  theirs.byte_offset = 0;
  Global("tvm_ext.copy")(into_tensor ? &theirs : &ours, into_tensor ? &ours : &theirs);
}

void CheckRunsHere(const json::Object& manifest) {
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

// The memory of one run. Runs that overlap each borrow one.
struct Scratch {
  std::vector<Tensor> staged;  // The inputs; for a flat list, then the outputs and the arena.
  std::vector<Tensor> room;    // With named sizes, the bytes that those lie in.
  std::vector<void*> addresses;
  std::vector<ffi::AnyView> arguments;
  ffi::Optional<ffi::Module> vm;
  ffi::Function main, forget_result;
};

// Takes no lock, which a fork could leave held.
class ScratchShelf {
 public:
  ~ScratchShelf() {
    for (auto& place : places_) delete place.load();
  }
  std::unique_ptr<Scratch> Take() {
    for (auto& place : places_) {
      if (Scratch* found = place.exchange(nullptr)) return std::unique_ptr<Scratch>(found);
    }
    return nullptr;
  }
  void Put(std::unique_ptr<Scratch> scratch) {
    for (auto& place : places_) {
      if (scratch) scratch.reset(place.exchange(scratch.release()));
    }
  }

 private:
  std::atomic<Scratch*> places_[64] = {};
};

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
    PrivateCopy copy(path);
    json::Object manifest = copy.Manifest();
    CheckRunsHere(manifest);
    auto target = manifest.at("target").cast<json::Object>();
    if ((on_gpu = target.count("gpu"))) {
      bool is_cuda = Text(target.at("tvm").cast<json::Object>(), "kind") == "cuda";
      device = {is_cuda ? kDLCUDA : kDLOpenCL, 0};
      device_name = is_cuda ? StartCuda() : StartOpenCL();
      for (const ffi::Any& at : target.at("host_inputs").cast<json::Array>()) {
        host_inputs.insert(at.cast<int64_t>());
      }
    }
    Load(copy.Path(), manifest);
    size_t end = 0;
    for (auto [side, ports] : {std::pair("inputs", &inputs), std::pair("outputs", &outputs)}) {
      for (const ffi::Any& spec : manifest.at(side).cast<json::Array>()) {
        ports->emplace_back(spec.cast<json::Object>(), named ? &typical.shapes[end++] : nullptr);
      }
    }
    shelf.Put(NewScratch());
  }

  void Load(const std::string& path, const json::Object& manifest) {
    // A model looks for TVM among the global symbols, where it is not if we came in by dlopen.
    for (const char* name : {"libtvm_ffi.so", "libtvm_runtime.so"}) {
      dlopen(name, RTLD_LAZY | RTLD_NOLOAD | RTLD_GLOBAL);
    }
    library = Global("ffi.Module.load_from_file.so")(path, "so").cast<ffi::Module>();
    std::unique_ptr<void, int (*)(void*)> handle(dlopen(path.c_str(), RTLD_LAZY), dlclose);
    auto symbol = [&](const char* name) { return dlsym(handle.get(), name); };
    // Our pool does not promise that a loop's shares run at the same time.
    on_our_pool = !symbol("__TVMBackendParallelBarrier");
    if (void* launch = on_our_pool ? symbol("__TVMBackendParallelLaunch") : nullptr) {
      *static_cast<decltype(&tvm_ext_pool_launch)*>(launch) = tvm_ext_pool_launch;
    }
    if ((calls = reinterpret_cast<decltype(calls)>(symbol("tvm_ext_calls")))) {
      arena_bytes = *static_cast<const size_t*>(symbol("tvm_ext_arena_bytes"));
    } else if (void* planner = symbol("tvm_ext_plan")) {
      calls = reinterpret_cast<decltype(calls)>(symbol("tvm_ext_open_calls"));
      named.emplace(manifest, planner, *static_cast<const size_t*>(symbol("tvm_ext_plan_length")));
      typical = named->Typical();
    }
    weights = symbol("tvm_ext_weights");
  }

  Tensor Staging(size_t position, const ffi::Shape& shape, DLDataType type) const {
    if (!on_gpu || host_inputs.count(position)) return OnHost(shape, type);
    return Global("runtime.TVMTensorAllocWithScope")(shape, type, device, nullptr).cast<Tensor>();
  }

  std::unique_ptr<Scratch> NewScratch() const {
    auto scratch = std::make_unique<Scratch>();
    if (named && calls) return scratch;
    std::vector<Tensor>& staged = scratch->staged;
    for (size_t i = 0; i < inputs.size() && !named; ++i) {
      staged.push_back(Staging(i, ffi::Shape(inputs[i].shape), inputs[i].type));
    }
    if (calls) {
      for (const Port& port : outputs) staged.push_back(OnHost(ffi::Shape(port.shape), port.type));
      staged.push_back(OnHost({static_cast<int64_t>(arena_bytes)}, {kDLUInt, 8, 1}));
      scratch->addresses.resize(staged.size());
      return scratch;
    }
    auto vm = Method(*library, "vm_load_executable")().cast<ffi::Module>();
    constexpr int kPooled = 2, kHost = kDLCPU;
    int gpu = device.device_type;
    ffi::Function initialize = Method(vm, "vm_initialization");
    on_gpu ? initialize(gpu, 0, kPooled, kHost, 0, kPooled) : initialize(kHost, 0, kPooled);
    scratch->vm = vm;
    scratch->main = Method(vm, "main");
    scratch->forget_result = Method(vm, "tvm_ext_manifest");
    return scratch;
  }

  Plan PlanFor(const int64_t* const* shapes) const {
    Plan plan;
    for (const Port& port : inputs) {
      const int64_t* given = NotNull(shapes, "the list of shapes")[plan.shapes.size()];
      if (port.info.ndim) NotNull(given, "an input's shape");
      plan.shapes.emplace_back(given, given + port.info.ndim);
      if (!named && plan.shapes.back() != port.shape) {
        throw std::runtime_error("the shape of " + port.name + " is fixed, and is another");
      }
    }
    if (named) return named->For(plan.shapes);
    for (const Port& port : outputs) plan.shapes.push_back(port.shape);
    return plan;
  }

  // The memory only grows.
  void Fit(Scratch& scratch, const Plan& plan) const {
    size_t count = calls ? plan.shapes.size() + 1 : inputs.size();
    scratch.staged.resize(count);
    scratch.addresses.resize(count);
    scratch.room.resize(count);
    for (size_t i = 0; i < count; ++i) {
      bool is_end = i < plan.shapes.size();
      ffi::Shape shape = is_end ? ffi::Shape(plan.shapes[i]) : ffi::Shape({plan.numbers[0]});
      DLDataType type = !is_end             ? DLDataType{kDLUInt, 8, 1}
                        : i < inputs.size() ? inputs[i].type
                                            : outputs[i - inputs.size()].type;
      int64_t bytes = ffi::GetDataSize(shape.Product(), type);
      Tensor& room = scratch.room[i];
      if (!room.defined() || room.shape()[0] < bytes) {
        room = scratch.staged[i] = Tensor();
        room = Staging(i, {bytes}, {kDLUInt, 8, 1});
      }
      scratch.staged[i] = Tensor::FromNDAlloc(Borrowed{room.data_ptr()}, shape, type, room.device());
    }
  }

  void Run(const Plan& plan, const void* const* sources, void* const* destinations) {
    for (size_t i = 0; i < outputs.size(); ++i) {
      NotNull(NotNull(destinations, "the list of outputs")[i], "an output buffer");
    }
    for (size_t i = 0; i < inputs.size(); ++i) {
      NotNull(NotNull(sources, "the list of inputs")[i], "an input buffer");
    }
    std::unique_lock<std::mutex> turn(gpu_turns, std::defer_lock);
    if (on_gpu) CheckOwnsGpu(), turn.lock();
    if (!on_our_pool) {
      [[maybe_unused]] thread_local bool configured = (UseAllCores(), true);
    } else if (!tvm_ext_pool_start(0)) {
      tvm_ext_pool_start(ThreadCount());
    }
    std::unique_ptr<Scratch> scratch = shelf.Take();
    if (!scratch) scratch = NewScratch();
    if (named) Fit(*scratch, plan);
    if (calls) {
      RunCalls(*scratch, plan, sources, destinations);
    } else {
      RunVm(*scratch, plan, sources, destinations);
    }
    shelf.Put(std::move(scratch));
  }

  void RunCalls(Scratch& scratch, const Plan& plan, const void* const* sources,
                void* const* destinations) const {
    std::vector<void*>& ends = scratch.addresses;
    for (size_t i = 0; i < ends.size(); ++i) ends[i] = scratch.staged[i].data_ptr();
    for (size_t i = 0; i < inputs.size(); ++i) {
      void* source = const_cast<void*>(sources[i]);
      if (reinterpret_cast<uintptr_t>(source) % ((inputs[i].type.bits + 7) / 8) == 0) {
        ends[i] = source;
      } else {
        Transfer(scratch.staged[i], source, /*into_tensor=*/true);
      }
    }
    if (calls(ends.data(), ends.back(), weights, plan.numbers.data())) {
      throw ffi::details::MoveFromSafeCallRaised();
    }
    // The caller's outputs may be unaligned, or lie over its inputs.
    for (size_t i = 0; i < outputs.size(); ++i) {
      Transfer(scratch.staged[inputs.size() + i], destinations[i], /*into_tensor=*/false);
    }
  }

  void RunVm(Scratch& scratch, const Plan& plan, const void* const* sources,
             void* const* destinations) const {
    scratch.arguments.assign(scratch.staged.begin(), scratch.staged.end());
    for (size_t i = 0; i < inputs.size(); ++i) {
      Transfer(scratch.staged[i], const_cast<void*>(sources[i]), /*into_tensor=*/true);
    }
    ffi::Any result;
    scratch.main.CallPacked(scratch.arguments.data(), scratch.arguments.size(), &result);
    // The VM holds its latest result, which would make the next run take new memory for its own.
    // Any other function of the model displaces it.
    scratch.forget_result();
    auto tuple = result.try_cast<ffi::Array<ffi::Any>>().value_or(ffi::Array<ffi::Any>{result});
    for (size_t i = 0; i < outputs.size(); ++i) {
      Tensor tensor = tuple[i].cast<Tensor>();
      size_t bytes = outputs[i].info.bytes;
      if (named) {
        bytes = ffi::GetDataSize(ffi::Shape(plan.shapes[inputs.size() + i]).Product(), outputs[i].type);
      }
      if (ffi::GetDataSize(tensor) != bytes || !tensor.IsContiguous()) {
        throw std::runtime_error(outputs[i].name + " does not have the shape that was declared");
      }
      Transfer(tensor, destinations[i], /*into_tensor=*/false);
    }
  }

  DLDevice device = kCpu;
  std::string device_name = "cpu";
  std::deque<Port> inputs, outputs;
  std::set<size_t> host_inputs;
  bool on_gpu = false, on_our_pool = false;
  std::mutex gpu_turns;
  ffi::Optional<ffi::Module> library;
  // That of a model without named sizes ignores the plan.
  int (*calls)(void* const* ends, void* arena, const void* weights, const int64_t* plan) = nullptr;
  std::optional<NamedSizes> named;
  Plan typical;
  const void* weights = nullptr;
  size_t arena_bytes = 0;
  ScratchShelf shelf;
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
    NotNull(model, "the model");
    model->Run(model->typical, inputs, outputs);
    return 0;
  });
}

int tvm_ext_output_shapes(const TvmExtModel* model, const int64_t* const* input_shapes,
                          int64_t* const* output_shapes) {
  return Guarded(-1, "find", "the output shapes", [&] {
    Plan plan = NotNull(model, "the model")->PlanFor(input_shapes);
    for (size_t i = 0; i < model->outputs.size(); ++i) {
      const Sizes& shape = plan.shapes[model->inputs.size() + i];
      int64_t* to = NotNull(output_shapes, "the list of shapes")[i];
      if (!shape.empty()) std::copy(shape.begin(), shape.end(), NotNull(to, "an output's shape"));
    }
    return 0;
  });
}

int tvm_ext_run_shaped(TvmExtModel* model, const int64_t* const* input_shapes,
                       const void* const* inputs, void* const* outputs) {
  return Guarded(-1, "run", "the model", [&] {
    Plan plan = NotNull(model, "the model")->PlanFor(input_shapes);
    model->Run(plan, inputs, outputs);
    return 0;
  });
}

void tvm_ext_close(TvmExtModel* model) { delete model; }

const char* tvm_ext_last_error(void) { return last_error.c_str(); }
