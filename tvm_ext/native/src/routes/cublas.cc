// Dense layers and matmul through cuBLAS's Lt interface.

#include "nvidia.h"
#include "product.h"

namespace {

enum : int {
  kFloat = 0, kStrict = 68, kTf32 = 77,
  kTransposeFirst = 3, kTransposeSecond = 4, kEpilogue = 7, kBiasPointer = 8, kAddBias = 4,
  kBatchCount = 5, kBatchStride = 6,
  kWorkspaceBytes = 1, kReductions = 3, kInFloat32 = 2, kAlignFirst = 5, kAlignSecond = 6,
};
// What NVIDIA advises for Hopper.
constexpr size_t kRoom = 32 << 20;

struct Suggestion {
  uint64_t algorithm[8];
  size_t workspace;
  int status;
  float waves;
  int reserved[4];
};

struct Cublas : Library {
  Cublas()
      : Library("TVM_EXT_CUBLAS_LIBRARY", {"libcublasLt.so.13", "libcublasLt.so.12"},
                "cuBLAS (libcublasLt.so.13) was not found. Install it, or name its file in "
                "TVM_EXT_CUBLAS_LIBRARY.") {}
#define TVM_EXT_CUBLAS(name, ...) TVM_EXT_FUNCTION(int, cublasLt##name, __VA_ARGS__)
#define TVM_EXT_DESCRIPTOR(name, ...)              \
  TVM_EXT_CUBLAS(name##Create, __VA_ARGS__);       \
  TVM_EXT_CUBLAS(name##Destroy, Handle);           \
  TVM_EXT_CUBLAS(name##SetAttribute, Handle, int, const void*, size_t)
  TVM_EXT_FUNCTION(const char*, cublasLtGetStatusString, int);
  TVM_EXT_CUBLAS(Create, Handle*);
  TVM_EXT_CUBLAS(Destroy, Handle);
  TVM_EXT_DESCRIPTOR(MatmulDesc, Handle*, int, int);
  TVM_EXT_DESCRIPTOR(MatrixLayout, Handle*, int, uint64_t, uint64_t, int64_t);
  TVM_EXT_DESCRIPTOR(MatmulPreference, Handle*);
  TVM_EXT_CUBLAS(MatmulAlgoGetHeuristic, Handle, Handle, Handle, Handle, Handle, Handle, Handle, int,
                 Suggestion*, int*);
  TVM_EXT_CUBLAS(Matmul, Handle, Handle, Scalar, void*, Handle, void*, Handle, Scalar, void*, Handle,
                 void*, Handle, const void*, void*, size_t, void*);
};

const Cublas& lib() {
  static const Cublas loaded;
  return loaded;
}

void Check(int status) {
  if (status) Fail(std::string("cuBLAS failed: ") + lib().cublasLtGetStatusString(status) + ".");
}

struct Descriptor : Owned {
  template <typename... Values>
  Descriptor(int (*create)(Handle*, Values...), int (*destroy)(Handle),
             int (*set)(Handle, int, const void*, size_t), std::decay_t<Values>... values)
      : Owned(nullptr, destroy), set_(set) {
    Handle made = nullptr;
    Check(create(&made, values...));
    reset(made);
  }

  template <typename Value>
  void Set(int attribute, Value value) {
    Check(set_(get(), attribute, &value, sizeof value));
  }

  int (*set_)(Handle, int, const void*, size_t);
};
#define TVM_EXT_KIND(name) \
  lib().cublasLt##name##Create, lib().cublasLt##name##Destroy, lib().cublasLt##name##SetAttribute

// cuBLAS goes by columns, so it is asked for right.T @ left.T.
// Tensors: the factors, [bias, [residual]], result. Numbers: the product's, and whether in TF32.
class Gemm : public Plan {
 public:
  explicit Gemm(const Call& call)
      : p_(call),
        operation_(TVM_EXT_KIND(MatmulDesc), call.number(Product::kCount) ? kTf32 : kStrict, kFloat),
        first_(Layout(call, p_.right, p_.columns, p_.depth)),
        second_(Layout(call, p_.left, p_.depth, p_.rows)),
        result_(TVM_EXT_KIND(MatrixLayout), TypeOf(call.tensor(0)), p_.columns, p_.rows, p_.columns) {
    Stack(result_, p_.rows * p_.columns);
    operation_.Set<int32_t>(kTransposeFirst, p_.right.transposed);
    operation_.Set<int32_t>(kTransposeSecond, p_.left.transposed);
    if (call.tensors() > 3) {
      operation_.Set<uint32_t>(kEpilogue, kAddBias);
      operation_.Set(kBiasPointer, call.data(2));
    }
    Descriptor wishes(TVM_EXT_KIND(MatmulPreference));
    wishes.Set<uint64_t>(kWorkspaceBytes, kRoom);
    wishes.Set<uint32_t>(kReductions, kInFloat32);
    wishes.Set(kAlignFirst, Alignment(call, p_.right));
    wishes.Set(kAlignSecond, Alignment(call, p_.left));
    int count = 0;
    Check(lib().cublasLtMatmulAlgoGetHeuristic(Own(call), operation_, first_, second_, result_,
                                               result_, wishes, 1, &best_, &count));
    if (!count) Fail("cuBLAS has no algorithm for this product. Pin another implementation.");
    workspace_ = Workspace(call, best_.workspace);
  }

  void Run(const Call& call) {
    bool residual = call.tensors() == 5;
    if (call.tensors() > 3) operation_.Set(kBiasPointer, call.data(2));
    Check(lib().cublasLtMatmul(Own(call), operation_, &kOne, Start(call, 1, p_.right), first_,
                               Start(call, 0, p_.left), second_, residual ? &kOne : &kZero,
                               residual ? call.data(3) : call.out(), result_, call.out(), result_,
                               best_.algorithm, workspace_.get(), best_.workspace, StreamFor(call)));
  }

 private:
  static Handle Own(const Call& call) {
    return HandleFor(call, lib().cublasLtCreate, lib().cublasLtDestroy);
  }
  static int64_t Bytes(const Call& call, int64_t count) { return count * call.tensor(0).dtype.bits / 8; }
  static void* Start(const Call& call, int at, const Factor& factor) {
    return static_cast<char*>(call.data(at)) + Bytes(call, factor.offset);
  }
  static uint32_t Alignment(const Call& call, const Factor& factor) {
    int64_t bits = Bytes(call, factor.offset) | 16;
    return bits & -bits;
  }

  void Stack(Descriptor& layout, int64_t step) const {
    layout.Set<int32_t>(kBatchCount, p_.batch);
    layout.Set(kBatchStride, step);
  }

  Descriptor Layout(const Call& call, const Factor& factor, int64_t along, int64_t across) const {
    if (factor.transposed) std::swap(along, across);
    Descriptor layout(TVM_EXT_KIND(MatrixLayout), TypeOf(call.tensor(0)), along, across, factor.stride);
    Stack(layout, factor.period > 1 ? factor.step : 0);
    return layout;
  }

  Product p_;
  Descriptor operation_, first_, second_, result_;
  Suggestion best_;
  std::shared_ptr<void> workspace_;
};

}  // namespace

TVM_EXT_ROUTE(tvm_ext_cublas_gemm, Gemm)
