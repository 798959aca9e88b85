// Stands in for MIOpen, on the CPU. It computes real results, and refuses whatever MIOpen's
// documentation forbids: calls out of order, too little workspace, descriptors that disagree.
// Its search, its database and its activations behave as those in MIOpen's sources do.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <set>
#include <vector>

#ifndef MAJOR
#define MAJOR 3
#endif

namespace {

enum { kOk = 0, kNotInitialized = 1, kBadParm = 3, kNotImplemented = 6 };
enum { kGemm = 0, kDirect = 1, kWinograd = 3 };
using Problem = std::vector<int>;

struct Handle {
  std::set<Problem> sized;
  std::map<Problem, std::vector<int>> measured;
  std::map<Problem, std::set<int>> found;
};
struct Tensor {
  bool is_set = false;
  std::array<int, 4> size;
  size_t count() const { return size_t(size[0]) * size[1] * size[2] * size[3]; }
};
struct Convolution {
  bool is_set = false;
  int pad[2], stride[2], dilation[2], groups = 1;
  bool hybrid_search = true;
};
struct Activation {
  int mode = -1;
  float alpha;
};
struct Measured {
  int algorithm;
  float time;
  size_t memory;
};
struct Solution {
  float time;
  size_t workspace_size;
  uint64_t solution_id;
  int algorithm;
};
constexpr uint64_t kFirstId = uint64_t{1} << 40;
const std::vector<int> kFastestFirst{kWinograd, kGemm, kDirect};

std::map<void*, size_t> allocations;
const char* complaint = "";

int Refuse(int status, const char* why) { return complaint = why, status; }
#define REQUIRE(condition, why) if (!(condition)) return Refuse(kBadParm, why)
#define REQUIRE_PLAIN REQUIRE(*alpha == 1 && *beta == 0, "alpha must be 1 and beta 0")

int Describe(Tensor* x, Tensor* w, Convolution* c, Tensor* y, Problem* problem) {
  if (!x->is_set || !w->is_set || !y->is_set || !c->is_set) {
    return Refuse(kNotInitialized, "a descriptor is not set");
  }
  REQUIRE(x->size[1] == w->size[1] * c->groups, "the channels of x and w disagree");
  REQUIRE(y->size[0] == x->size[0] && y->size[1] == w->size[0], "the shape of y is wrong");
  for (int a = 0; a < 2; ++a) {
    int room = x->size[2 + a] + 2 * c->pad[a] - (w->size[2 + a] - 1) * c->dilation[a] - 1;
    REQUIRE(room >= 0 && y->size[2 + a] == room / c->stride[a] + 1, "the size of y is wrong");
    problem->insert(problem->end(), {c->pad[a], c->stride[a], c->dilation[a]});
  }
  for (Tensor* each : {x, w}) problem->insert(problem->end(), each->size.begin(), each->size.end());
  return kOk;
}

size_t Needs(int algorithm, Tensor* y) { return (algorithm == kDirect ? 0 : 4 + algorithm) * y->count(); }

int Scribble(void* workspace, size_t claimed, size_t needed) {
  REQUIRE(claimed >= needed, "the workspace is too small");
  if (!needed) return kOk;
  REQUIRE(allocations.count(workspace) && allocations[workspace] >= claimed,
          "the workspace is not that much device memory");
  std::memset(workspace, 0xff, claimed);
  return kOk;
}

}  // namespace

extern "C" {

int stand_in_searches = 0, stand_in_algorithm = -1, stand_in_objects = 0;
// How many of the algorithms the shipped database holds for every shape.
int stand_in_database = 0;

int hipMalloc(void** data, size_t bytes) {
  return allocations[*data = std::malloc(bytes)] = bytes, ++stand_in_objects, 0;
}
int hipFree(void* data) { return allocations.erase(data) ? std::free(data), --stand_in_objects, 0 : 1; }

int miopenGetVersion(size_t* major, size_t* minor, size_t* patch) {
  return *major = MAJOR, *minor = 1, *patch = 0, kOk;
}
const char* miopenGetErrorString(int) { return complaint; }
int miopenCreateWithStream(Handle** made, void*) { return *made = new Handle, ++stand_in_objects, kOk; }
int miopenDestroy(Handle* handle) { return delete handle, --stand_in_objects, kOk; }
#define DESCRIPTOR(Kind)                                                                          \
  int miopenCreate##Kind##Descriptor(Kind** it) { return *it = new Kind, ++stand_in_objects, kOk; } \
  int miopenDestroy##Kind##Descriptor(Kind* it) { return delete it, --stand_in_objects, kOk; }
DESCRIPTOR(Tensor)
DESCRIPTOR(Convolution)
DESCRIPTOR(Activation)

int miopenSet4dTensorDescriptor(Tensor* tensor, int type, int n, int c, int h, int w) {
  if (type != 1) return Refuse(kNotImplemented, "only float");
  REQUIRE(std::min({n, c, h, w}) > 0, "a size is not positive");
  return *tensor = {true, {n, c, h, w}}, kOk;
}

int miopenInitConvolutionDescriptor(Convolution* c, int mode, int ph, int pw, int sh, int sw,
                                    int dh, int dw) {
  if (mode != 0) return Refuse(kNotImplemented, "only cross-correlation");
  REQUIRE(std::min(ph, pw) >= 0 && std::min({sh, sw, dh, dw}) > 0, "a bad window");
  return *c = {true, {ph, pw}, {sh, sw}, {dh, dw}}, kOk;
}

int miopenSetConvolutionGroupCount(Convolution* c, int groups) {
  REQUIRE(c->is_set && groups > 0, "the groups are set after the descriptor");
  return c->groups = groups, kOk;
}

int miopenConvolutionForwardGetWorkSpaceSize(Handle* handle, Tensor* w, Tensor* x, Convolution* c,
                                             Tensor* y, size_t* bytes) {
  Problem problem;
  if (int status = Describe(x, w, c, y, &problem)) return status;
  handle->sized.insert(problem);
  return *bytes = Needs(kWinograd, y), kOk;
}

int miopenSetConvolutionFindMode(Convolution* c, int mode) { return c->hybrid_search = mode != 1, kOk; }

// What a search has measured comes before the shipped database.
static std::vector<int> Known(Handle* handle, const Problem& problem) {
  if (handle->measured.count(problem)) return handle->measured[problem];
  return {kFastestFirst.begin(), kFastestFirst.begin() + stand_in_database};
}

int miopenFindConvolutionForwardAlgorithm(Handle* handle, Tensor* x, void*, Tensor* w, void*,
                                          Convolution* c, Tensor* y, float* out, int room,
                                          int* count, Measured* found, void* workspace,
                                          size_t bytes, bool) {
  Problem problem;
  if (int status = Describe(x, w, c, y, &problem)) return status;
  REQUIRE(handle->sized.count(problem), "the workspace's size comes before the search");
  if (int status = Scribble(workspace, bytes, Needs(kWinograd, y))) return status;
  std::fill(out, out + y->count(), NAN);
  bool hit = c->hybrid_search && !Known(handle, problem).empty();
  if (!hit) handle->measured[problem] = kFastestFirst, ++stand_in_searches;
  *count = std::min(room, hit ? 1 : 3);
  for (int at = 0; at < *count; ++at) {
    found[at] = {kFastestFirst[at], 1.f + at, Needs(kFastestFirst[at], y)};
    handle->found[problem].insert(kFastestFirst[at]);
  }
  return kOk;
}

int miopenConvolutionForwardGetSolution(Handle* handle, Tensor* w, Tensor* x, Convolution* c,
                                        Tensor* y, size_t room, size_t* count, Solution* found) {
  Problem problem;
  if (int status = Describe(x, w, c, y, &problem)) return status;
  REQUIRE(room > 0, "there is no room for a solution");
  std::vector<int> known = Known(handle, problem);
  if (known.empty()) known = {kDirect};  // A guess, and a poor one.
  *count = std::min(room, known.size());
  for (size_t at = 0; at < *count; ++at) {
    found[at] = {1.f + at, Needs(known[at], y), kFirstId + known[at], known[at]};
  }
  return kOk;
}

int miopenConvolutionForwardGetSolutionCount(Handle* handle, Tensor* w, Tensor* x, Convolution* c,
                                             Tensor* y, size_t* count) {
  Solution all[3];
  return miopenConvolutionForwardGetSolution(handle, w, x, c, y, 3, count, all);
}

int miopenConvolutionForwardImmediate(Handle*, Tensor* w, const float* weights, Tensor* x,
                                      const float* in, Convolution* c, Tensor* y, float* out,
                                      void* workspace, size_t bytes, uint64_t id) {
  Problem problem;
  if (int status = Describe(x, w, c, y, &problem)) return status;
  REQUIRE(id >= kFirstId && id <= kFirstId + kWinograd, "no solution has that id");
  int algorithm = id - kFirstId;
  if (int status = Scribble(workspace, bytes, Needs(algorithm, y))) return status;
  stand_in_algorithm = algorithm;
  auto [batch, outputs, rows, cols] = y->size;
  for (size_t at = 0; at < y->count(); ++at) {
    int col = at % cols, row = at / cols % rows, k = at / cols / rows % outputs;
    int n = at / cols / rows / outputs, first = k / (outputs / c->groups) * w->size[1];
    const float* weight = weights + k * (w->count() / outputs);
    double sum = 0;
    for (int channel = first; channel < first + w->size[1]; ++channel) {
      for (int tap = 0; tap < w->size[2] * w->size[3]; ++tap, ++weight) {
        int i = row * c->stride[0] + tap / w->size[3] * c->dilation[0] - c->pad[0];
        int j = col * c->stride[1] + tap % w->size[3] * c->dilation[1] - c->pad[1];
        if (i < 0 || j < 0 || i >= x->size[2] || j >= x->size[3]) continue;
        sum += double(*weight) * in[((n * x->size[1] + channel) * x->size[2] + i) * x->size[3] + j];
      }
    }
    out[at] = sum;
  }
  return kOk;
}

int miopenConvolutionForward(Handle* handle, const float* alpha, Tensor* x, const float* in,
                             Tensor* w, const float* weights, Convolution* c, int algorithm,
                             const float* beta, Tensor* y, float* out, void* workspace,
                             size_t bytes) {
  Problem problem;
  if (int status = Describe(x, w, c, y, &problem)) return status;
  REQUIRE(handle->found[problem].count(algorithm), "the search comes before the convolution");
  REQUIRE_PLAIN;
  return miopenConvolutionForwardImmediate(handle, w, weights, x, in, c, y, out, workspace, bytes,
                                           kFirstId + algorithm);
}

int miopenSetActivationDescriptor(Activation* activation, int mode, double alpha, double, double) {
  return *activation = {mode, float(alpha)}, kOk;
}

int miopenActivationForward(Handle*, Activation* activation, const float* alpha, Tensor* x,
                            const float* in, const float* beta, Tensor* y, float* out) {
  bool relu = activation->mode == 3;
  if (!relu && activation->mode != 9) return Refuse(kNotImplemented, "only relu and ELU");
  REQUIRE(x->is_set && y->is_set && x->size == y->size, "x and y differ");
  REQUIRE_PLAIN;
  std::transform(in, in + x->count(), out, [&](float value) {
    if (relu) return value * (value > 0);
    return value > 0 ? value : activation->alpha * std::expm1(value);
  });
  return kOk;
}

int miopenSoftmaxForward_V2(Handle*, const float* alpha, Tensor* x, const float* in,
                            const float* beta, Tensor* y, float* out, int algorithm, int mode) {
  REQUIRE(x->is_set && y->is_set && x->size == y->size, "x and y differ");
  REQUIRE(algorithm == 1 || algorithm == 2, "the fast softmax is not stable");
  REQUIRE_PLAIN;
  size_t inner = mode == 1 ? x->size[2] * x->size[3] : 1, length = x->count() / x->size[0] / inner;
  for (size_t line = 0; line < x->size[0] * inner; ++line) {
    size_t first = line / inner * length * inner + line % inner, end = first + length * inner;
    double most = -INFINITY, sum = 0;
    for (size_t at = first; at < end; at += inner) most = std::max<double>(most, in[at]);
    for (size_t at = first; at < end; at += inner) sum += std::exp(in[at] - most);
    for (size_t at = first; at < end; at += inner) {
      double logarithm = in[at] - most - std::log(sum);
      out[at] = algorithm == 2 ? logarithm : std::exp(logarithm);
    }
  }
  return kOk;
}

}  // extern "C"
