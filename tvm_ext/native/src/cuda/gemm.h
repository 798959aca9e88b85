// The product under convolutions, dense layers and matmul. schedules/cuda/gemm.py writes `Layer`.

namespace tvm_ext {

// The turns of a sum. An open number counts as more than any stages hold.
template <class Layer>
DEVICE constexpr int most_turns() {
  if constexpr (sizeof(Layer::kTurns) == sizeof(int)) return Layer::kTurns;
  else return 1 << 20;
}

// A block's tile of the output, and its part of the sum.
template <class Layer>
struct Product {
  using Core = typename Layer::Core;
  static constexpr int kHeight = Layer::kHeight, kWidth = Layer::kWidth, kSplits = Layer::kSplits;
  static constexpr int kWarpsDown = Layer::kWarpsDown, kWarpsAcross = Layer::kWarpsAcross;
  static constexpr int kThreads = 32 * kWarpsDown * kWarpsAcross, kGap = 16 * kWarpsDown;
  static constexpr int kDepth = kRowBytes / sizeof(typename Layer::Element);
  static constexpr int kStageBytes = (kHeight + kWidth) * kRowBytes;
  static constexpr int kTurns = most_turns<Layer>(), kStages = Layer::kStages;
  // With a stage to spare, one turn's products run on into the next.
  static constexpr int kLag = Core::kAsynchronous && (kStages > 3 || kStages == kTurns);
  static constexpr int kAhead = kStages == kTurns ? kTurns : kStages - 1 - kLag;
  // The blocks of a cluster each add up and finish some of the rows.
  static constexpr int kPeers = Layer::kClustered ? kSplits : 1;
  static constexpr int kOwnRows = (kHeight + kPeers - 1) / kPeers, kStride = kWidth + 8;
  static constexpr int kAcross = kWidth / Layer::kLanes, kDown = kThreads / kAcross;
  static constexpr int kVectors = (kOwnRows + kDown - 1) / kDown;

  const Layer& layer;
  DEVICE auto tiles_down() const { return tiles_along<kHeight>(layer.kRows); }
  DEVICE auto tiles_across() const { return tiles_along<kWidth>(layer.kColumns); }
  const int split = blockIdx.x % kSplits, peer = split % kPeers;
  const int first = rest(blockIdx.x / kSplits, tiles_across()) * kWidth;
  const unsigned band = quotient(blockIdx.x / kSplits, tiles_across());
  const int top = rest(band, tiles_down()) * kHeight;
  const int batch = is(layer.kBatch, 1) ? 0 : quotient(band, tiles_down());
  // By way of a shuffle, the compiler knows it to be the same in all lanes.
  const unsigned warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const int warp_top = warp % kWarpsDown * 16;
  const int warp_first = warp / kWarpsDown * (kWidth / kWarpsAcross);
  float sums[kHeight / kGap][kWidth / kWarpsAcross / 8][4] = {};

  static DEVICE char* stage(int turn) {
    return shared_memory() + unsigned(turn) % kStages * kStageBytes;
  }
  DEVICE bool in_sum(int k) const {
    return is(layer.kTerms, kSplits * layer.kTurns * kDepth) || k < layer.kTerms;
  }
  DEVICE bool has_row(int row) const { return is_whole(layer.kRows, kHeight) || row < layer.kRows; }
  DEVICE bool has_column(int column) const {
    return is_whole(layer.kColumns, kWidth) || column < layer.kColumns;
  }
  DEVICE int start(int turn) const { return (split * layer.kTurns + turn) * kDepth; }

  // The rows that this thread copies: where each starts, and the corner of its window.
  static constexpr int kLeftAcross = kRowBytes / Layer::kLeftPiece, kLeftDown = kThreads / kLeftAcross;
  struct {
    int start, y, x;
  } rows[(kHeight + kLeftDown - 1) / kLeftDown];

  DEVICE void find_rows() {
    UNROLLED for (int pass = 0; pass * kLeftDown < kHeight; ++pass) {
      int row = top + threadIdx.x / kLeftAcross + pass * kLeftDown;
      rows[pass] = {layer.left_at(batch, row), layer.left_y(row), layer.left_x(row)};
      if constexpr (Layer::kWindowed) {
        int y = has_row(row) ? rows[pass].y : -(1 << 30);
        rows[pass] = {kept(rows[pass].start), kept(y), kept(rows[pass].x)};
      }
    }
  }

  DEVICE void fill_left(int turn) const {
    fill<kHeight, kThreads, Layer::kSteps, Layer::kLeftPiece>(
        stage(turn), layer.left,
        [&](int pass, int, int k) {
          return rows[pass].start + kept(layer.left_shift(rows[pass].y, rows[pass].x, start(turn) + k));
        },
        [&](int pass, int row, int k) {
          k += start(turn);
          bool inside = layer.has_left(rows[pass].y, rows[pass].x, k);
          return (Layer::kWindowed ? inside : has_row(top + row)) && in_sum(k);
        });
  }

  DEVICE void fill_right(int turn) const {
    fill<kWidth, kThreads, Layer::kSteps, 16>(
        stage(turn) + kHeight * kRowBytes, layer.right,
        [&](int, int row, int k) { return layer.right_at(batch, first + row) + start(turn) + k; },
        [&](int, int row, int k) { return has_column(first + row) && in_sum(start(turn) + k); });
  }

  // While the kernel before is still at work: the first weights come in, and the rest into the L2.
  DEVICE void fetch_weights() const {
    UNROLLED for (int turn = 0; turn < kAhead; ++turn) fill_right(turn);
    int line = threadIdx.x + top / kHeight * kThreads;
    for (; line < (layer.kTurns - kAhead) * kWidth; line += int(tiles_down()) * kThreads) {
      int column = first + line % kWidth, k = start(kAhead + line / kWidth);
      if (has_column(column) && in_sum(k)) prefetch(layer.right + layer.right_at(batch, column) + k);
    }
  }

  // Waits for this thread's copies of a turn, and multiplies those of the left side by their gates.
  DEVICE void receive(int turn) const {
    if constexpr (Layer::kGated) {
      using T = typename Layer::Element;
      constexpr int kLanes = 16 / sizeof(T), kBelow = kThreads / 8;
      constexpr int kPieces = (kHeight + kBelow - 1) / kBelow;
      int chunk = threadIdx.x % 8, k = start(turn) + chunk * kLanes;
      auto row = [](int piece) { return threadIdx.x / 8 + piece * kBelow; };
      auto real = [&](int piece) { return row(piece) < kHeight && has_row(top + row(piece)) & in_sum(k); };
      Vector<T, kLanes> gates[kPieces];
      UNROLLED for (int piece = 0; piece < kPieces; ++piece) {
        int at = layer.gate_at(batch, top + row(piece)) + k;
        gates[piece] = load<kLanes>(layer.gate + at, real(piece));
      }
      await_copies<kAhead - 1>();
      UNROLLED for (int piece = 0; piece < kPieces; ++piece) {
        if (!real(piece)) continue;
        T* at = reinterpret_cast<T*>(stage(turn) + chunk_at(row(piece), chunk));
        auto values = load<kLanes>(at);
        float gated[kLanes];
        UNROLLED for (int lane = 0; lane < kLanes; ++lane) gated[lane] = values[lane] * gates[piece][lane];
        store(at, gated);
      }
    } else {
      await_copies<kAhead - 1>();
    }
  }

  DEVICE void multiply() {
    _Pragma("unroll 1") for (int turn = 0; turn < layer.kTurns; ++turn) {
      auto refill = [&] {
        if (kAhead < kTurns && turn + kAhead < layer.kTurns) {
          fill_left(turn + kAhead);
          fill_right(turn + kAhead);
        }
        commit_copies();
      };
      receive(turn);
      if constexpr (Core::kAsynchronous) Core::publish();
      __syncthreads();
      if constexpr (!Core::kAsynchronous) refill();
      Core::template multiply<Layer::kSteps, kGap>(sums, stage(turn), warp_top,
                                                   stage(turn) + kHeight * kRowBytes, warp_first);
      if constexpr (Core::kAsynchronous) {
        refill();
        Core::template await<kLag>(sums);
      }
    }
    if constexpr (Core::kAsynchronous) Core::template await<0>(sums);
  }

  // The sums go through shared memory, so that neighbouring threads store neighbouring vectors.
  // A peer's may arrive while this block still multiplies, so they lie beyond the stages.
  DEVICE const float* exchange() const {
    auto* tile = reinterpret_cast<float*>(shared_memory() + (kPeers > 1) * kStages * kStageBytes);
    kPeers > 1 ? await_cluster() : __syncthreads();
    UNROLLED for (int i = 0; i < kHeight / kGap; ++i) {
      UNROLLED for (int j = 0; j < kWidth / kWarpsAcross / 8; ++j) {
        UNROLLED for (int n = 0; n < 4; n += 2) {
          unsigned row = warp_top + i * kGap + Core::row(j, n);
          float* to = tile + (peer * kOwnRows + row / kPeers) * kStride;
          to += warp_first + Core::column(j, n);
          if constexpr (kPeers > 1) {
            if (has_row(top + row)) send(to, row % kPeers, sums[i][j][n], sums[i][j][n + 1]);
          } else {
            store(to, {sums[i][j][n], sums[i][j][n + 1]});
          }
        }
      }
    }
    if constexpr (kPeers > 1) arrive_in_cluster<true>();
    return tile;
  }

  // A thread finishes `kVectors` vectors of one column.
  DEVICE int own_column() const { return threadIdx.x % kAcross * Layer::kLanes; }
  DEVICE int own_row(int vector) const { return threadIdx.x / kAcross + vector * kDown; }
  DEVICE bool has_own(int vector) const {
    int row = own_row(vector) * kPeers + peer;
    bool in_tile = kVectors * kDown * kPeers == kHeight || row < kHeight;
    bool is_idle = kThreads % kAcross && threadIdx.x >= kDown * kAcross;
    return in_tile && !is_idle && has_row(top + row) && has_column(first + own_column());
  }
  DEVICE int own_place(int vector) const {
    int row = top + own_row(vector) * kPeers + peer;
    return layer.out_at(batch, row, first + own_column(), split / kPeers);
  }

  DEVICE void run() {
    if constexpr (kPeers > 1) arrive_in_cluster<false>();
    if constexpr (Layer::kConstantWeights) fetch_weights();
    find_rows();
    await_inputs();
    UNROLLED for (int turn = 0; turn < kAhead; ++turn) {
      fill_left(turn);
      if constexpr (!Layer::kConstantWeights) fill_right(turn);
      commit_copies();
    }
    ByChannel<Layer> channel;
    ByElement<Layer> elements[kVectors];
    auto fetch_operands = [&] {
      int column = first + own_column();
      channel.fetch(layer.by_channel, batch * layer.kColumns + column, has_column(column));
      UNROLLED for (int vector = 0; vector < kVectors; ++vector) {
        elements[vector].fetch(layer.by_element, own_place(vector), has_own(vector));
      }
    };
    // A small tile has the registers to spare, and nothing else to hide the wait behind.
    constexpr bool kEarly = sizeof(sums) <= 32 * sizeof(float);
    if constexpr (kEarly) fetch_operands();
    multiply();
    const float* tile = exchange();
    if constexpr (!kEarly) fetch_operands();
    kPeers > 1 ? await_cluster() : __syncthreads();
    UNROLLED for (int vector = 0; vector < kVectors; ++vector) {
      if (!has_own(vector)) continue;
      float total[Layer::kLanes];
      UNROLLED for (int from = 0; from < kPeers; ++from) {
        int at = (from * kOwnRows + own_row(vector)) * kStride + own_column();
        auto part = load<Layer::kLanes>(tile + at);
        UNROLLED for (int lane = 0; lane < Layer::kLanes; ++lane) {
          total[lane] = from ? total[lane] + part[lane] : part[lane];
        }
      }
      UNROLLED for (int lane = 0; lane < Layer::kLanes; ++lane) total[lane] *= Layer::scale();
      finish(layer, own_place(vector), total, channel, elements[vector]);
    }
  }
};

template <class Layer>
DEVICE void gemm(const Layer& layer) {
  Product<Layer>{layer}.run();
}

}  // namespace tvm_ext
