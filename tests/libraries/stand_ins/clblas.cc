// Stands in for clBLAS. It computes real results on OpenCL buffers, and refuses whatever clBLAS's
// documentation forbids: a call before clblasSetup, short rows, matrices beyond their buffers.
// Like clBLAS, it keeps a call's arguments in globals.

#include <dlfcn.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

namespace {

enum {
  kInvalidValue = -30, kNotImplemented = -1024, kNotInitialized, kInvalidMatA,
  kInvalidDim = -1017, kInvalidLeadDimA, kInsufficientMemMatA = -1011,
};
bool is_set_up = false;
void* volatile arguments[3];

template <typename... Arguments>
int OpenCl(const char* name, Arguments... values) {
  void* function = dlsym(dlopen("libOpenCL.so.1", RTLD_NOW), name);
  return reinterpret_cast<int (*)(Arguments...)>(function)(values...);
}

struct Matrix {
  void* buffer;
  size_t offset, stride, rows, cols;
  std::vector<float> values = {};

  int Move(const char* command, void* queue) {
    return OpenCl(command, queue, buffer, uint32_t{1}, 4 * offset, 4 * values.size(), values.data(),
                  uint32_t{0}, nullptr, nullptr);
  }

  // `which` is 0 for A, 1 for B and 2 for C.
  int Read(int which, void* queue) {
    constexpr uint32_t kSize = 0x1102;
    size_t bytes = 0;
    if (OpenCl("clGetMemObjectInfo", buffer, kSize, sizeof bytes, &bytes, nullptr)) {
      return kInvalidMatA + which;
    }
    if (stride < cols) return kInvalidLeadDimA + which;
    values.resize((rows - 1) * stride + cols);
    if (4 * (offset + values.size()) > bytes) return kInsufficientMemMatA + which;
    return Move("clEnqueueReadBuffer", queue);
  }

  float& operator()(size_t row, size_t col) { return values[row * stride + col]; }
};

}  // namespace

extern "C" {

int stand_in_products = 0;
// Between storing the arguments and using them.
int stand_in_microseconds = 0;

int clblasGetVersion(uint32_t* major, uint32_t* minor, uint32_t* patch) {
  return *major = 2, *minor = 12, *patch = 0, 0;
}

int clblasSetup() { return is_set_up = true, 0; }

int clblasSgemm(int order, int transpose_a, int transpose_b, size_t m, size_t n, size_t k,
                float alpha, void* a_buffer, size_t a_offset, size_t lda, void* b_buffer,
                size_t b_offset, size_t ldb, float beta, void* c_buffer, size_t c_offset, size_t ldc,
                uint32_t queue_count, void** queues, uint32_t wait_count, void* const* waits,
                void** events) {
  if (!is_set_up) return kNotInitialized;
  if (order || transpose_a > 1 || transpose_b > 1 || events) return kNotImplemented;
  if (!m || !n || !k) return kInvalidDim;
  if (queue_count != 1 || !queues || !wait_count != !waits) return kInvalidValue;
  arguments[0] = a_buffer, arguments[1] = b_buffer, arguments[2] = c_buffer;
  usleep(stand_in_microseconds);
  Matrix a{arguments[0], a_offset, lda, m, k}, b{arguments[1], b_offset, ldb, k, n};
  if (transpose_a) std::swap(a.rows, a.cols);
  if (transpose_b) std::swap(b.rows, b.cols);
  Matrix c{arguments[2], c_offset, ldc, m, n};
  int which = 0;
  for (Matrix* each : {&a, &b, &c}) {
    if (int status = each->Read(which++, *queues)) return status;
  }
  for (size_t row = 0; row < m; ++row) {
    for (size_t col = 0; col < n; ++col) {
      double sum = 0;
      for (size_t at = 0; at < k; ++at) {
        double left = transpose_a ? a(at, row) : a(row, at);
        sum += left * (transpose_b ? b(col, at) : b(at, col));
      }
      c(row, col) = alpha * sum + (beta ? beta * c(row, col) : 0);
    }
  }
  ++stand_in_products;
  return c.Move("clEnqueueWriteBuffer", *queues);
}

}  // extern "C"
