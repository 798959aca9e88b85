// conv2d, softmax, relu and resize through oneDNN.

#include "dnnl.h"

#include <atomic>

struct TaskGroup {
  void* barrier;
  int32_t tasks;
};
using Task = int (*)(int, TaskGroup*, void*);

// The pointer through which the model's own kernels start their threads, if any does.
extern "C" __attribute__((weak, visibility("default"))) int (*__TVMBackendParallelLaunch)(
    Task, void*, int);

namespace {

const Dnnl& lib() {
  static const Dnnl loaded;
  return loaded;
}

void Check(int status) {
  if (status) Fail(std::string("oneDNN failed: ") + lib().dnnl_status2str(status) + ".");
}

using Owned = std::unique_ptr<void, int (*)(Handle)>;

template <typename Create, typename... Arguments>
Handle Make(Create create, Arguments... arguments) {
  Handle made = nullptr;
  Check(create(&made, arguments...));
  return made;
}

Handle engine() {
  static Handle made = Make(lib().dnnl_engine_create, kCpuEngine, size_t{0});
  return made;
}

Handle stream() {
  static Handle made = Make(lib().dnnl_stream_create, engine(), kInOrder);
  return made;
}

int Threads() {
  static int count = CallGlobal("runtime.NumThreads").v_int64;
  return count;
}

// Two pools would each spin on the cores that the other needs, so the kernels move to OpenMP's.
int LaunchOnOpenMp(Task task, void* closure, int tasks) {
  struct Job {
    Task task;
    void* closure;
    std::atomic<int> status{0};
  } job{task, closure};
  auto work = [](void* shared) {
    Job& job = *static_cast<Job*>(shared);
    TaskGroup group{nullptr, lib().omp_get_num_threads()};
    if (job.task(lib().omp_get_thread_num(), &group, job.closure)) job.status = -1;
  };
  lib().GOMP_parallel(work, &job, tasks ? tasks : Threads(), 0);
  if (job.status) TVMFFIErrorSetRaisedFromCStr("RuntimeError", "A kernel ran out of memory.");
  return job.status;
}

// While this lives, oneDNN has as many threads as TVM. OpenMP's other users keep their own number.
class TvmsThreads {
 public:
  TvmsThreads() : before_(lib().GOMP_parallel ? lib().omp_get_max_threads() : 0) {
    if (before_) lib().omp_set_num_threads(Threads());
  }
  ~TvmsThreads() {
    if (before_) lib().omp_set_num_threads(before_);
  }

 private:
  int before_;
};

Owned Layout(const Key& sizes, int tag) {
  return {Make(lib().dnnl_memory_desc_create_with_tag, int(sizes.size()), sizes.data(), kFloat, tag),
          lib().dnnl_memory_desc_destroy};
}

Owned Plain(const Key& sizes) { return Layout(sizes, kPlainLayouts + sizes.size()); }

// An NCHW tensor, or one whose channels fill whole blocks.
Owned LayoutOf(const DLTensor& tensor) {
  const int64_t* size = tensor.shape;
  if (tensor.ndim != 5) return Plain(Key(size, size + tensor.ndim));
  int tag = size[4] == 16 ? kBlocksOf16 : size[4] == 8 ? kBlocksOf8 : kBlocksOf4;
  return Layout({size[0], size[1] * size[4], size[2], size[3]}, tag);
}

Owned Memory(Handle layout, bool allocate) {
  void* data = allocate ? reinterpret_cast<void*>(-1) : nullptr;
  return {Make(lib().dnnl_memory_create, layout, engine(), data), lib().dnnl_memory_destroy};
}

Handle At(const Owned& memory, void* data) {
  Check(lib().dnnl_memory_set_data_handle(memory.get(), data));
  return memory.get();
}

class Primitive {
 public:
  explicit Primitive(Handle description)
      : description_(description, lib().dnnl_primitive_desc_destroy),
        primitive_(Make(lib().dnnl_primitive_create, description), lib().dnnl_primitive_destroy) {}

  Handle Wants(int what) const {
    return lib().dnnl_primitive_desc_query_md(description_.get(), what, 0);
  }
  void Run(const std::vector<Argument>& arguments) const {
    Check(lib().dnnl_primitive_execute(primitive_.get(), stream(), arguments.size(),
                                       arguments.data()));
    Check(lib().dnnl_stream_wait(stream()));
  }
  void Run(Handle source, Handle result) const { Run({{kSource, source}, {kResult, result}}); }

 private:
  Owned description_, primitive_;
};

Primitive Reorder(Handle from, Handle to) {
  return Primitive(Make(lib().dnnl_reorder_primitive_desc_create, from, engine(), to, engine(),
                        Handle{}));
}

// A tensor of ours, with a copy in the layout that a primitive wants, if that is another.
struct Port {
  Port(const Owned& layout, Handle wanted)
      : ours(Memory(layout.get(), false)),
        differs(!lib().dnnl_memory_desc_equal(layout.get(), wanted)),
        theirs(Memory(wanted, differs)),
        to(Reorder(layout.get(), wanted)),
        from(Reorder(wanted, layout.get())) {}

  Handle For(void* data) const { return differs ? theirs.get() : At(theirs, data); }
  Handle Read(void* data) const {
    if (differs) to.Run(At(ours, data), theirs.get());
    return For(data);
  }

  Owned ours;
  bool differs;
  Owned theirs;
  Primitive to, from;
};

struct Plan {
  static void Prepare() {
    if (lib().GOMP_parallel && &__TVMBackendParallelLaunch) {
      __TVMBackendParallelLaunch = LaunchOnOpenMp;
    }
  }
};

// Tensors: data, weights, [bias], [residual], result.
// Numbers: the geometry, transposed, constant weights, bias, residual, relu.
class Convolution : public Plan {
 public:
  explicit Convolution(const Call& call)
      : constant_(call.number(Geometry::kCount + 1)),
        has_bias_(call.number(Geometry::kCount + 2)),
        has_residual_(call.number(Geometry::kCount + 3)),
        bias_layout_(Plain({Geometry(call).out_channels})),
        bias_(Memory(bias_layout_.get(), false)),
        primitive_(Describe(call)),
        source_(LayoutOf(call.tensor(0)), primitive_.Wants(kQuerySource)),
        result_(LayoutOf(call.tensor(call.tensors() - 1)), primitive_.Wants(kQueryResult)),
        plain_layout_(Plain(WeightSizes(Geometry(call)))),
        plain_(Memory(plain_layout_.get(), false)),
        pack_(Reorder(plain_layout_.get(), primitive_.Wants(kQueryWeights))) {}

  void Run(const Call& call) {
    TvmsThreads threads;
    Handle result = result_.For(call.out());
    // oneDNN adds to what the result already holds.
    if (has_residual_) result_.to.Run(At(result_.ours, call.data(2 + has_bias_)), result);
    std::vector<Argument> arguments{
        {kSource, source_.Read(call.data(0))}, {kWeights, Packed(call)}, {kResult, result}};
    if (has_bias_) arguments.push_back({kBias, At(bias_, call.data(2))});
    primitive_.Run(arguments);
    if (result_.differs) result_.from.Run(result, At(result_.ours, call.out()));
  }

 private:
  static Key WeightSizes(const Geometry& g) {
    Key sizes{g.out_channels / g.groups, g.in_channels / g.groups, g.kernel[0], g.kernel[1]};
    if (g.groups > 1) sizes.insert(sizes.begin(), g.groups);
    return sizes;
  }

  Handle Describe(const Call& call) const {
    TvmsThreads threads;
    Geometry g(call);
    Owned steps(Make(lib().dnnl_post_ops_create), lib().dnnl_post_ops_destroy);
    if (has_residual_) Check(lib().dnnl_post_ops_append_sum(steps.get(), 1, 0, 0));
    if (call.number(Geometry::kCount + 4)) {
      Check(lib().dnnl_post_ops_append_eltwise(steps.get(), kRelu, 0, 0));
    }
    Owned options(Make(lib().dnnl_primitive_attr_create), lib().dnnl_primitive_attr_destroy);
    Check(lib().dnnl_primitive_attr_set_post_ops(options.get(), steps.get()));
    Check(lib().dnnl_primitive_attr_set_fpmath_mode(options.get(), kStrictMath));
    Owned source = Layout({g.batch, g.in_channels, g.height, g.width}, kAnyLayout);
    Owned result = Layout({g.batch, g.out_channels, g.out_height, g.out_width}, kAnyLayout);
    Owned weights = Layout(WeightSizes(g), kAnyLayout);
    int64_t gaps[] = {g.dilation[0] - 1, g.dilation[1] - 1};
    bool transposed = call.number(Geometry::kCount);
    return Make(transposed ? lib().dnnl_deconvolution_forward_primitive_desc_create
                           : lib().dnnl_convolution_forward_primitive_desc_create,
                engine(), kInference, transposed ? kDirectTransposed : kDirect, source.get(),
                weights.get(), has_bias_ ? bias_layout_.get() : nullptr, result.get(), g.strides,
                gaps, g.before, g.after, options.get());
  }

  // Constant weights end in a digest of themselves: their address alone may come back for others.
  Handle Packed(const Call& call) {
    Key key;
    if (constant_) {
      const float* end = static_cast<float*>(call.data(1)) + call.tensor(1).shape[0];
      key.assign(end - 3, end);
      key.push_back(reinterpret_cast<intptr_t>(end));
    }
    auto found = packed_.find(key);
    if (found != packed_.end() && constant_) return found->second.get();
    if (found == packed_.end()) {
      found = packed_.emplace(key, Memory(primitive_.Wants(kQueryWeights), true)).first;
    }
    pack_.Run(At(plain_, call.data(1)), found->second.get());
    return found->second.get();
  }

  bool constant_, has_bias_, has_residual_;
  Owned bias_layout_, bias_;
  Primitive primitive_;
  Port source_, result_;
  Owned plain_layout_, plain_;
  Primitive pack_;
  std::map<Key, Owned> packed_;
};

// One tensor to another, in their own layouts.
template <Handle (*Describe)(const Call&, Handle, Handle)>
class Unary : public Plan {
 public:
  explicit Unary(const Call& call)
      : source_layout_(LayoutOf(call.tensor(0))),
        result_layout_(LayoutOf(call.tensor(1))),
        source_(Memory(source_layout_.get(), false)),
        result_(Memory(result_layout_.get(), false)),
        primitive_((TvmsThreads(), Describe(call, source_layout_.get(), result_layout_.get()))) {}

  void Run(const Call& call) {
    TvmsThreads threads;
    primitive_.Run(At(source_, call.data(0)), At(result_, call.out()));
  }

 private:
  Owned source_layout_, result_layout_, source_, result_;
  Primitive primitive_;
};

Handle Relu(const Call&, Handle source, Handle result) {
  return Make(lib().dnnl_eltwise_forward_primitive_desc_create, engine(), kInference, kRelu, source,
              result, 0.f, 0.f, Handle{});
}

// Along axis 1. Number: whether to give the logarithm.
Handle Softmax(const Call& call, Handle source, Handle result) {
  return Make(lib().dnnl_softmax_forward_primitive_desc_create, engine(), kInference,
              call.number(0) ? kLogSoftmax : kSoftmax, source, result, 1, Handle{});
}

// Number: whether it is linear.
Handle Resize(const Call& call, Handle source, Handle result) {
  return Make(lib().dnnl_resampling_forward_primitive_desc_create, engine(), kInference,
              call.number(0) ? kLinear : kNearest, static_cast<const float*>(nullptr), source,
              result, Handle{});
}

}  // namespace

TVM_EXT_ROUTE(tvm_ext_dnnl_conv2d, Convolution)
TVM_EXT_ROUTE(tvm_ext_dnnl_relu, Unary<Relu>)
TVM_EXT_ROUTE(tvm_ext_dnnl_softmax, Unary<Softmax>)
TVM_EXT_ROUTE(tvm_ext_dnnl_resize, Unary<Resize>)
