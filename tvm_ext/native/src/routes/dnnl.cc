// conv2d, matmul, softmax, relu and resize through oneDNN.
//
// Calls overlap. A primitive does not change once it is made, and a call writes only to its own
// result and workspace.

#include <pthread.h>

#include "openmp.h"
#include "plans.h"
#include "product.h"

namespace {

void Check(int status) {
  if (status) Fail(std::string("oneDNN failed: ") + lib().dnnl_status2str(status) + ".");
}

template <typename Create, typename... Arguments>
Handle Make(Create create, const Arguments&... arguments) {
  Handle made = nullptr;
  Check(create(&made, arguments...));
  return made;
}

// Memory that grows to the largest layout that it has held.
class Buffer {
 public:
  void* For(Handle layout) {
    size_t bytes = lib().dnnl_memory_desc_get_size(layout);
    if (bytes > size_) {
      data_.reset(), size_ = 0;
      data_.reset(std::aligned_alloc(kPage, (bytes + kPage - 1) / kPage * kPage));
      if (!data_) Fail("There is no memory left for oneDNN. Use a smaller batch.");
      size_ = bytes;
    }
    return data_.get();
  }

 private:
  static constexpr size_t kPage = 4096;
  std::unique_ptr<void, void (*)(void*)> data_{nullptr, std::free};
  size_t size_ = 0;
};

Handle engine();

// What one call at a time works in.
struct Workspace {
  Owned stream{Make(lib().dnnl_stream_create, engine(), kInOrder), lib().dnnl_stream_destroy};
  Buffer source, weights, result, scratch;
};

struct Common {
  Owned engine{Make(lib().dnnl_engine_create, kCpuEngine, size_t{0}), lib().dnnl_engine_destroy};
  KernelsOnOpenMp kernels;
  std::vector<std::unique_ptr<Workspace>> idle;
};

Handle engine() { return kept->common->engine; }

// A fork waits for the lock, which the child could never get from a thread that it lacks. The C
// library forgets these handlers when the model is unloaded.
void Lock() { model_mutex.lock(); }
void Unlock() { model_mutex.unlock(); }
const int fork_handlers = pthread_atfork(Lock, Unlock, Unlock);

template <typename Operation>
void Dispatch(const Call& call) {
  // A primitive keeps the number of threads that it was made for.
  Key key = call.key();
  key.push_back(Threads());
  std::unique_lock lock(model_mutex);
  ThreadLimit limit(key.back());
  Operation& plan = PlanFor<Operation>(call, std::move(key));
  auto& idle = kept->common->idle;
  if (idle.empty()) idle.push_back(std::make_unique<Workspace>());
  std::unique_ptr<Workspace> workspace = std::move(idle.back());
  idle.pop_back();
  lock.unlock();
  plan.Run(call, *workspace);
  lock.lock();
  idle.push_back(std::move(workspace));
}

Owned Layout(const Key& sizes, int tag, int type = kFloat) {
  int rank = sizes.size();
  return {Make(lib().dnnl_memory_desc_create_with_tag, rank, sizes.data(), type, tag),
          lib().dnnl_memory_desc_destroy};
}

Owned Plain(const Key& sizes, int type = kFloat) {
  return Layout(sizes, kPlainLayouts + sizes.size(), type);
}

// An NCHW tensor, or one whose channels fill whole blocks.
Owned LayoutOf(const DLTensor& tensor) {
  const int64_t* size = tensor.shape;
  if (tensor.ndim != 5) return Plain(Key(size, size + tensor.ndim));
  int tag = size[4] == 16 ? kBlocksOf16 : size[4] == 8 ? kBlocksOf8 : kBlocksOf4;
  return Layout({size[0], size[1] * size[4], size[2], size[3]}, tag);
}

// oneDNN's own scratch memory belongs to the thread that made a primitive, so we supply ours.
Owned Options() {
  Owned options(Make(lib().dnnl_primitive_attr_create), lib().dnnl_primitive_attr_destroy);
  Check(lib().dnnl_primitive_attr_set_scratchpad_mode(options, kOurScratch));
  return options;
}

struct Operand {
  int role;
  Handle layout;
  void* data;
};

class Primitive {
 public:
  explicit Primitive(Handle description)
      : description_(description, lib().dnnl_primitive_desc_destroy),
        primitive_(Make(lib().dnnl_primitive_create, description), lib().dnnl_primitive_destroy) {}

  Handle Wants(int what) const { return lib().dnnl_primitive_desc_query_md(description_, what, 0); }

  void Run(std::vector<Operand> operands, Workspace& workspace) const {
    Handle scratch = Wants(kQueryScratch);
    if (lib().dnnl_memory_desc_get_size(scratch)) {
      operands.push_back({kScratch, scratch, workspace.scratch.For(scratch)});
    }
    std::vector<Owned> memories;
    std::vector<Argument> arguments;
    for (const Operand& each : operands) {
      memories.emplace_back(Make(lib().dnnl_memory_create, each.layout, engine(), each.data),
                            lib().dnnl_memory_destroy);
      arguments.push_back({each.role, memories.back()});
    }
    Check(lib().dnnl_primitive_execute(primitive_, workspace.stream, arguments.size(),
                                       arguments.data()));
    Check(lib().dnnl_stream_wait(workspace.stream));
  }

  // Returns `to`.
  void* Run(void* from, void* to, Workspace& workspace) const {
    Run({{kSource, Wants(kQuerySource), from}, {kResult, Wants(kQueryResult), to}}, workspace);
    return to;
  }

 private:
  Owned description_, primitive_;
};

Primitive Reorder(Handle from, Handle to) {
  return Primitive(
      Make(lib().dnnl_reorder_primitive_desc_create, from, engine(), to, engine(), Options()));
}

// The ways between the layout of a tensor of ours and the one that a primitive wants.
struct Port {
  Port(const Owned& ours, Handle wanted)
      : theirs(wanted),
        differs(!lib().dnnl_memory_desc_equal(ours, wanted)),
        to(Reorder(ours, wanted)),
        from(Reorder(wanted, ours)) {}

  Handle theirs;
  bool differs;
  Primitive to, from;
};

// A convolution's second tensor, in the layout that its primitive wants.
class Weights {
 public:
  Weights(const Call& call, int type, Handle wanted, bool constant)
      : constant_(constant),
        layout_(wanted),
        pack_(Reorder(Plain(Shape(Geometry(call)), type), wanted)) {}

  static Key Shape(const Geometry& g) {
    Key sizes{g.out_channels / g.groups, g.in_channels / g.groups, g.kernel[0], g.kernel[1]};
    if (g.groups > 1) sizes.insert(sizes.begin(), g.groups);
    return sizes;
  }

  Operand For(const Call& call, Workspace& workspace) {
    auto pack = [&](Buffer& into) { return pack_.Run(call.data(1), into.For(layout_), workspace); };
    if (!constant_) return {kWeights, layout_, pack(workspace.weights)};
    // Constant weights end in a digest of themselves: their address may come back for others.
    float ending[3];
    size_t bytes = call.tensor(1).shape[0] * call.tensor(1).dtype.bits / 8;
    std::memcpy(ending, static_cast<char*>(call.data(1)) + bytes - sizeof ending, sizeof ending);
    Key digest(ending, ending + 3);
    std::lock_guard lock(model_mutex);
    auto found = packed_.find(digest);
    if (found == packed_.end()) {
      Buffer packed;
      pack(packed);
      found = packed_.emplace(digest, std::move(packed)).first;
    }
    return {kWeights, layout_, found->second.For(layout_)};
  }

 private:
  bool constant_;
  Handle layout_;
  Primitive pack_;
  std::map<Key, Buffer> packed_;
};

// Tensors: data, weights, [bias], [residual], result.
// Numbers: the geometry, transposed, constant weights, bias, residual, relu.
class Convolution : public Plan {
 public:
  explicit Convolution(const Call& call)
      : has_bias_(call.number(Geometry::kCount + 2)),
        has_residual_(call.number(Geometry::kCount + 3)),
        bias_layout_(Plain({Geometry(call).out_channels})),
        primitive_(Describe(call)),
        source_(LayoutOf(call.tensor(0)), primitive_.Wants(kQuerySource)),
        result_(LayoutOf(call.tensor(call.tensors() - 1)), primitive_.Wants(kQueryResult)),
        weights_(call, kFloat, primitive_.Wants(kQueryWeights),
                 call.number(Geometry::kCount + 1)) {}

  void Run(const Call& call, Workspace& workspace) {
    void *source = call.data(0), *result = call.out();
    if (source_.differs) {
      source = source_.to.Run(source, workspace.source.For(source_.theirs), workspace);
    }
    if (result_.differs) result = workspace.result.For(result_.theirs);
    // oneDNN adds to what the result already holds.
    if (has_residual_) result_.to.Run(call.data(2 + has_bias_), result, workspace);
    std::vector<Operand> operands{{kSource, source_.theirs, source},
                                  weights_.For(call, workspace),
                                  {kResult, result_.theirs, result}};
    if (has_bias_) operands.push_back({kBias, bias_layout_, call.data(2)});
    primitive_.Run(std::move(operands), workspace);
    if (result_.differs) result_.from.Run(result, call.out(), workspace);
  }

 private:
  Handle Describe(const Call& call) const {
    Geometry g(call);
    Owned steps(Make(lib().dnnl_post_ops_create), lib().dnnl_post_ops_destroy);
    if (has_residual_) Check(lib().dnnl_post_ops_append_sum(steps, 1, 0, 0));
    if (call.number(Geometry::kCount + 4)) {
      Check(lib().dnnl_post_ops_append_eltwise(steps, kRelu, 0, 0));
    }
    Owned options = Options();
    Check(lib().dnnl_primitive_attr_set_post_ops(options, steps));
    Check(lib().dnnl_primitive_attr_set_fpmath_mode(options, kStrictMath));
    Owned source = Layout({g.batch, g.in_channels, g.height, g.width}, kAnyLayout);
    Owned result = Layout({g.batch, g.out_channels, g.out_height, g.out_width}, kAnyLayout);
    Owned weights = Layout(Weights::Shape(g), kAnyLayout);
    int64_t gaps[] = {g.dilation[0] - 1, g.dilation[1] - 1};
    bool transposed = call.number(Geometry::kCount);
    return Make(transposed ? lib().dnnl_deconvolution_forward_primitive_desc_create
                           : lib().dnnl_convolution_forward_primitive_desc_create,
                engine(), kInference, transposed ? kDirectTransposed : kDirect, source, weights,
                has_bias_ ? bias_layout_.get() : nullptr, result, g.strides, gaps, g.before,
                g.after, options);
  }

  bool has_bias_, has_residual_;
  Owned bias_layout_;
  Primitive primitive_;
  Port source_, result_;
  Weights weights_;
};

// Tensors: NHWC data, weights, bias, the data's zero point, scales, the result's, NHWC result.
// Numbers: the geometry, and whether the data and the result are signed.
class QuantizedConvolution : public Plan {
 public:
  explicit QuantizedConvolution(const Call& call)
      : channels_(Plain({Geometry(call).out_channels})),
        one_(Plain({1}, kInt32)),
        primitive_(Describe(call)),
        weights_(call, kInt8, primitive_.Wants(kQueryWeights), true) {}

  void Run(const Call& call, Workspace& workspace) {
    int32_t zero = Byte(call.data(3), IsSigned(call, 0));
    int32_t out_zero = Byte(call.data(5), IsSigned(call, 1));
    primitive_.Run({{kSource, primitive_.Wants(kQuerySource), call.data(0)},
                    weights_.For(call, workspace),
                    {kBias, channels_, call.data(2)},
                    {kZeroPoints | kSource, one_, &zero},
                    {kScales | kWeights, channels_, call.data(4)},
                    {kZeroPoints | kResult, one_, &out_zero},
                    {kResult, primitive_.Wants(kQueryResult), call.out()}},
                   workspace);
  }

 private:
  static bool IsSigned(const Call& call, int end) { return call.number(Geometry::kCount + end); }

  static int32_t Byte(void* at, bool is_signed) {
    return is_signed ? *static_cast<int8_t*>(at) : *static_cast<uint8_t*>(at);
  }

  static Owned Image(const DLTensor& tensor, bool is_signed) {
    const int64_t* size = tensor.shape;
    return Layout({size[0], size[3], size[1], size[2]}, kChannelsLast, is_signed ? kInt8 : kUint8);
  }

  Handle Describe(const Call& call) const {
    Geometry g(call);
    Owned options = Options();
    // A mask has a bit for each axis that has its own values.
    Check(lib().dnnl_primitive_attr_set_scales_mask(options, kWeights, g.groups > 1 ? 3 : 1));
    Check(lib().dnnl_primitive_attr_set_zero_points_mask(options, kSource, 0));
    Check(lib().dnnl_primitive_attr_set_zero_points_mask(options, kResult, 0));
    int64_t gaps[] = {g.dilation[0] - 1, g.dilation[1] - 1};
    return Make(lib().dnnl_convolution_forward_primitive_desc_create, engine(), kInference, kDirect,
                Image(call.tensor(0), IsSigned(call, 0)),
                Layout(Weights::Shape(g), kAnyLayout, kInt8), channels_,
                Image(call.tensor(6), IsSigned(call, 1)), g.strides, gaps, g.before, g.after,
                options);
  }

  Owned channels_, one_;
  Primitive primitive_;
  Weights weights_;
};

class Matmul : public Plan {
 public:
  explicit Matmul(const Call& call) : product_(call), primitive_(Describe(product_)) {}

  void Run(const Call& call, Workspace& workspace) {
    float *left = static_cast<float*>(call.data(0)), *right = static_cast<float*>(call.data(1));
    primitive_.Run({{kSource, primitive_.Wants(kQuerySource), left + product_.left.offset},
                    {kWeights, primitive_.Wants(kQueryWeights), right + product_.right.offset},
                    {kResult, primitive_.Wants(kQueryResult), call.out()}},
                   workspace);
  }

 private:
  // oneDNN broadcasts a stack of one matrix.
  static Owned Strided(const Factor& factor, int64_t rows, int64_t columns) {
    int64_t sizes[] = {factor.period, rows, columns};
    int64_t strides[] = {factor.step, factor.stride, 1};
    if (factor.period == 1) strides[0] = factor.stride * (factor.transposed ? columns : rows);
    if (factor.transposed) std::swap(strides[1], strides[2]);
    return {Make(lib().dnnl_memory_desc_create_with_strides, 3, sizes, kFloat, strides),
            lib().dnnl_memory_desc_destroy};
  }

  static Handle Describe(const Product& p) {
    Owned options = Options();
    Check(lib().dnnl_primitive_attr_set_fpmath_mode(options, kStrictMath));
    return Make(lib().dnnl_matmul_primitive_desc_create, engine(), Strided(p.left, p.rows, p.depth),
                Strided(p.right, p.depth, p.columns), nullptr, Plain({p.batch, p.rows, p.columns}),
                options);
  }

  Product product_;
  Primitive primitive_;
};

// One tensor to another, in their own layouts.
template <Handle (*Describe)(const Call&, Handle, Handle)>
class Unary : public Plan {
 public:
  explicit Unary(const Call& call)
      : primitive_(Describe(call, LayoutOf(call.tensor(0)), LayoutOf(call.tensor(1)))) {}

  void Run(const Call& call, Workspace& workspace) {
    primitive_.Run(call.data(0), call.out(), workspace);
  }

 private:
  Primitive primitive_;
};

Handle Relu(const Call&, Handle source, Handle result) {
  return Make(lib().dnnl_eltwise_forward_primitive_desc_create, engine(), kInference, kRelu, source,
              result, 0.f, 0.f, Options());
}

// Along axis 1. Number: whether to give the logarithm.
Handle Softmax(const Call& call, Handle source, Handle result) {
  return Make(lib().dnnl_softmax_forward_primitive_desc_create, engine(), kInference,
              call.number(0) ? kLogSoftmax : kSoftmax, source, result, 1, Options());
}

// Number: whether it is linear.
Handle Resize(const Call& call, Handle source, Handle result) {
  return Make(lib().dnnl_resampling_forward_primitive_desc_create, engine(), kInference,
              call.number(0) ? kLinear : kNearest, static_cast<const float*>(nullptr), source,
              result, Options());
}

}  // namespace

TVM_EXT_ROUTE(tvm_ext_dnnl_conv2d, Convolution)
TVM_EXT_ROUTE(tvm_ext_dnnl_qconv2d, QuantizedConvolution)
TVM_EXT_ROUTE(tvm_ext_dnnl_matmul, Matmul)
TVM_EXT_ROUTE(tvm_ext_dnnl_relu, Unary<Relu>)
TVM_EXT_ROUTE(tvm_ext_dnnl_softmax, Unary<Softmax>)
TVM_EXT_ROUTE(tvm_ext_dnnl_resize, Unary<Resize>)
