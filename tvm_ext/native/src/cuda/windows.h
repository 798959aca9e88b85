// Depthwise convolution and pooling, with channels last. schedules/cuda/windows.py writes `Layer`.

namespace tvm_ext {

// One vector of channels, and the corner of a tile of output pixels. Channels vary fastest.
template <class Layer>
struct Spot {
  static constexpr unsigned kVectors = Layer::kChannels / Layer::kLanes;

  const Layer& layer;
  const unsigned number;
  DEVICE auto across() const { return tiles_along<Layer::kTileWidth>(layer.kOutWidth); }
  DEVICE auto down() const { return tiles_along<Layer::kTileHeight>(layer.kOutHeight); }
  const int channel = number % kVectors * Layer::kLanes;
  const int column = rest(number / kVectors, across()) * Layer::kTileWidth;
  const unsigned band = quotient(number / kVectors, across());
  const int row = rest(band, down()) * Layer::kTileHeight, image = quotient(band, down());
  const int top = row * Layer::kStrideY - Layer::kPadTop;
  const int left = column * Layer::kStrideX - Layer::kPadLeft;

  DEVICE bool has_input(int y, int x) const {
    return (unsigned(top + y) < unsigned(layer.kHeight)) & (unsigned(left + x) < unsigned(layer.kWidth));
  }
  DEVICE auto input(int y, int x) const {
    auto* corner = layer.data + ((image * layer.kHeight + top) * layer.kWidth + left) *
                                    Layer::kChannels + channel;
    return load<Layer::kLanes>(corner + (y * layer.kWidth + x) * Layer::kChannels, has_input(y, x));
  }
  DEVICE bool has_output(int y, int x) const {
    return (is_whole(layer.kOutHeight, Layer::kTileHeight) || row + y < layer.kOutHeight) &
           (is_whole(layer.kOutWidth, Layer::kTileWidth) || column + x < layer.kOutWidth);
  }
  DEVICE int output(int y, int x) const {
    int pixel = (image * layer.kOutHeight + row + y) * layer.kOutWidth + column + x;
    return pixel * Layer::kChannels + channel;
  }
};

// A thread holds all its channels' weights, and reads each input of its tile once.
template <class Layer>
DEVICE void depthwise(const Layer& layer) {
  constexpr int kLanes = Layer::kLanes, kTapsY = Layer::kTapsY, kTapsX = Layer::kTapsX;
  constexpr int kTileHeight = Layer::kTileHeight, kTileWidth = Layer::kTileWidth;
  constexpr int kSpanY = (kTileHeight - 1) * Layer::kStrideY + (kTapsY - 1) * Layer::kGapY + 1;
  constexpr int kSpanX = (kTileWidth - 1) * Layer::kStrideX + (kTapsX - 1) * Layer::kGapX + 1;
  Spot<Layer> spot{layer, blockIdx.x * Layer::kThreads + threadIdx.x};

  if constexpr (!Layer::kConstantWeights) await_inputs();
  Vector<typename Layer::Element, kLanes> weights[kTapsY * kTapsX];
  UNROLLED for (int tap = 0; tap < kTapsY * kTapsX; ++tap) {
    weights[tap] = load<kLanes>(layer.weight + tap * Layer::kChannels + spot.channel);
  }
  if constexpr (Layer::kConstantWeights) await_inputs();
  if (spot.image >= layer.kImages) return;
  ByChannel<Layer> channel;
  channel.fetch(layer.by_channel, spot.channel, true);

  float sums[kTileHeight][kTileWidth][kLanes] = {};
  UNROLLED for (int y = 0; y < kSpanY; ++y) {
    Vector<typename Layer::Element, kLanes> inputs[kSpanX];
    UNROLLED for (int x = 0; x < kSpanX; ++x) inputs[x] = spot.input(y, x);
    UNROLLED for (int row = 0; row < kTileHeight; ++row) {
      int below = y - row * Layer::kStrideY, tap_y = below / Layer::kGapY;
      if (below < 0 || below % Layer::kGapY || tap_y >= kTapsY) continue;
      UNROLLED for (int tap_x = 0; tap_x < kTapsX; ++tap_x) {
        UNROLLED for (int n = 0; n < kTileWidth * kLanes; ++n) {
          int column = n / kLanes, lane = n % kLanes;
          sums[row][column][lane] += inputs[column * Layer::kStrideX + tap_x * Layer::kGapX][lane] *
                                     weights[tap_y * kTapsX + tap_x][lane];
        }
      }
    }
  }
  UNROLLED for (int n = 0; n < kTileHeight * kTileWidth; ++n) {
    int row = n / kTileWidth, column = n % kTileWidth;
    if (!spot.has_output(row, column)) continue;
    ByElement<Layer> element;
    element.fetch(layer.by_element, spot.output(row, column), true);
    finish(layer, spot.output(row, column), sums[row][column], channel, element);
  }
}

template <class Layer>
DEVICE constexpr int run_length() {
  if constexpr (sizeof(Layer::kTapsY) + sizeof(Layer::kTapsX) == 2 * sizeof(int)) {
    int each = (Layer::kTapsY * Layer::kTapsX + Layer::kParts - 1) / Layer::kParts;
    if (each <= 9) return each;
  }
  return 8;
}

// `kParts` threads share a window, and then join their results in shared memory.
template <class Layer>
DEVICE void pool(const Layer& layer) {
  constexpr int kLanes = Layer::kLanes, kParts = Layer::kParts, kSpots = Layer::kThreads / kParts;
  const int taps = layer.kTapsY * layer.kTapsX, each = (taps + kParts - 1) / kParts;
  Spot<Layer> spot{layer, blockIdx.x * kSpots + threadIdx.x % kSpots};
  int part = kParts > 1 ? threadIdx.x / kSpots : 0;
  bool real = spot.image < layer.kImages;
  float result[kLanes];
  auto join = [&](auto values) {
    UNROLLED for (int lane = 0; lane < kLanes; ++lane) {
      result[lane] = Layer::kMax ? fmaxf(result[lane], values[lane]) : result[lane] + values[lane];
    }
  };
  UNROLLED for (int lane = 0; lane < kLanes; ++lane) result[lane] = Layer::kMax ? -infinity() : 0;

  await_inputs();
  // The loads of a run are in flight together.
  constexpr int kRun = run_length<Layer>();
  for (int done = 0; real && done < each; done += kRun) {
    Vector<typename Layer::Element, kLanes> inputs[kRun];
    bool inside[kRun];
    UNROLLED for (int n = 0; n < kRun; ++n) {
      unsigned tap = (done + n) * kParts + part, last = min(tap, taps - 1u);
      auto columns = tiles_along<1>(layer.kTapsX);
      int y = quotient(last, columns) * Layer::kGapY, x = rest(last, columns) * Layer::kGapX;
      inputs[n] = spot.input(y, x);
      inside[n] = (tap < taps) & spot.has_input(y, x);
    }
    UNROLLED for (int n = 0; n < kRun; ++n) {
      if (inside[n]) join(inputs[n]);
    }
  }
  float* shared = reinterpret_cast<float*>(shared_memory()) + threadIdx.x * kLanes;
  UNROLLED for (int left = kParts; left > 1; left = (left + 7) / 8) {
    int joiners = (left + 7) / 8;
    if (part >= joiners && part < left) store(shared, result);
    __syncthreads();
    UNROLLED for (int other = joiners; other < left; other += joiners) {
      if (part < joiners) join(load<kLanes>(shared + other * kSpots * kLanes));
    }
  }
  if (!real || part) return;
  UNROLLED for (int lane = 0; lane < kLanes * !Layer::kMax; ++lane) {
    result[lane] /= layer.divisor(spot.row, spot.column);
  }
  store(layer.out + spot.output(0, 0), result);
}

}  // namespace tvm_ext
