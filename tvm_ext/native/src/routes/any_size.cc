// What a GPU's model with named sizes keeps from call to call: its memory, and its CUDA graphs.
// passes/kept_memory.py writes the calls.
//
// Every object is made by TVM's runtime, so a result may outlive the model's file.

#include <tvm/ffi/extra/c_env_api.h>

#include <algorithm>
#include <list>

#include "plans.h"

namespace {

constexpr size_t kRecentShapes = 8;
// Capturing takes several calls' time, so shapes must first show that they come back.
constexpr int kCallsBeforeCapture = 2;
constexpr int kNonBlocking = 1, kRelaxedCapture = 2;

// TVM's runtime holds the error.
struct Raised {};

using Object = std::shared_ptr<void>;

TVMFFIAny Any(int64_t number, int32_t type = kTVMFFIInt) {
  TVMFFIAny value{};
  value.type_index = type, value.v_int64 = number;
  return value;
}

TVMFFIAny Any(const Object& object) {
  return Any(reinterpret_cast<intptr_t>(object.get()), static_cast<TVMFFIObject*>(object.get())->type_index);
}

Object Shared(const TVMFFIAny& value) {
  TVMFFIObjectIncRef(value.v_obj);
  return Object(value.v_obj, TVMFFIObjectDecRef);
}

bool IsOnlyOurs(const Object& object) {
  auto* counts = &static_cast<TVMFFIObject*>(object.get())->combined_ref_count;
  return static_cast<uint32_t>(__atomic_load_n(counts, __ATOMIC_ACQUIRE)) == 1;
}

class Global {
 public:
  explicit Global(const char* name) {
    TVMFFIByteArray text{name, std::strlen(name)};
    if (TVMFFIFunctionGetGlobal(&text, &handle_) || !handle_) Fail(std::string("TVM lacks ") + name);
  }

  Object operator()(std::vector<TVMFFIAny> arguments) const {
    TVMFFIAny result{};
    if (TVMFFIFunctionCall(handle_, arguments.data(), arguments.size(), &result)) throw Raised{};
    bool is_object = result.type_index >= kTVMFFIStaticObjectBegin;
    return is_object ? Object(result.v_obj, TVMFFIObjectDecRef) : nullptr;
  }

 private:
  Handle handle_ = nullptr;
};

struct Common {
  Global allocate{"runtime.TVMTensorAllocWithScope"}, view{"runtime.TVMTensorCreateView"};
  Global invoke{"vm.builtin.invoke_closure"}, shape_of{"vm.builtin.shape_of"};
  Global set_device{"__tvm_set_device"};
};

struct Driver : Library {
  Driver() : Library(nullptr, {"libcuda.so.1"}, "NVIDIA's driver (libcuda.so.1) was not found.") {}
  TVM_EXT_FUNCTION(int, cuStreamCreate, Handle*, unsigned);
  TVM_EXT_FUNCTION(int, cuStreamDestroy_v2, Handle);
  TVM_EXT_FUNCTION(int, cuStreamBeginCapture_v2, Handle, int);
  TVM_EXT_FUNCTION(int, cuStreamEndCapture, Handle, Handle*);
  TVM_EXT_FUNCTION(int, cuGraphInstantiateWithFlags, Handle*, Handle, unsigned long long);
  TVM_EXT_FUNCTION(int, cuGraphDestroy, Handle);
  TVM_EXT_FUNCTION(int, cuGraphExecDestroy, Handle);
  TVM_EXT_FUNCTION(int, cuGraphLaunch, Handle, Handle);
  TVM_EXT_FUNCTION(int, cuMemcpyDtoDAsync_v2, void*, const void*, size_t, Handle);
};

const Driver& driver() {
  static const Driver loaded;
  return loaded;
}

void Check(int status) {
  if (status) Fail("Replaying the model failed with the CUDA error " + std::to_string(status) + ".");
}

const DLTensor& TensorOf(const TVMFFIAny& value) {
  bool is_object = value.type_index == kTVMFFITensor;
  return is_object ? *TVMFFITensorGetDLTensorPtr(value.v_obj) : *static_cast<DLTensor*>(value.v_ptr);
}

size_t Bytes(const int64_t* shape, size_t rank, DLDataType type) {
  size_t bytes = (type.bits * type.lanes + 7) / 8;
  for (size_t axis = 0; axis < rank; ++axis) bytes *= shape[axis];
  return bytes;
}

size_t Bytes(const DLTensor& tensor) { return Bytes(tensor.shape, tensor.ndim, tensor.dtype); }

// That of one virtual machine, which only one thread uses at a time.
class Machine : public Plan {
 public:
  // A machine has its own copy of each constant, so one of them tells it and its device.
  static Machine& Of(const TVMFFIAny& constant) {
    std::lock_guard lock(model_mutex);
    if (!kept->common) kept->common.reset(new Common);
    for (auto each = kept->plans.begin(); each != kept->plans.end();) {
      bool is_gone = IsOnlyOurs(static_cast<Machine&>(*each->second).constant_);
      each = is_gone ? kept->plans.erase(each) : std::next(each);
    }
    std::unique_ptr<Plan>& found = kept->plans[{constant.v_int64}];
    if (!found) found.reset(new Machine(constant));
    return static_cast<Machine&>(*found);
  }

  // A view of the family's first buffer that no tensor lies in. So a tensor has the same buffer at
  // every size, and buffers grow only in a call that is in some way the largest yet.
  Object Tensor(int64_t family, const TVMFFIAny& shape, const TVMFFIAny& type) {
    std::vector<Object>& buffers = families_[family];
    auto is_idle = [](const Object& each) { return !each || IsOnlyOurs(each); };
    auto idle = std::find_if(buffers.begin(), buffers.end(), is_idle);
    Object& buffer = idle == buffers.end() ? buffers.emplace_back() : *idle;
    const TVMFFIShapeCell& sizes = *TVMFFIShapeGetCellPtr(shape.v_obj);
    if (!buffer || Bytes(TensorOf(Any(buffer))) < Bytes(sizes.data, sizes.size, type.v_dtype)) {
      // No graph has the address of a result.
      for (Shapes& each : recent_) {
        if (buffer && family >= 0) each.graph.reset();
      }
      TVMFFIAny where = Any(0, kTVMFFIDevice);
      where.v_device = device_;
      buffer.reset();
      buffer = kept->common->allocate({shape, type, where, TVMFFIAny{}});
    }
    return kept->common->view({Any(buffer), shape, type, Any(0)});
  }

  // `call` is the machine, a function of it, that function's `inputs`, and then its outputs.
  void Replay(std::vector<TVMFFIAny> call, size_t inputs) {
    constexpr size_t kFirst = 2;
    Shapes& shapes = Recalled(&call[kFirst], inputs);
    if (shapes.calls < kCallsBeforeCapture) {
      kept->common->invoke(call);
      ++shapes.calls;
      return;
    }
    kept->common->set_device({Any(device_.device_type), Any(device_.device_id)});
    Handle stream = TVMFFIEnvGetStream(device_.device_type, device_.device_id);
    auto copy = [&](const TVMFFIAny& to, const TVMFFIAny& from) {
      const DLTensor &target = TensorOf(to), &source = TensorOf(from);
      void* start = static_cast<char*>(source.data) + source.byte_offset;
      if (Bytes(source)) Check(driver().cuMemcpyDtoDAsync_v2(target.data, start, Bytes(source), stream));
    };
    // A graph holds addresses, and the caller's change, so it works on copies.
    std::vector<TVMFFIAny> own = call;
    std::vector<Object> copies;
    for (size_t at = kFirst; at < call.size(); ++at) {
      TVMFFIAny type = Any(0, kTVMFFIDataType);
      type.v_dtype = TensorOf(call[at]).dtype;
      copies.push_back(Tensor(kCopies + at, Any(kept->common->shape_of({call[at]})), type));
      own[at] = Any(copies.back());
      if (at < kFirst + inputs) copy(own[at], call[at]);
    }
    if (!shapes.graph) shapes.graph = Captured(own);
    Check(driver().cuGraphLaunch(shapes.graph, stream));
    for (size_t at = kFirst + inputs; at < call.size(); ++at) copy(call[at], own[at]);
  }

 private:
  static constexpr int64_t kCopies = 1 << 16;

  struct Shapes {
    Key sizes;
    int calls = 0;
    Owned graph;
  };

  explicit Machine(const TVMFFIAny& constant)
      : constant_(Shared(constant)), device_(TensorOf(constant).device) {}

  // Makes them the most recent, and forgets the oldest.
  Shapes& Recalled(const TVMFFIAny* inputs, size_t count) {
    Key sizes;
    for (size_t at = 0; at < count; ++at) {
      const DLTensor& input = TensorOf(inputs[at]);
      sizes.insert(sizes.end(), input.shape, input.shape + input.ndim);
    }
    auto same = [&](const Shapes& each) { return each.sizes == sizes; };
    auto found = std::find_if(recent_.begin(), recent_.end(), same);
    if (found == recent_.end()) found = recent_.insert(found, {sizes});
    recent_.splice(recent_.begin(), recent_, found);
    if (recent_.size() > kRecentShapes) recent_.pop_back();
    return recent_.front();
  }

  Owned Captured(const std::vector<TVMFFIAny>& call) const {
    Handle made = nullptr, usual = nullptr;
    Check(driver().cuStreamCreate(&made, kNonBlocking));
    Owned stream(made, driver().cuStreamDestroy_v2);
    Check(driver().cuStreamBeginCapture_v2(stream, kRelaxedCapture));
    TVMFFIEnvSetStream(device_.device_type, device_.device_id, stream, &usual);
    bool raised = false;
    try {
      kept->common->invoke(call);
    } catch (const Raised&) {
      raised = true;
    }
    TVMFFIEnvSetStream(device_.device_type, device_.device_id, usual, nullptr);
    int status = driver().cuStreamEndCapture(stream, &made);
    Owned graph(status ? nullptr : made, driver().cuGraphDestroy);
    if (raised) throw Raised{};
    Check(status);
    Check(driver().cuGraphInstantiateWithFlags(&made, graph, 0));
    return Owned(made, driver().cuGraphExecDestroy);
  }

  Object constant_;
  DLDevice device_;
  std::map<int64_t, std::vector<Object>> families_;
  std::list<Shapes> recent_;
};

template <typename Body>
int Guarded(Body body) {
  try {
    return body(), 0;
  } catch (const std::exception& error) {
    TVMFFIErrorSetRaisedFromCStr("RuntimeError", error.what());
  } catch (const Raised&) {
  }
  return -1;
}

}  // namespace

#define TVM_EXT_FOR_THE_MACHINE(name)                                   \
  extern "C" __attribute__((visibility("default"))) int __tvm_ffi_##name( \
      void*, const TVMFFIAny* given, int count, TVMFFIAny* result)

// Given the constant, a family, a shape and a type. The families of results are negative.
TVM_EXT_FOR_THE_MACHINE(tvm_ext_tensor) {
  return Guarded([&] {
    Object tensor = Machine::Of(given[0]).Tensor(given[1].v_int64, given[2], given[3]);
    TVMFFIObjectIncRef(tensor.get());
    *result = Any(tensor);
  });
}

// Given the machine, the constant, the number of inputs, a function, its inputs and its outputs.
TVM_EXT_FOR_THE_MACHINE(tvm_ext_replay) {
  return Guarded([&] {
    std::vector<TVMFFIAny> call(given + 2, given + count);
    call[0] = given[0];
    Machine::Of(given[1]).Replay(call, given[2].v_int64);
  });
}
