// Attention with a streaming softmax. schedules/cuda/attention.py writes `Layer`.
//
// A warp keeps 16 queries' running maxima, totals and sums in registers. Where queries are too few
// to fill the device, several warps share them, and each takes a part of every tile of keys.

namespace tvm_ext {

// A row of `kDepth` elements may take several tiles.
template <class Layer, int kRows, int kDepth, class T, class At>
DEVICE void fill_rows(char* tiles, const T* tensor, int top, int count, At at) {
  constexpr int kEach = kRowBytes / sizeof(T);
  UNROLLED for (int start = 0; start < kDepth; start += kEach) {
    fill<kRows, 32 * Layer::kWarpsDown * Layer::kWarpsAcross, 4, 16>(
        tiles + start / kEach * kRows * kRowBytes, tensor,
        [&](int, int row, int k) { return at(top + row) + start + k; },
        [&](int, int row, int k) { return (top + row < count) && (start + k < kDepth); });
  }
}

// While every score so far is -inf, the weights are to be 0, not NaN.
DEVICE float shift_for(float largest) { return largest == -infinity() ? 0.0f : largest; }

template <class Layer>
DEVICE void attention(const Layer& layer) {
  using Core = typename Layer::Core;
  constexpr int kSize = sizeof(typename Layer::Element), kShares = Layer::kWarpsAcross;
  constexpr int kHeight = 16 * Layer::kWarpsDown, kThreads = 2 * kHeight * kShares;
  constexpr int kFragments = Layer::kKeysEach / 8, kWidth = Layer::kKeysEach * kShares;
  constexpr int kSteps = (Layer::kDepth * kSize + 31) / 32, kKeyTiles = (kSteps + 3) / 4;
  constexpr int kSums = (Layer::kValueDepth + 15) / 16 * 2;
  constexpr int kValueTiles = (kSums * 8 * kSize + kRowBytes - 1) / kRowBytes;
  constexpr int kApart = kWidth * kRowBytes;
  const auto bands = tiles_along<kHeight>(layer.kQueries);

  // Under a causal mask the last band has the most work, so it starts first.
  int head = quotient(blockIdx.x, bands), top = (int(bands) - 1 - rest(blockIdx.x, bands)) * kHeight;
  int warp_top = threadIdx.x / 32 % Layer::kWarpsDown * 16, share = threadIdx.x / (2 * kHeight);
  int end = layer.keys_seen(top + kHeight - 1), turns = (end + kWidth - 1) / kWidth;
  char* queries = shared_memory();
  auto keys = [&](int turn) {
    int stage = turn % Layer::kStages * (kKeyTiles + kValueTiles) * kApart;
    return queries + kKeyTiles * kHeight * kRowBytes + stage;
  };
  auto fill_turn = [&](int turn) {
    if (turn < turns) {
      fill_rows<Layer, kWidth, Layer::kDepth>(
          keys(turn), layer.key, turn * kWidth, end,
          [&](int row) { return layer.key_at(head, row, 0); });
      fill_rows<Layer, kWidth, Layer::kPaddedValueDepth>(
          keys(turn) + kKeyTiles * kApart, layer.value, turn * kWidth, end,
          [&](int row) { return layer.value_at(head, row, 0); });
    }
    commit_copies();
  };
  await_inputs();
  fill_rows<Layer, kHeight, Layer::kDepth>(
      queries, layer.query, top, layer.kQueries,
      [&](int row) { return layer.query_at(head, row, 0); });
  fill_turn(0);

  float sums[kSums][4] = {}, largest[2] = {-infinity(), -infinity()}, total[2] = {};
  _Pragma("unroll 1") for (int turn = 0; turn < turns; ++turn) {
    await_copies<0>();
    __syncthreads();
    fill_turn(turn + 1);
    int own = share * Layer::kKeysEach, first = turn * kWidth + own;
    if (first >= layer.keys_seen(top + warp_top + 15) || top + warp_top >= layer.kQueries) continue;

    float scores[1][kFragments][4] = {};
    UNROLLED for (int tile = 0; tile < kKeyTiles; ++tile) {
      const char *a = queries + tile * kHeight * kRowBytes, *b = keys(turn) + tile * kApart;
      if (tile < kSteps / 4) {
        Core::template multiply<4, 0>(scores, a, warp_top, b, own);
      } else {
        Core::template multiply<kSteps % 4, 0>(scores, a, warp_top, b, own);
      }
    }
    bool all_seen = first + Layer::kKeysEach <= layer.keys_seen(top + warp_top);
    UNROLLED for (int side = 0; side < 2; ++side) {
      int query = min(top + warp_top + Core::row(0, 2 * side), layer.kQueries - 1);
      auto score = [&](int n) -> float& { return scores[0][n / 2][2 * side + n % 2]; };
      auto key = [&](int n) { return first + Core::column(n / 2, n); };
      UNROLLED for (int n = 0; n < 2 * kFragments; ++n) {
        score(n) = layer.score(score(n), head, query, min(key(n), layer.kKeys - 1));
      }
      if (!all_seen) {
        UNROLLED for (int n = 0; n < 2 * kFragments; ++n) {
          if (key(n) >= layer.keys_seen(query)) score(n) = -infinity();
        }
      }
      float most = largest[side];
      UNROLLED for (int n = 0; n < 2 * kFragments; ++n) most = fmaxf(most, score(n));
      most = fmaxf(most, __shfl_xor_sync(~0u, most, 1));
      most = fmaxf(most, __shfl_xor_sync(~0u, most, Core::kAlongRow));
      float shift = shift_for(most), fading = expf(largest[side] - shift);
      largest[side] = most;
      total[side] *= fading;
      UNROLLED for (int n = 0; n < 2 * kFragments; ++n) {
        total[side] += score(n) = expf(score(n) - shift);
      }
      UNROLLED for (int n = 0; n < 2 * kSums; ++n) sums[n / 2][2 * side + n % 2] *= fading;
    }
    Core::template weigh<kApart>(sums, scores[0], keys(turn) + kKeyTiles * kApart, own);
  }

  // For each share and query: its sums, then its largest score and its total.
  constexpr int kStride = 8 * kSums + 8, kLanes = Layer::kLanes;
  auto* parts = reinterpret_cast<float*>(shared_memory());
  await_copies<0>();
  __syncthreads();
  UNROLLED for (int side = 0; side < 2; ++side) {
    float* row = parts + (share * kHeight + warp_top + Core::row(0, 2 * side)) * kStride;
    total[side] += __shfl_xor_sync(~0u, total[side], 1);
    total[side] += __shfl_xor_sync(~0u, total[side], Core::kAlongRow);
    if (Core::column(0, 0) == 0) store(row + 8 * kSums, {largest[side], total[side]});
    UNROLLED for (int j = 0; j < kSums; ++j) {
      store(row + Core::column(j, 0), {sums[j][2 * side], sums[j][2 * side + 1]});
    }
  }
  __syncthreads();
  constexpr int kVectors = Layer::kValueDepth / kLanes;
  for (unsigned item = threadIdx.x; item < kHeight * kVectors; item += kThreads) {
    int query = top + item / kVectors, column = item % kVectors * kLanes;
    if (query >= layer.kQueries) break;
    auto part = [&](int n) { return parts + (n * kHeight + item / kVectors) * kStride; };
    float most = -infinity(), whole = 0, mean[kLanes] = {};
    UNROLLED for (int n = 0; n < kShares; ++n) most = fmaxf(most, part(n)[8 * kSums]);
    UNROLLED for (int n = 0; n < kShares; ++n) {
      float fading = kShares > 1 ? expf(part(n)[8 * kSums] - shift_for(most)) : 1.0f;
      whole += fading * part(n)[8 * kSums + 1];
      auto own = load<kLanes>(part(n) + column);
      UNROLLED for (int lane = 0; lane < kLanes; ++lane) mean[lane] += fading * own[lane];
    }
    bool zeroed = layer.is_zeroed(whole, head, query);
    UNROLLED for (int lane = 0; lane < kLanes; ++lane) mean[lane] = zeroed ? 0 : mean[lane] / whole;
    store(layer.out + layer.out_at(head, query, column), mean);
  }
}

}  // namespace tvm_ext
