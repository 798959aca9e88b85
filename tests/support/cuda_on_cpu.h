// A stand-in for CUDA and for native/src/cuda/ptx.h, so that the kernels run on a CPU.
//
// Each thread of a cluster is a fiber. The instructions follow the PTX manual's layouts. A copy
// arrives as late as it may, and shared memory starts as NaN, so a missing wait shows.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define DEVICE inline
#define TVM_EXT_WARPGROUPS

namespace stand_in {

struct Barrier {
  int arrived, round;
};
struct Copy {
  char* to;
  const void* from;
  int bytes, group;
};
struct Warp {
  Barrier barrier;
  unsigned words[32][6];
  const char* rows[32];
};
struct Block {
  Barrier barrier;
  Warp warps[32];
  char* shared;
};
struct Fiber {
  ucontext_t context;
  Block* block;
  unsigned thread, number;
  int groups, copies, cluster_round;
  bool done;
  Copy pending[512];
};

inline ucontext_t scheduler;
inline Fiber* self;
inline Block blocks[8];
inline Barrier cluster_barrier;
inline int threads, cluster, shared_bytes, progress;
inline void (*kernel)(void**);
inline void** arguments;

inline void require(bool holds, const char* what) {
  if (!holds) fprintf(stderr, "%s\n", what), abort();
}
inline int arrive(Barrier& barrier, int count) {
  int round = barrier.round;
  if (++barrier.arrived == count) barrier.arrived = 0, ++barrier.round;
  return ++progress, round;
}
inline void await(Barrier& barrier, int round) {
  while (barrier.round == round) swapcontext(&self->context, &scheduler);
}
inline Warp& warp() { return self->block->warps[self->thread / 32]; }
inline int lane() { return self->thread % 32; }
inline void meet() { await(warp().barrier, arrive(warp().barrier, 32)); }
inline void check_shared(const void* at, int bytes) {
  long offset = (const char*)at - self->block->shared;
  require(offset >= 0 && offset + bytes <= shared_bytes && offset % bytes == 0, "bad shared address");
}

inline void launch(void (*body)(void**), void** tensors, const int* grid) {
  constexpr int kStack = 1 << 16;
  kernel = body, arguments = tensors, threads = grid[1], shared_bytes = grid[2], cluster = grid[3];
  int count = threads * cluster, room = (shared_bytes + 1023) / 1024 * 1024 + 1024;
  auto* fibers = (Fiber*)calloc(count, sizeof(Fiber));
  char *stacks = (char*)malloc(count * kStack), *shared = (char*)aligned_alloc(1024, cluster * room);
  for (int first = 0; first < grid[0]; first += cluster) {
    memset(shared, 0xff, cluster * room);
    for (int at = 0; at < count; ++at) {
      Fiber& fiber = fibers[at];
      fiber.block = blocks + at / threads, fiber.block->shared = shared + at / threads * room;
      fiber.thread = at % threads, fiber.number = first + at / threads;
      fiber.groups = fiber.copies = fiber.done = 0;
      getcontext(&fiber.context);
      fiber.context.uc_stack = {stacks + at * kStack, 0, kStack};
      fiber.context.uc_link = &scheduler;
      makecontext(&fiber.context, [] { kernel(arguments), self->done = true, ++progress; }, 0);
    }
    for (bool running = true; running;) {
      running = false, progress = 0;
      for (self = fibers; self < fibers + count; ++self) {
        if (!self->done) running = true, swapcontext(&scheduler, &self->context);
      }
      require(progress || !running, "the threads wait for each other");
    }
    for (int at = 0; at < cluster * room; ++at) {
      require(at % room < shared_bytes || shared[at] == char(0xff), "a store past shared memory");
    }
  }
  free(fibers), free(stacks), free(shared);
}

struct Index {
  unsigned x;
};

}  // namespace stand_in

#define threadIdx (stand_in::Index{stand_in::self->thread})
#define blockIdx (stand_in::Index{stand_in::self->number})

template <class T>
T min(T a, T b) { return a < b ? a : b; }
template <class T>
T max(T a, T b) { return a < b ? b : a; }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long)a * b >> 32; }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }

inline void __syncthreads() {
  using namespace stand_in;
  await(self->block->barrier, arrive(self->block->barrier, threads));
}
template <class T>
T __shfl_sync(unsigned, T x, int from) {
  using namespace stand_in;
  warp().words[lane()][0] = __builtin_bit_cast(unsigned, x), meet();
  return x = __builtin_bit_cast(T, warp().words[from][0]), meet(), x;
}
inline float __shfl_xor_sync(unsigned all, float x, int bits) {
  return __shfl_sync(all, x, stand_in::lane() ^ bits);
}

namespace tvm_ext {
using stand_in::check_shared, stand_in::lane, stand_in::meet, stand_in::self, stand_in::warp;

struct Half {
  unsigned short bits;
};
inline int kept(int x) { return x; }
inline Half narrow(float x) { return __builtin_bit_cast(Half, _Float16(x)); }
inline unsigned narrow(float low, float high) { return narrow(low).bits | narrow(high).bits << 16; }
inline unsigned round_to_tf32(unsigned x) { return (x << 1) >= 0xff000000 ? x : (x + 0x1000) & ~0x1fff; }
inline float widen(unsigned pair, int which) {
  return __builtin_bit_cast(_Float16, (unsigned short)(pair >> 16 * which));
}

inline char* shared_memory() { return self->block->shared; }
inline void await_inputs() {}
inline void prefetch(const void* from) { *(volatile const char*)from; }

template <int kBytes>
void copy(char* to, const void* from, bool real) {
  check_shared(to, kBytes), memset(to, 0xff, kBytes);
  stand_in::require((size_t)from % kBytes == 0 || !real, "a misaligned copy");
  stand_in::require(self->copies < 512, "too many copies");
  self->pending[self->copies++] = {to, real ? from : nullptr, kBytes, self->groups};
}
inline void commit_copies() { ++self->groups; }
template <int kPending>
void await_copies() {
  int kept = 0;
  for (auto* each = self->pending; each < self->pending + self->copies; ++each) {
    if (each->group >= self->groups - kPending) self->pending[kept++] = *each;
    else if (each->from) memcpy(each->to, each->from, each->bytes);
    else memset(each->to, 0, each->bytes);
  }
  self->copies = kept;
}

template <bool kTransposed = false>
void load_matrices(unsigned (&to)[4], const char* row) {
  check_shared(row, 16), warp().rows[lane()] = row, meet();
  for (int matrix = 0; matrix < 4; ++matrix) {
    auto at = [&](int row, int column) {
      return ((const unsigned short*)warp().rows[8 * matrix + (kTransposed ? column : row)])[kTransposed ? row : column];
    };
    to[matrix] = at(lane() / 4, lane() % 4 * 2) | at(lane() / 4, lane() % 4 * 2 + 1) << 16;
  }
  meet();
}

// `product(a, b)` is that of two registers.
template <class Product>
void mma_16x8(float (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1, Product product) {
  auto& words = warp().words;
  memcpy(words[lane()], a, 16), words[lane()][4] = b0, words[lane()][5] = b1, meet();
  for (int n = 0; n < 4; ++n) {
    for (int k = 0; k < 8; ++k) {
      d[n] += product(words[lane() / 4 * 4 + k % 4][n / 2 + k / 4 * 2], words[(lane() % 4 * 2 + n % 2) * 4 + k % 4][4 + k / 4]);
    }
  }
  meet();
}
inline float of_pairs(unsigned a, unsigned b) { return widen(a, 0) * widen(b, 0) + widen(a, 1) * widen(b, 1); }
inline void mma_16x8x16(float (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) { mma_16x8(d, a, b0, b1, of_pairs); }
inline void mma_16x8x8_tf32(float (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  mma_16x8(d, a, b0, b1, [](unsigned a, unsigned b) { return __uint_as_float(a & ~0x1fff) * __uint_as_float(b & ~0x1fff); });
}
inline void mma_8x8x4(float (&low)[4], float (&high)[4], const unsigned* a, const unsigned* b) {
  auto& words = warp().words;
  memcpy(words[lane()], a, 8), memcpy(words[lane()] + 2, b, 8), meet();
  auto holder = [](int line) { return (lane() & 12) + line % 4 + line / 4 * 16; };
  for (int n = 0; n < 8; ++n) {
    auto *left = words[holder((lane() & 1) + (n & 2) + lane() / 16 * 4)], *right = words[holder((n & 5) + (lane() & 2))];
    (n < 4 ? low : high)[n % 4] += of_pairs(left[0], right[2]) + of_pairs(left[1], right[3]);
  }
  meet();
}

// The hardware swizzles by the bits of the address.
using Descriptor = size_t;
inline Descriptor describe(const char* tile) { return (size_t)tile / 16; }
template <int kColumns>
void wgmma(float (&d)[kColumns / 8][4], Descriptor a, Descriptor b) {
  auto pair = [](Descriptor tile, int row, int k) {
    size_t at = 16 * tile + 128 * row + 4 * k;
    return *(const unsigned*)(at ^ (at >> 3 & 0x70));
  };
  for (int n = 0; n < kColumns / 2; ++n) {
    int row = self->thread / 32 % 4 * 16 + lane() / 4 + n / 2 % 2 * 8, column = n / 4 * 8 + lane() % 4 * 2 + n % 2;
    for (int k = 0; k < 8; ++k) d[n / 4][n % 4] += of_pairs(pair(a, row, k), pair(b, column, k));
  }
}
inline void publish_to_wgmma() {}
inline void begin_wgmma() {}
inline void commit_wgmma() {}
template <int kPending>
void await_wgmma() {}
inline void settle(float&) {}

template <bool kPublishing>
void arrive_in_cluster() { self->cluster_round = arrive(stand_in::cluster_barrier, stand_in::threads * stand_in::cluster); }
inline void await_cluster() { await(stand_in::cluster_barrier, self->cluster_round); }
inline void send(float* to, int rank, float first, float second) {
  check_shared(to, 8), stand_in::require(rank < stand_in::cluster, "no such block");
  to = (float*)(stand_in::blocks[rank].shared + ((char*)to - shared_memory()));
  to[0] = first, to[1] = second;
}

}  // namespace tvm_ext
