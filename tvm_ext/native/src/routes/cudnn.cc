// conv2d, softmax, relu and bilinear resize through cuDNN.

#include "cudnn.h"

namespace {

const Cudnn& lib() {
  static const Cudnn loaded;
  return loaded;
}

void Check(int status) {
  if (status) Fail(std::string("cuDNN failed: ") + lib().cudnnGetErrorString(status) + ".");
}

Owned Tensor(int n, int c, int h, int w, int layout = kChannelsFirst, int type = kFloat) {
  return Make(lib().cudnnCreateTensorDescriptor, lib().cudnnDestroyTensorDescriptor,
              lib().cudnnSetTensor4dDescriptor, layout, type, n, c, h, w);
}

Owned TensorOf(const DLTensor& t) {
  return Tensor(t.shape[0], t.shape[1], t.shape[2], t.ndim > 3 ? t.shape[3] : 1);
}

Owned Relu() {
  return Make(lib().cudnnCreateActivationDescriptor, lib().cudnnDestroyActivationDescriptor,
              lib().cudnnSetActivationDescriptor, kRelu, kKeepNan, 0.0);
}

Handle OnStream(const Call& call) {
  Handle handle = HandleFor(call, lib().cudnnCreate, lib().cudnnDestroy);
  Check(lib().cudnnSetStream(handle, StreamFor(call)));
  return handle;
}

// Tensors: data, weights, [bias, [residual]], result. With a bias, a relu follows.
// Numbers: the geometry, channels last, whether to allow FFTs and Winograd, and TF32.
class Convolution : public Plan {
 public:
  explicit Convolution(const Call& call) {
    Geometry g(call);
    int layout = call.number(Geometry::kCount) ? kChannelsLast : kChannelsFirst;
    int type = TypeOf(call.tensor(0));
    x_ = Tensor(g.batch, g.in_channels, g.height, g.width, layout, type);
    y_ = Tensor(g.batch, g.out_channels, g.out_height, g.out_width, layout, type);
    bias_ = Tensor(1, g.out_channels, 1, 1, layout, type);
    w_ = Make(lib().cudnnCreateFilterDescriptor, lib().cudnnDestroyFilterDescriptor,
              lib().cudnnSetFilter4dDescriptor, type, layout, g.out_channels,
              g.in_channels / g.groups, g.kernel[0], g.kernel[1]);
    conv_ = Make(lib().cudnnCreateConvolutionDescriptor, lib().cudnnDestroyConvolutionDescriptor,
                 lib().cudnnSetConvolution2dDescriptor, g.before[0], g.before[1], g.strides[0],
                 g.strides[1], g.dilation[0], g.dilation[1], kCrossCorrelation, kFloat);
    Check(lib().cudnnSetConvolutionGroupCount(conv_, g.groups));
    int math = type != kFloat ? kTensorCores : call.number(Geometry::kCount + 2) ? kAllowTf32 : kOnlyFma;
    Check(lib().cudnnSetConvolutionMathType(conv_, math));
    Search(call, call.number(Geometry::kCount + 1) ? kAlgorithms : kFirstTransformingAlgorithm);
    workspace_ = Workspace(call, workspace_bytes_);
    fused_ = call.tensors() > 3 && RunFused(OnStream(call), call) == 0;
  }

  void Run(const Call& call) {
    Handle handle = OnStream(call);
    if (fused_) return Check(RunFused(handle, call));
    Check(lib().cudnnConvolutionForward(handle, &kOne, x_, call.data(0), w_, call.data(1), conv_,
                                        algorithm_, workspace_.get(), workspace_bytes_, &kZero, y_,
                                        call.out()));
    if (call.tensors() == 3) return;
    for (int at = 2; at < call.tensors() - 1; ++at) {
      Check(lib().cudnnAddTensor(handle, &kOne, at == 2 ? bias_ : y_, call.data(at), &kOne, y_,
                                 call.out()));
    }
    Check(lib().cudnnActivationForward(handle, relu_, &kOne, y_, call.out(), &kZero, y_,
                                       call.out()));
  }

 private:
  int RunFused(Handle handle, const Call& call) {
    bool residual = call.tensors() == 5;
    return lib().cudnnConvolutionBiasActivationForward(
        handle, &kOne, x_, call.data(0), w_, call.data(1), conv_, algorithm_, workspace_.get(),
        workspace_bytes_, residual ? &kOne : &kZero, y_, residual ? call.data(3) : call.out(),
        bias_, call.data(2), relu_, y_, call.out());
  }

  bool Needs(Handle handle, int algorithm, size_t* bytes) const {
    return !lib().cudnnGetConvolutionForwardWorkspaceSize(handle, x_, w_, conv_, y_, algorithm,
                                                          bytes);
  }

  // Times the algorithms below `limit`, on this call's own tensors.
  void Search(const Call& call, int limit) {
    Handle handle = OnStream(call);
    size_t room = 0;
    for (int algorithm = 0; algorithm < limit; ++algorithm) {
      size_t bytes;
      if (Needs(handle, algorithm, &bytes) && bytes <= kMostWorkspace) room = std::max(room, bytes);
    }
    std::shared_ptr<void> scratch = Allocate(room);
    while (!scratch && room) scratch = Allocate(room /= 2);
    Measured fastest_first[2 * kAlgorithms];
    int count = 0;
    Check(lib().cudnnFindConvolutionForwardAlgorithmEx(
        handle, x_, call.data(0), w_, call.data(1), conv_, y_, call.out(), 2 * kAlgorithms, &count,
        fastest_first, scratch.get(), room));
    for (int at = 0; at < count; ++at) {
      algorithm_ = fastest_first[at].algorithm;
      if (fastest_first[at].status || algorithm_ >= limit) continue;
      if (Needs(handle, algorithm_, &workspace_bytes_)) return;
    }
    Fail("cuDNN has no algorithm for this convolution. Pin another implementation.");
  }

  Owned x_, w_, y_, bias_, conv_, relu_ = Relu();
  int algorithm_ = 0;
  bool fused_ = false;
  size_t workspace_bytes_ = 0;
  std::shared_ptr<void> workspace_;
};

// Along axis 1 of three. Number: whether to give the logarithm.
struct Softmax : Plan {
  explicit Softmax(const Call& call) : tensor(TensorOf(call.tensor(0))) {}
  void Run(const Call& call) {
    Check(lib().cudnnSoftmaxForward(OnStream(call), call.number(0) ? kLogSoftmax : kSoftmax,
                                    kAlongChannels, &kOne, tensor, call.data(0), &kZero, tensor,
                                    call.out()));
  }
  Owned tensor;
};

struct Activation : Plan {
  explicit Activation(const Call& call) : tensor(Tensor(1, 1, 1, call.tensor(0).shape[0])) {}
  void Run(const Call& call) {
    Check(lib().cudnnActivationForward(OnStream(call), relu, &kOne, tensor, call.data(0), &kZero,
                                       tensor, call.out()));
  }
  Owned tensor, relu = Relu();
};

// Tensors: data, the grid of where each output lies in the input, result.
struct Sampler : Plan {
  explicit Sampler(const Call& call) : x(TensorOf(call.tensor(0))), y(TensorOf(call.tensor(2))) {
    std::vector<int> sizes(call.tensor(2).shape, call.tensor(2).shape + 4);
    sampler = Make(lib().cudnnCreateSpatialTransformerDescriptor,
                   lib().cudnnDestroySpatialTransformerDescriptor,
                   lib().cudnnSetSpatialTransformerNdDescriptor, kBilinear, kFloat, 4,
                   sizes.data());
  }
  void Run(const Call& call) {
    Check(lib().cudnnSpatialTfSamplerForward(OnStream(call), sampler, &kOne, x, call.data(0),
                                             call.data(1), &kZero, y, call.out()));
  }
  Owned x, y, sampler;
};

}  // namespace

TVM_EXT_ROUTE(tvm_ext_cudnn_conv2d, Convolution)
TVM_EXT_ROUTE(tvm_ext_cudnn_softmax, Softmax)
TVM_EXT_ROUTE(tvm_ext_cudnn_relu, Activation)
TVM_EXT_ROUTE(tvm_ext_cudnn_resize, Sampler)
