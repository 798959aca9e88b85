// conv2d, softmax and relu through MIOpen. This follows its published header, and has only ever
// run against the stand-in in the tests.

#include <tvm/ffi/extra/c_env_api.h>

#include <algorithm>

#include "descriptors.h"

namespace {

enum : int {
  kFloat = 1, kCrossCorrelation = 0, kRelu = 3, kSoftmax = 1, kLogSoftmax = 2, kAlongChannels = 1,
  kFft = 2, kWinograd = 3, kAlgorithms = 5,
};

struct Measured {
  int algorithm;
  float milliseconds;
  size_t workspace;
};

struct Miopen : Library {
  Miopen()
      : Library("TVM_EXT_MIOPEN_LIBRARY", {"libMIOpen.so.1", "/opt/rocm/lib/libMIOpen.so.1"},
                "MIOpen (libMIOpen.so.1) was not found. Install it, or name its file in "
                "TVM_EXT_MIOPEN_LIBRARY.") {}
#define TVM_EXT_MIOPEN(name, ...) TVM_EXT_FUNCTION(int, miopen##name, __VA_ARGS__)
  TVM_EXT_FUNCTION(const char*, miopenGetErrorString, int);
  TVM_EXT_MIOPEN(CreateWithStream, Handle*, void*);
  TVM_EXT_MIOPEN(CreateTensorDescriptor, Handle*);
  TVM_EXT_MIOPEN(Set4dTensorDescriptor, Handle, int, int, int, int, int);
  TVM_EXT_MIOPEN(CreateConvolutionDescriptor, Handle*);
  TVM_EXT_MIOPEN(InitConvolutionDescriptor, Handle, int, int, int, int, int, int, int);
  TVM_EXT_MIOPEN(SetConvolutionGroupCount, Handle, int);
  TVM_EXT_MIOPEN(ConvolutionForwardGetWorkSpaceSize, Handle, Handle, Handle, Handle, Handle,
                 size_t*);
  TVM_EXT_MIOPEN(FindConvolutionForwardAlgorithm, Handle, Handle, void*, Handle, void*, Handle,
                 Handle, void*, int, int*, Measured*, void*, size_t, bool);
  TVM_EXT_MIOPEN(ConvolutionForward, Handle, Scalar, Handle, void*, Handle, void*, Handle, int,
                 Scalar, Handle, void*, void*, size_t);
  TVM_EXT_MIOPEN(CreateActivationDescriptor, Handle*);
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

Handle Tensor(int n, int c, int h, int w) {
  return Make(lib().miopenCreateTensorDescriptor, lib().miopenSet4dTensorDescriptor, kFloat, n, c,
              h, w);
}

// A handle holds the kernels that its searches built, so each stream keeps its own.
Handle OnStream(const Call& call) {
  static std::map<std::pair<int, void*>, Handle> handles;
  DLDevice device = call.device();
  void* stream = TVMFFIEnvGetStream(device.device_type, device.device_id);
  Handle& handle = handles[{device.device_id, stream}];
  if (!handle) Check(lib().miopenCreateWithStream(&handle, stream));
  return handle;
}

std::shared_ptr<void> Allocate(size_t bytes) {
  void* data = nullptr;
  if (!bytes) return nullptr;
  if (lib().hipMalloc(&data, bytes)) {
    Fail("The GPU has no memory left for MIOpen's workspace. Use a smaller batch.");
  }
  return std::shared_ptr<void>(data, lib().hipFree);
}

struct Plan {
  static void Prepare() { lib(); }
};

// Tensors: data, weights, result. Numbers: the geometry, and whether to allow FFTs and Winograd.
class Convolution : public Plan {
 public:
  explicit Convolution(const Call& call) {
    Geometry g(call);
    x_ = Tensor(g.batch, g.in_channels, g.height, g.width);
    w_ = Tensor(g.out_channels, g.in_channels / g.groups, g.kernel[0], g.kernel[1]);
    y_ = Tensor(g.batch, g.out_channels, g.out_height, g.out_width);
    conv_ = Make(lib().miopenCreateConvolutionDescriptor, lib().miopenInitConvolutionDescriptor,
                 kCrossCorrelation, g.before[0], g.before[1], g.strides[0], g.strides[1],
                 g.dilation[0], g.dilation[1]);
    Check(lib().miopenSetConvolutionGroupCount(conv_, g.groups));
  }

  void Run(const Call& call) {
    Handle handle = OnStream(call);
    if (handle != searched_) Search(handle, call);
    Check(lib().miopenConvolutionForward(handle, &kOne, x_, call.data(0), w_, call.data(1), conv_,
                                         best_.algorithm, &kZero, y_, call.out(), workspace_.get(),
                                         best_.workspace));
  }

 private:
  // MIOpen demands this order: the workspace's size, the search, and only then the convolution.
  void Search(Handle handle, const Call& call) {
    size_t room = 0;
    Check(lib().miopenConvolutionForwardGetWorkSpaceSize(handle, w_, x_, conv_, y_, &room));
    Measured fastest_first[kAlgorithms];
    int count = 0;
    Check(lib().miopenFindConvolutionForwardAlgorithm(
        handle, x_, call.data(0), w_, call.data(1), conv_, y_, call.out(), kAlgorithms, &count,
        fastest_first, Allocate(room).get(), room, false));
    const Measured* found = std::find_if(fastest_first, fastest_first + count, [&](Measured each) {
      return call.number(Geometry::kCount) || (each.algorithm != kFft && each.algorithm != kWinograd);
    });
    if (found == fastest_first + count) {
      Fail("MIOpen has no algorithm for this convolution. Pin another implementation.");
    }
    best_ = *found;
    workspace_ = Allocate(best_.workspace);
    searched_ = handle;
  }

  Handle x_, w_, y_, conv_, searched_ = nullptr;
  Measured best_{};
  std::shared_ptr<void> workspace_;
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
  Handle tensor;
};

struct Activation : Plan {
  explicit Activation(const Call& call) : tensor(Tensor(1, 1, 1, call.tensor(0).shape[0])) {}
  void Run(const Call& call) {
    Check(lib().miopenActivationForward(OnStream(call), relu, &kOne, tensor, call.data(0), &kZero,
                                        tensor, call.out()));
  }
  Handle tensor, relu = Make(lib().miopenCreateActivationDescriptor,
                             lib().miopenSetActivationDescriptor, kRelu, 0.0, 0.0, 0.0);
};

}  // namespace

TVM_EXT_ROUTE(tvm_ext_miopen_conv2d, Convolution)
TVM_EXT_ROUTE(tvm_ext_miopen_softmax, Softmax)
TVM_EXT_ROUTE(tvm_ext_miopen_relu, Activation)
