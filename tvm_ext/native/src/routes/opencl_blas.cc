// Matrix products through clBLAS or CLBlast, on our OpenCL queue and buffers.

#include "product.h"

namespace {

// Row-major and untransposed, in each library's numbers. Transposed is the next number.
enum : int { kClblasRows = 0, kClblasAsIs = 0, kClblastRows = 101, kClblastAsIs = 111 };

#define TVM_EXT_GEMM \
  int, int, int, size_t, size_t, size_t, float, Handle, size_t, size_t, Handle, size_t, size_t, \
      float, Handle, size_t, size_t

struct Clblas : Library {
  Clblas() : Library("TVM_EXT_CLBLAS_LIBRARY", {"libclBLAS.so.2"}) {
    if (clblasSetup && clblasSetup()) Fail("clblasSetup failed.");
  }
  TVM_EXT_OPTIONAL(int, clblasSetup);
  TVM_EXT_OPTIONAL(int, clblasSgemm, TVM_EXT_GEMM, uint32_t, Handle*, uint32_t, const Handle*,
                   Handle*);
};

struct Clblast : Library {
  Clblast()
      : Library("TVM_EXT_CLBLAST_LIBRARY", {"libclblast.so.1"},
                "CLBlast (libclblast.so.1) was not found. Run: apt install libclblast1, or name "
                "its file in TVM_EXT_CLBLAST_LIBRARY.") {}
  TVM_EXT_FUNCTION(int, CLBlastSgemm, TVM_EXT_GEMM, Handle*, Handle*);
};

const Clblas& clblas() {
  static const Clblas loaded;
  return loaded;
}

const Clblast& clblast() {
  static const Clblast loaded;
  return loaded;
}

Handle Queue(int device) {
  const char* name = "tvm_ext.opencl.queue";
  TVMFFIByteArray text{name, std::strlen(name)};
  TVMFFIObjectHandle function = nullptr;
  if (TVMFFIFunctionGetGlobal(&text, &function) || !function) {
    Fail(std::string("This runtime has no function ") + name + ".");
  }
  TVMFFIAny argument{}, result{};
  argument.type_index = kTVMFFIInt;
  argument.v_int64 = device;
  int failed = TVMFFIFunctionCall(function, &argument, 1, &result);
  TVMFFIObjectDecRef(function);
  if (failed) Fail(std::string(name) + " failed.");
  return result.v_ptr;
}

// A tensor's data points to its cl_mem.
Handle MemoryOf(void* data) { return *static_cast<Handle*>(data); }

// clBLAS keeps its kernels' arguments in globals, so the calls of all models take turns.
std::mutex& turn = OneForTheProcess<std::mutex>("tvm_ext.opencl_blas.mutex");

// Numbers: the product's, and whether clBLAS comes first.
struct Gemm {
  static void Run(const Call& call) {
    bool use_clblas = call.number(Product::kCount) && clblas().clblasSgemm;
    Handle queue = Queue(call.device().device_id);
    Handle a = MemoryOf(call.data(0)), b = MemoryOf(call.data(1)), c = MemoryOf(call.out());
    Product product(call);
    const Factor &left = product.left, &right = product.right;
    size_t m = product.rows, k = product.depth, n = product.columns;
    for (int64_t i = 0; i < product.batch; ++i) {
      auto multiply = [&](auto gemm, int rows, int as_is, auto... rest) {
        return gemm(rows, as_is + left.transposed, as_is + right.transposed, m, n, k, 1, a,
                    left.Start(i), left.stride, b, right.Start(i), right.stride, 0, c, i * m * n, n,
                    rest...);
      };
      int status =
          use_clblas
              ? multiply(clblas().clblasSgemm, kClblasRows, kClblasAsIs, 1, &queue, 0, nullptr,
                         nullptr)
              : multiply(clblast().CLBlastSgemm, kClblastRows, kClblastAsIs, &queue, nullptr);
      if (status) {
        Fail(std::string(use_clblas ? "clBLAS" : "CLBlast") + " failed with status " +
             std::to_string(status) + ".");
      }
    }
  }
};

template <typename Operation>
void Dispatch(const Call& call) {
  std::lock_guard lock(turn);
  Operation::Run(call);
}

}  // namespace

TVM_EXT_ROUTE(tvm_ext_opencl_gemm, Gemm)
