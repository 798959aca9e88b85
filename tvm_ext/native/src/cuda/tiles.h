// Tiles in shared memory, and the ways in which a warp multiplies them.
//
// A tile's row is 128 bytes along the sum. Its eight chunks of 16 bytes are permuted by the row's
// number, so that one chunk of eight rows covers all the banks. A step is two chunks.
//
// A warp's sums are fragments of 16 rows by 8 columns, of which each lane holds four.

namespace tvm_ext {

constexpr int kRowBytes = 128;

DEVICE int lane_id() { return threadIdx.x % 32; }
DEVICE int chunk_at(int row, int chunk) { return row * kRowBytes + (chunk ^ (row & 7)) * 16; }

// Starts to fill the first `kSteps` of a tile. A thread keeps to one column, and visits a row in
// each pass. `at(pass, row, k)` is an element's place, if `has(pass, row, k)`.
template <int kRows, int kThreads, int kSteps, int kPiece, class T, class At, class Has>
DEVICE void fill(char* tile, const T* tensor, At at, Has has) {
  constexpr int kAcross = kRowBytes / kPiece, kDown = kThreads / kAcross;
  int byte = threadIdx.x % kAcross * kPiece, k = byte / int(sizeof(T)), top = threadIdx.x / kAcross;
  if (kSteps < 4 && byte >= 32 * kSteps) return;
  UNROLLED for (int below = 0; below < kRows; below += kDown) {
    int row = top + below;
    if (below + kDown <= kRows || row < kRows) {
      // Rows that are a multiple of 8 apart are permuted alike.
      int to = kDown % 8 ? chunk_at(row, byte / 16) : chunk_at(top, byte / 16) + below * kRowBytes;
      int pass = below / kDown;
      copy<kPiece>(tile + to + byte % 16, tensor + at(pass, row, k), has(pass, row, k));
    }
  }
}

// Each core has `multiply`: sums += a @ b.T, for the rows of `a` from `row` on, with fragments
// `kGap` rows apart, and for those of `b` from `column` on.
// Those that serve attention have `weigh`: sums += weights @ values, for the rows from `key` on of
// tiles that are `kApart` bytes apart.
struct WarpCore {
  static constexpr bool kAsynchronous = false;

  // Where the lane's sum `n` of the fragment `j` lies. An odd one follows the one before it.
  // A row's lanes differ in the bits 1 and `kAlongRow`.
  static constexpr int kAlongRow = 2;
  static DEVICE int row(int j, int n) { return lane_id() / 4 + n / 2 * 8; }
  static DEVICE int column(int j, int n) { return 8 * j + lane_id() % 4 * 2 + n % 2; }

  template <int kApart>
  static DEVICE const char* value_at(const char* tiles, int key, int byte) {
    return tiles + byte / kRowBytes * kApart + chunk_at(key, byte / 16 % 8) + byte % 16;
  }
};

// Float32, on the ordinary units.
struct Fma : WarpCore {
  // Loads of 16 bytes take half the time if lanes 1 or 2 apart share them. So both sides do.
  static constexpr int kAlongRow = 4;
  static DEVICE int row(int j, int n) { return lane_id() / 8 * 2 + lane_id() / 2 % 2 + n / 2 * 8; }
  static DEVICE int column(int j, int n) {
    return 8 * j + (lane_id() & 4) + lane_id() % 2 * 2 + n % 2;
  }

  template <int kSteps, int kGap, int kDown, int kAcross>
  static DEVICE void multiply(float (&sums)[kDown][kAcross][4], const char* a, int top,
                              const char* b, int first) {
    auto read = [](const char* at) { return load<4>(reinterpret_cast<const float*>(at)); };
    // Unrolled, a large tile's code would outgrow the instruction cache.
    _Pragma("unroll (kDown * kAcross > 4 ? 2 : 8)")
    for (int chunk = 0; chunk < 2 * kSteps; ++chunk) {
      Vector<float, 4> left[kDown][2], right[kAcross][2];
      UNROLLED for (int n = 0; n < 2; ++n) {
        const char* rows = a + chunk_at(row(0, 0), chunk) + (top + 8 * n) * kRowBytes;
        const char* columns = b + chunk_at(column(0, n), chunk) + first * kRowBytes;
        UNROLLED for (int i = 0; i < kDown; ++i) left[i][n] = read(rows + i * kGap * kRowBytes);
        UNROLLED for (int j = 0; j < kAcross; ++j) right[j][n] = read(columns + 8 * j * kRowBytes);
      }
      UNROLLED for (int k = 0; k < 4; ++k) {
        UNROLLED for (int i = 0; i < kDown; ++i) {
          UNROLLED for (int j = 0; j < kAcross; ++j) {
            UNROLLED for (int n = 0; n < 4; ++n) {
              sums[i][j][n] += left[i][n / 2][k] * right[j][n % 2][k];
            }
          }
        }
      }
    }
  }

  template <int kApart, int kAcross, int kKeys>
  static DEVICE void weigh(float (&sums)[kAcross][4], const float (&weights)[kKeys][4],
                           const char* values, int key) {
    UNROLLED for (int k = 0; k < 8 * kKeys; ++k) {
      int holder = (lane_id() & ~5) + (k & 4) + k / 2 % 2;
      float upper = __shfl_sync(~0u, weights[k / 8][k % 2], holder);
      float lower = __shfl_sync(~0u, weights[k / 8][k % 2 + 2], holder);
      UNROLLED for (int j = 0; j < kAcross; ++j) {
        const char* at = value_at<kApart>(values + key * kRowBytes, k, 4 * column(j, 0));
        auto pair = load<2>(reinterpret_cast<const float*>(at));
        UNROLLED for (int n = 0; n < 4; ++n) sums[j][n] += (n < 2 ? upper : lower) * pair[n % 2];
      }
    }
  }
};

// A warp's tensor cores. In bytes, the fragments of TF32 are those of float16.
template <bool kTf32>
struct Mma : WarpCore {
  static DEVICE void fragments(unsigned (&to)[4], const char* rows) {
    load_matrices(to, rows);
    UNROLLED for (int n = 0; n < 4 * kTf32; ++n) to[n] = round_to_tf32(to[n]);
  }

  template <int kSteps, int kGap, int kDown, int kAcross>
  static DEVICE void multiply(float (&sums)[kDown][kAcross][4], const char* a, int top,
                              const char* b, int first) {
    int lane = lane_id();
    UNROLLED for (int step = 0; step < kSteps; ++step) {
      const char* rows = a + top * kRowBytes + chunk_at(lane % 16, 2 * step + lane / 16);
      const char* columns =
          b + first * kRowBytes + chunk_at(lane % 8 + lane / 16 * 8, 2 * step + lane / 8 % 2);
      unsigned left[kDown][4], right[4];
      UNROLLED for (int i = 0; i < kDown; ++i) fragments(left[i], rows + i * kGap * kRowBytes);
      UNROLLED for (int j = 0; j < kAcross; ++j) {
        if (j % 2 == 0) fragments(right, columns + 8 * j * kRowBytes);
        UNROLLED for (int i = 0; i < kDown; ++i) {
          (kTf32 ? mma_16x8x8_tf32 : mma_16x8x16)(sums[i][j], left[i], right[j % 2 * 2],
                                                  right[j % 2 * 2 + 1]);
        }
      }
    }
  }

  template <int kApart, int kAcross, int kKeys>
  static DEVICE void weigh(float (&sums)[kAcross][4], const float (&weights)[kKeys][4],
                           const char* values, int key) {
    int lane = lane_id();
    UNROLLED for (int k = 0; k < kKeys; k += kTf32 ? 1 : 2) {
      const char* rows = values + (key + 8 * k) * kRowBytes;
      unsigned left[4], right[4];
      if constexpr (kTf32) {
        // The instruction expects a lane's keys 4 apart. Neighbours do as well, on both sides.
        UNROLLED for (int n = 0; n < 4; ++n) {
          left[n] = round_to_tf32(__float_as_uint(weights[k][n % 2 * 2 + n / 2]));
        }
        UNROLLED for (int j = 0; j < kAcross; ++j) {
          UNROLLED for (int n = 0; n < 2; ++n) {
            const char* at = value_at<kApart>(rows, column(0, n), 32 * j + lane / 4 * 4);
            right[n] = round_to_tf32(*reinterpret_cast<const unsigned*>(at));
          }
          mma_16x8x8_tf32(sums[j], left, right[0], right[1]);
        }
      } else {
        UNROLLED for (int n = 0; n < 4; ++n) {
          left[n] = narrow(weights[k + n / 2][n % 2 * 2], weights[k + n / 2][n % 2 * 2 + 1]);
        }
        UNROLLED for (int j = 0; j < kAcross; j += 2) {
          load_matrices<true>(right, value_at<kApart>(rows, lane % 16, 16 * (j + lane / 16)));
          mma_16x8x16(sums[j], left, right[0], right[1]);
          mma_16x8x16(sums[j + 1], left, right[2], right[3]);
        }
      }
    }
  }
};

// Volta's tensor cores: four products of 8 by 8 make two fragments, in an order of their own.
struct Quads : WarpCore {
  static DEVICE int row(int j, int n) {
    return (lane_id() & 1) + (n & 2) + lane_id() / 16 * 4 + (lane_id() & 4) * 2;
  }
  static DEVICE int column(int j, int n) {
    return j / 2 * 16 + j % 2 * 4 + (lane_id() & 2) + n % 2 + (lane_id() & 8);
  }

  template <int kSteps, int kGap, int kDown, int kAcross>
  static DEVICE void multiply(float (&sums)[kDown][kAcross][4], const char* a, int top,
                              const char* b, int first) {
    int lane = lane_id(), own = lane % 4 + lane / 16 * 4;
    auto read = [](const char* at) { return load<4>(reinterpret_cast<const unsigned*>(at)); };
    UNROLLED for (int chunk = 0; chunk < 2 * kSteps; ++chunk) {
      UNROLLED for (int i = 0; i < kDown; ++i) {
        auto left = read(a + chunk_at(top + i * kGap + own + (lane & 4) * 2, chunk));
        UNROLLED for (int j = 0; j < kAcross; j += 2) {
          auto right = read(b + chunk_at(first + 8 * j + own + (lane & 8), chunk));
          mma_8x8x4(sums[i][j], sums[i][j + 1], left.lanes, right.lanes);
          mma_8x8x4(sums[i][j], sums[i][j + 1], left.lanes + 2, right.lanes + 2);
        }
      }
    }
  }
};

#ifdef TVM_EXT_WARPGROUPS
// Hopper's tensor cores: four warps multiply 64 rows straight from shared memory, and run on.
struct Wgmma : WarpCore {
  static constexpr bool kAsynchronous = true;

  template <int kSteps, int kGap, int kDown, int kAcross>
  static DEVICE void multiply(float (&sums)[kDown][kAcross][4], const char* a, int top,
                              const char* b, int first) {
    Descriptor left = describe(a + top / 64 * 64 * kRowBytes), right = describe(b + first * kRowBytes);
    begin_wgmma();
    UNROLLED for (int step = 0; step < kSteps; ++step) {
      UNROLLED for (int i = 0; i < kDown; ++i) {
        wgmma<8 * kAcross>(sums[i], left + i * kGap * kRowBytes / 16 + 2 * step, right + 2 * step);
      }
    }
    commit_wgmma();
  }

  static DEVICE void publish() { publish_to_wgmma(); }

  template <int kPending, int kDown, int kAcross>
  static DEVICE void await(float (&sums)[kDown][kAcross][4]) {
    await_wgmma<kPending>();
    UNROLLED for (int n = 0; n < (kPending ? 0 : kDown * kAcross * 4); ++n) {
      settle(sums[n / 4 / kAcross][n / 4 % kAcross][n % 4]);
    }
  }
};
#else
// Code for "sm_90" may not use what "sm_90a" has.
using Wgmma = Mma<false>;
#endif

}  // namespace tvm_ext
