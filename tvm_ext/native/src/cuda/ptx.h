// The instructions that C++ cannot spell, each with what older devices do instead.
// The headers of this folder are joined, in the order that schedules/cuda/launch.py gives.
#ifdef __CUDACC__

#define DEVICE __device__ __forceinline__

namespace tvm_ext {

struct Half {
  unsigned short bits;
};

DEVICE float widen(unsigned pair, int which) {
#define TVM_EXT_WIDEN(half) \
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; cvt.f32.f16 %0, " half "; }" : "=f"(wide) : "r"(pair))
  float wide;
  if (which) {
    TVM_EXT_WIDEN("high");
  } else {
    TVM_EXT_WIDEN("low");
  }
  return wide;
}

// `x`, as a value that the compiler keeps, and does not take apart to work it out again.
DEVICE int kept(int x) {
  asm("" : "+r"(x));
  return x;
}

DEVICE Half narrow(float x) {
  Half half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half.bits) : "f"(x));
  return half;
}

DEVICE unsigned narrow(float low, float high) {
#if __CUDA_ARCH__ >= 800
  unsigned pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return narrow(low).bits | unsigned(narrow(high).bits) << 16;
#endif
}

// The tensor cores would cut the low bits off, which shrinks every layer's sums a little.
DEVICE unsigned round_to_tf32(unsigned x) {
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(x) : "f"(__uint_as_float(x)));
#elif __CUDA_ARCH__ >= 800
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(x) : "f"(__uint_as_float(x)));
#endif
  return x;
}

DEVICE char* shared_memory() {
  extern __shared__ __align__(1024) char tvm_ext_shared[];
  return tvm_ext_shared;
}

DEVICE unsigned address(const void* shared) { return __cvta_generic_to_shared(shared); }

// Until this returns, the kernel before may still be running: touch only constants.
// Then the next kernel may start, and fetch its own constants.
DEVICE void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

DEVICE void prefetch(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

// 8 or 16 bytes to shared memory, or as many zeros. They have arrived after `await_copies`.
template <int kBytes>
DEVICE void copy(char* to, const void* from, bool real) {
#if __CUDA_ARCH__ >= 800
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address(to)), "l"(from),
                 "r"(real ? 16 : 0));
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(address(to)), "l"(from),
                 "r"(real ? 8 : 0));
  }
#else
  struct alignas(kBytes) Piece {
    unsigned words[kBytes / 4];
  };
  *reinterpret_cast<Piece*>(to) = real ? *static_cast<const Piece*>(from) : Piece{};
#endif
}

DEVICE void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for this thread's groups of copies, but for the last `kPending`.
template <int kPending>
DEVICE void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

// Four matrices of 8 rows of 16 bytes. Lane i names row i % 8 of matrix i / 8.
template <bool kTransposed = false>
DEVICE void load_matrices(unsigned (&to)[4], const char* row) {
#define TVM_EXT_LOAD(form)                                                                 \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                        \
               : "r"(address(row)))
  if constexpr (kTransposed) {
    TVM_EXT_LOAD(".trans");
  } else {
    TVM_EXT_LOAD("");
  }
}

#define TVM_EXT_SUMS(d) "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
#define TVM_EXT_MMA(form)                                                             \
  asm("mma.sync.aligned." form " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : TVM_EXT_SUMS(d)                                                               \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

DEVICE void mma_16x8x16(float (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
#if __CUDA_ARCH__ >= 800
  TVM_EXT_MMA("m16n8k16.row.col.f32.f16.f16.f32");
#elif __CUDA_ARCH__ >= 750
  for (int part = 0; part < 2; ++part) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, "
        "{%0,%1,%2,%3};"
        : TVM_EXT_SUMS(d)
        : "r"(a[2 * part]), "r"(a[2 * part + 1]), "r"(part ? b1 : b0));
  }
#endif
}

DEVICE void mma_16x8x8_tf32(float (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
#if __CUDA_ARCH__ >= 800
  TVM_EXT_MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
#endif
}

// Four products at once, each by lanes 4q to 4q + 3 and the four that are 16 further.
DEVICE void mma_8x8x4(float (&low)[4], float (&high)[4], const unsigned* a, const unsigned* b) {
#if __CUDA_ARCH__ >= 700
  asm("mma.sync.aligned.m8n8k4.row.col.f32.f16.f16.f32 {%0,%1,%2,%3,%4,%5,%6,%7}, {%8,%9}, "
      "{%10,%11}, {%0,%1,%2,%3,%4,%5,%6,%7};"
      : TVM_EXT_SUMS(low), TVM_EXT_SUMS(high)
      : "r"(a[0]), "r"(a[1]), "r"(b[0]), "r"(b[1]));
#endif
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define TVM_EXT_WARPGROUPS

// Rows of 128 bytes, swizzled, in groups of 8 that are 1,024 bytes apart. It counts in 16 bytes.
using Descriptor = unsigned long long;
DEVICE Descriptor describe(const char* tile) {
  return (address(tile) & 0x3ffff) >> 4 | 1ull << 16 | 64ull << 32 | 1ull << 62;
}

// Its operands are too many to write out: schedules/cuda/cores.py defines the widths in use.
template <int kColumns>
DEVICE void wgmma(float (&d)[kColumns / 8][4], Descriptor a, Descriptor b);

DEVICE void publish_to_wgmma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void begin_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_wgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
DEVICE void await_wgmma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from reading a sum before the wait above this.
DEVICE void settle(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }
#endif

// What a block wrote before it arrived is visible to the cluster's others once they have waited.
template <bool kPublishing>
DEVICE void arrive_in_cluster() {
#if __CUDA_ARCH__ >= 900
  if constexpr (kPublishing) {
    asm volatile("barrier.cluster.arrive.aligned;" ::: "memory");
  } else {
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
  }
#endif
}

DEVICE void await_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
#endif
}

// Two floats, to the place that `to` has in the shared memory of the cluster's block `rank`.
DEVICE void send(float* to, int rank, float first, float second) {
#if __CUDA_ARCH__ >= 900
  unsigned there;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(there) : "r"(address(to)), "r"(rank));
  asm volatile("st.shared::cluster.v2.f32 [%0], {%1, %2};" ::"r"(there), "f"(first), "f"(second));
#endif
}

}  // namespace tvm_ext
#endif
