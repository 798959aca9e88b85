// The part of oneDNN 3's C interface that the route calls, and the OpenMP that it brings.
#pragma once

#include "route.h"

namespace {

enum : int {
  kCpuEngine = 1, kInOrder = 1, kInference = 96, kStrictMath = 0,
  kFloat = 3, kInt32 = 4, kInt8 = 5, kUint8 = 6,
  kAnyLayout = 1, kPlainLayouts = 1,  // The plain layout of rank n is kPlainLayouts + n.
  kBlocksOf4 = 84, kBlocksOf8 = 102, kBlocksOf16 = 78, kChannelsLast = 22,
  kDirect = 1, kDirectTransposed = 10, kNearest = 0x2fff0, kLinear = 0x2fff1,
  kSoftmax = 0x30000, kLogSoftmax = 0x30001,
  // oneDNN's own relu turns a NaN into 0. Its ELU with a factor of 0 is a relu that keeps it.
  kRelu = 34,
  kQuerySource = 129, kQueryWeights = 131, kQueryResult = 133, kQueryScratch = 136,
  kSource = 1, kResult = 17, kWeights = 33, kBias = 41, kScratch = 80, kOurScratch = 1,
  kScales = 4096, kZeroPoints = 8192,
};

struct Argument {
  int role;
  Handle memory;
};
using Sizes = const int64_t*;

// Debian adds the minor version to the name.
inline std::vector<std::string> Sonames() {
  std::vector<std::string> names{"libdnnl.so.3"};
  for (int minor = 30; minor >= 0; --minor) {
    names.push_back("libdnnl.so.3." + std::to_string(minor));
  }
  return names;
}

struct Dnnl : Library {
  Dnnl()
      : Library("TVM_EXT_DNNL_LIBRARY", Sonames(),
                "oneDNN 3 (libdnnl.so.3) was not found. Install it, or name its file in "
                "TVM_EXT_DNNL_LIBRARY.") {}
#define TVM_EXT_DNNL(name, ...) TVM_EXT_FUNCTION(int, dnnl_##name, __VA_ARGS__)
#define TVM_EXT_CONVOLUTION \
  Handle*, Handle, int, int, Handle, Handle, Handle, Handle, Sizes, Sizes, Sizes, Sizes, Handle
  TVM_EXT_DNNL(engine_create, Handle*, int, size_t);
  TVM_EXT_DNNL(engine_destroy, Handle);
  TVM_EXT_DNNL(stream_create, Handle*, Handle, unsigned);
  TVM_EXT_DNNL(stream_wait, Handle);
  TVM_EXT_DNNL(stream_destroy, Handle);
  TVM_EXT_DNNL(memory_desc_create_with_tag, Handle*, int, Sizes, int, int);
  TVM_EXT_DNNL(memory_desc_create_with_strides, Handle*, int, Sizes, int, Sizes);
  TVM_EXT_DNNL(memory_desc_equal, Handle, Handle);
  TVM_EXT_FUNCTION(size_t, dnnl_memory_desc_get_size, Handle);
  TVM_EXT_DNNL(memory_desc_destroy, Handle);
  TVM_EXT_DNNL(memory_create, Handle*, Handle, Handle, void*);
  TVM_EXT_DNNL(memory_destroy, Handle);
  TVM_EXT_DNNL(primitive_attr_create, Handle*);
  TVM_EXT_DNNL(primitive_attr_set_fpmath_mode, Handle, int);
  TVM_EXT_DNNL(primitive_attr_set_scratchpad_mode, Handle, int);
  TVM_EXT_DNNL(primitive_attr_set_scales_mask, Handle, int, int);
  TVM_EXT_DNNL(primitive_attr_set_zero_points_mask, Handle, int, int);
  TVM_EXT_DNNL(primitive_attr_set_post_ops, Handle, Handle);
  TVM_EXT_DNNL(primitive_attr_destroy, Handle);
  TVM_EXT_DNNL(post_ops_create, Handle*);
  TVM_EXT_DNNL(post_ops_append_sum, Handle, float, int32_t, int);
  TVM_EXT_DNNL(post_ops_append_eltwise, Handle, int, float, float);
  TVM_EXT_DNNL(post_ops_destroy, Handle);
  TVM_EXT_DNNL(convolution_forward_primitive_desc_create, TVM_EXT_CONVOLUTION);
  TVM_EXT_DNNL(deconvolution_forward_primitive_desc_create, TVM_EXT_CONVOLUTION);
  TVM_EXT_DNNL(eltwise_forward_primitive_desc_create, Handle*, Handle, int, int, Handle, Handle,
               float, float, Handle);
  TVM_EXT_DNNL(softmax_forward_primitive_desc_create, Handle*, Handle, int, int, Handle, Handle,
               int, Handle);
  TVM_EXT_DNNL(resampling_forward_primitive_desc_create, Handle*, Handle, int, int, const float*,
               Handle, Handle, Handle);
  TVM_EXT_DNNL(matmul_primitive_desc_create, Handle*, Handle, Handle, Handle, Handle, Handle,
               Handle);
  TVM_EXT_DNNL(reorder_primitive_desc_create, Handle*, Handle, Handle, Handle, Handle, Handle);
  TVM_EXT_FUNCTION(Handle, dnnl_primitive_desc_query_md, Handle, int, int);
  TVM_EXT_DNNL(primitive_desc_destroy, Handle);
  TVM_EXT_DNNL(primitive_create, Handle*, Handle);
  TVM_EXT_DNNL(primitive_execute, Handle, Handle, int, const Argument*);
  TVM_EXT_DNNL(primitive_destroy, Handle);
  TVM_EXT_FUNCTION(const char*, dnnl_status2str, int);
  // Every OpenMP runtime has GCC's entry point. A build for TBB, or a serial one, has none.
  TVM_EXT_OPTIONAL(void, GOMP_parallel, void (*)(void*), void*, unsigned, unsigned);
  TVM_EXT_OPTIONAL(int, omp_get_thread_num);
  TVM_EXT_OPTIONAL(int, omp_get_num_threads);
  TVM_EXT_OPTIONAL(int, omp_get_max_threads);
  TVM_EXT_OPTIONAL(void, omp_set_num_threads, int);
#undef TVM_EXT_CONVOLUTION
#undef TVM_EXT_DNNL
};

inline const Dnnl& lib() {
  static const Dnnl loaded;
  return loaded;
}

}  // namespace
