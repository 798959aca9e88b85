// conv2d, softmax and relu through MIOpen. This follows its published header, and has only ever
// run against the stand-in in the tests.

#include <tvm/ffi/extra/c_env_api.h>

#include "descriptors.h"

namespace {

enum : int {
  kFloat = 1, kCrossCorrelation = 0, kSoftmax = 1, kLogSoftmax = 2, kAlongChannels = 1,
  kFft = 2, kWinograd = 3, kFullSearch = 1,
  // MIOpen's own relu is x * (x > 0), which turns -inf into NaN, and its clipped one turns NaN
  // into 0. Its ELU with a factor of 0 is right for both.
  kRelu = 9,
};

struct Measured {
  int algorithm;
  float milliseconds;
  size_t workspace;
};

struct Solution {
  float milliseconds;
  size_t workspace;
  uint64_t id;
  int algorithm;
};

struct Miopen : Library {
  Miopen()
      : Library("TVM_EXT_MIOPEN_LIBRARY", {"libMIOpen.so.1", "/opt/rocm/lib/libMIOpen.so.1"},
                "MIOpen (libMIOpen.so.1) was not found. Install it, or name its file in "
                "TVM_EXT_MIOPEN_LIBRARY.") {}
#define TVM_EXT_MIOPEN(name, ...) TVM_EXT_FUNCTION(int, miopen##name, __VA_ARGS__)
  TVM_EXT_FUNCTION(const char*, miopenGetErrorString, int);
  TVM_EXT_MIOPEN(CreateWithStream, Handle*, void*);
  TVM_EXT_MIOPEN(Destroy, Handle);
  TVM_EXT_MIOPEN(CreateTensorDescriptor, Handle*);
  TVM_EXT_MIOPEN(DestroyTensorDescriptor, Handle);
  TVM_EXT_MIOPEN(Set4dTensorDescriptor, Handle, int, int, int, int, int);
  TVM_EXT_MIOPEN(CreateConvolutionDescriptor, Handle*);
  TVM_EXT_MIOPEN(DestroyConvolutionDescriptor, Handle);
  TVM_EXT_MIOPEN(InitConvolutionDescriptor, Handle, int, int, int, int, int, int, int);
  TVM_EXT_MIOPEN(SetConvolutionGroupCount, Handle, int);
  TVM_EXT_MIOPEN(ConvolutionForwardGetWorkSpaceSize, Handle, Handle, Handle, Handle, Handle,
                 size_t*);
  TVM_EXT_MIOPEN(FindConvolutionForwardAlgorithm, Handle, Handle, void*, Handle, void*, Handle,
                 Handle, void*, int, int*, Measured*, void*, size_t, bool);
  TVM_EXT_OPTIONAL(int, miopenSetConvolutionFindMode, Handle, int);
  TVM_EXT_MIOPEN(ConvolutionForwardGetSolutionCount, Handle, Handle, Handle, Handle, Handle,
                 size_t*);
  TVM_EXT_MIOPEN(ConvolutionForwardGetSolution, Handle, Handle, Handle, Handle, Handle, size_t,
                 size_t*, Solution*);
  TVM_EXT_MIOPEN(ConvolutionForwardImmediate, Handle, Handle, void*, Handle, void*, Handle, Handle,
                 void*, void*, size_t, uint64_t);
  TVM_EXT_MIOPEN(CreateActivationDescriptor, Handle*);
  TVM_EXT_MIOPEN(DestroyActivationDescriptor, Handle);
  TVM_EXT_MIOPEN(SetActivationDescriptor, Handle, int, double, double, double);
  TVM_EXT_MIOPEN(ActivationForward, Handle, Handle, Scalar, Handle, void*, Scalar, Handle, void*);
  TVM_EXT_MIOPEN(SoftmaxForward_V2, Handle, Scalar, Handle, void*, Scalar, Handle, void*, int, int);
  TVM_EXT_FUNCTION(int, hipMalloc, void**, size_t);
  TVM_EXT_FUNCTION(int, hipFree, void*);
#undef TVM_EXT_MIOPEN
};

const Miopen& lib() {
  static const Miopen loaded;
  return loaded;
}

void Check(int status) {
  if (status) Fail(std::string("MIOpen failed: ") + lib().miopenGetErrorString(status) + ".");
}

Owned Tensor(int n, int c, int h, int w) {
  return Make(lib().miopenCreateTensorDescriptor, lib().miopenDestroyTensorDescriptor,
              lib().miopenSet4dTensorDescriptor, kFloat, n, c, h, w);
}

struct Common {
  // A handle holds the kernels that it has built, so each device and stream keeps its own.
  std::map<std::pair<int, void*>, Owned> handles;
};

Handle OnStream(const Call& call) {
  DLDevice device = call.device();
  void* stream = TVMFFIEnvGetStream(device.device_type, device.device_id);
  Owned& handle = kept->common->handles[{device.device_id, stream}];
  if (!handle.get()) {
    Handle made = nullptr;
    Check(lib().miopenCreateWithStream(&made, stream));
    handle = Owned(made, lib().miopenDestroy);
  }
  return handle;
}

Owned Allocate(size_t bytes) {
  void* data = nullptr;
  if (bytes && lib().hipMalloc(&data, bytes)) {
    Fail("The GPU has no memory left for MIOpen's workspace. Use a smaller batch.");
  }
  return {data, lib().hipFree};
}

// Tensors: data, weights, result. Numbers: the geometry, and whether to allow FFTs and Winograd.
class Convolution : public Plan {
 public:
  explicit Convolution(const Call& call) {
    Geometry g(call);
    x_ = Tensor(g.batch, g.in_channels, g.height, g.width);
    w_ = Tensor(g.out_channels, g.in_channels / g.groups, g.kernel[0], g.kernel[1]);
    y_ = Tensor(g.batch, g.out_channels, g.out_height, g.out_width);
    conv_ = Make(lib().miopenCreateConvolutionDescriptor, lib().miopenDestroyConvolutionDescriptor,
                 lib().miopenInitConvolutionDescriptor, kCrossCorrelation, g.before[0], g.before[1],
                 g.strides[0], g.strides[1], g.dilation[0], g.dilation[1]);
    Check(lib().miopenSetConvolutionGroupCount(conv_, g.groups));
    bool found = Search(call);
    if (!found && lib().miopenSetConvolutionFindMode) {
      // The database that MIOpen ships may hold nothing else for this shape.
      Check(lib().miopenSetConvolutionFindMode(conv_, kFullSearch));
      found = Search(call);
    }
    if (!found) Fail("MIOpen has no algorithm for this convolution. Pin another implementation.");
    workspace_ = Allocate(best_.workspace);
  }

  void Run(const Call& call) {
    Check(lib().miopenConvolutionForwardImmediate(OnStream(call), w_, call.data(1), x_,
                                                  call.data(0), conv_, y_, call.out(), workspace_,
                                                  best_.workspace, best_.id));
  }

 private:
  // Takes the fastest solution that is allowed. MIOpen's search times a shape that its database
  // lacks, and enters it there. For any other it tells only the winner, so the database is asked.
  bool Search(const Call& call) {
    Handle handle = OnStream(call);
    size_t room = 0, count = 0;
    Check(lib().miopenConvolutionForwardGetWorkSpaceSize(handle, w_, x_, conv_, y_, &room));
    Measured winner;
    int winners = 0;
    Check(lib().miopenFindConvolutionForwardAlgorithm(handle, x_, call.data(0), w_, call.data(1),
                                                      conv_, y_, call.out(), 1, &winners, &winner,
                                                      Allocate(room), room, false));
    Check(lib().miopenConvolutionForwardGetSolutionCount(handle, w_, x_, conv_, y_, &count));
    if (!count) return false;
    std::vector<Solution> fastest_first(count);
    Check(lib().miopenConvolutionForwardGetSolution(handle, w_, x_, conv_, y_, count, &count,
                                                    fastest_first.data()));
    for (size_t at = 0; at < count; ++at) {
      best_ = fastest_first[at];
      bool transforms = best_.algorithm == kFft || best_.algorithm == kWinograd;
      if (!transforms || call.number(Geometry::kCount)) return true;
    }
    return false;
  }

  Owned x_, w_, y_, conv_, workspace_;
  Solution best_{};
};

// Along axis 1 of three. Number: whether to give the logarithm.
struct Softmax : Plan {
  explicit Softmax(const Call& call) {
    const int64_t* size = call.tensor(0).shape;
    tensor = Tensor(size[0], size[1], size[2], 1);
  }
  void Run(const Call& call) {
    Check(lib().miopenSoftmaxForward_V2(OnStream(call), &kOne, tensor, call.data(0), &kZero, tensor,
                                        call.out(), call.number(0) ? kLogSoftmax : kSoftmax,
                                        kAlongChannels));
  }
  Owned tensor;
};

struct Activation : Plan {
  explicit Activation(const Call& call) : tensor(Tensor(1, 1, 1, call.tensor(0).shape[0])) {}
  void Run(const Call& call) {
    Check(lib().miopenActivationForward(OnStream(call), relu, &kOne, tensor, call.data(0), &kZero,
                                        tensor, call.out()));
  }
  Owned tensor;
  Owned relu = Make(lib().miopenCreateActivationDescriptor, lib().miopenDestroyActivationDescriptor,
                    lib().miopenSetActivationDescriptor, kRelu, 0.0, 0.0, 0.0);
};

}  // namespace

TVM_EXT_ROUTE(tvm_ext_miopen_conv2d, Convolution)
TVM_EXT_ROUTE(tvm_ext_miopen_softmax, Softmax)
TVM_EXT_ROUTE(tvm_ext_miopen_relu, Activation)
