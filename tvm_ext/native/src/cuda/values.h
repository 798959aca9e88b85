// Vectors in memory, and the tensors of a layer with its epilogue.

#define UNROLLED _Pragma("unroll")

namespace tvm_ext {

DEVICE float infinity() { return __uint_as_float(0x7f800000); }

// Within 1e-6, which is enough beside rounded products, in half the instructions of `erff`.
DEVICE float quick_erf(float x) {
  float t = fabsf(x);
  float power = 0.148665641f + t * (-0.0295900536f + t * 0.00294416115f);
  power = 1.62788901f + t * (0.918509360f + t * power);
  return copysignf(1.0f - exp2f(-t * power), x);
}

// A size that is known only at run time, with the reciprocal that the host has found for it.
struct Open {
  int value;
  unsigned factor, shift;
  DEVICE operator int() const { return value; }
};
DEVICE unsigned quotient(unsigned x, unsigned divisor) { return x / divisor; }
DEVICE unsigned quotient(unsigned x, Open divisor) { return __umulhi(2 * x, divisor.factor) >> divisor.shift; }
template <class Size>
DEVICE unsigned rest(unsigned x, Size divisor) { return x - quotient(x, divisor) * int(divisor); }

// A layer's size is a constant, or else this: with the number of tiles along it.
struct Tiled {
  int value;
  Open tiles;
  DEVICE operator int() const { return value; }
};
template <int kTile>
DEVICE unsigned tiles_along(int size) { return (size + kTile - 1) / kTile; }
template <int kTile>
DEVICE Open tiles_along(Tiled size) { return size.tiles; }

// Whether a size surely has this value, and whether it surely comes in whole tiles.
DEVICE bool is(int size, int value) { return size == value; }
DEVICE bool is(Tiled, int) { return false; }
DEVICE bool is_whole(int size, int tile) { return size % tile == 0; }
DEVICE bool is_whole(Tiled, int) { return false; }

// Moved by one instruction.
template <class T, int kLanes>
struct alignas(sizeof(T) * kLanes < 16 ? sizeof(T) * kLanes : 16) Vector {
  T lanes[kLanes];
  DEVICE T operator[](int lane) const { return lanes[lane]; }
};

// In pairs, or the compiler would give each half a register.
template <int kLanes>
struct Vector<Half, kLanes> {
  Vector<unsigned, (kLanes + 1) / 2> pairs;
  DEVICE float operator[](int lane) const { return widen(pairs[lane / 2], lane % 2); }
};

// Zeros, where it is not `real`.
template <int kLanes, class T>
DEVICE Vector<T, kLanes> load(const T* from, bool real = true) {
  Vector<T, kLanes> values = {};
  if constexpr (sizeof(T) * kLanes == 2) {
    if (real) values.pairs.lanes[0] = from->bits;
  } else {
    if (real) values = *reinterpret_cast<const Vector<T, kLanes>*>(from);
  }
  return values;
}

template <int kLanes>
DEVICE void store(float* to, const float (&values)[kLanes]) {
  Vector<float, kLanes> whole;
  UNROLLED for (int lane = 0; lane < kLanes; ++lane) whole.lanes[lane] = values[lane];
  *reinterpret_cast<decltype(whole)*>(to) = whole;
}

template <int kLanes>
DEVICE void store(Half* to, const float (&values)[kLanes]) {
  if constexpr (kLanes == 1) {
    *to = narrow(values[0]);
  } else {
    Vector<unsigned, kLanes / 2> pairs;
    UNROLLED for (int at = 0; at < kLanes / 2; ++at) {
      pairs.lanes[at] = narrow(values[2 * at], values[2 * at + 1]);
    }
    *reinterpret_cast<decltype(pairs)*>(to) = pairs;
  }
}

// The operands of one kind that the epilogue's steps read, for one vector of the output.
template <class T, int kCount, int kLanes>
struct Operands {
  Vector<T, kLanes> vectors[kCount ? kCount : 1];

  DEVICE void fetch(const T* const* tensors, int at, bool real) {
    UNROLLED for (int n = 0; n < kCount; ++n) vectors[n] = load<kLanes>(tensors[n] + at, real);
  }
};

template <class Layer>
using ByChannel = Operands<float, Layer::kByChannel, Layer::kLanes>;
template <class Layer>
using ByElement = Operands<typename Layer::Element, Layer::kByElement, Layer::kLanes>;

// Stores the epilogue of a vector of sums.
template <class Layer>
DEVICE void finish(const Layer& layer, int at, float (&sums)[Layer::kLanes],
                   const ByChannel<Layer>& channel, const ByElement<Layer>& element) {
  UNROLLED for (int lane = 0; lane < Layer::kLanes; ++lane) {
    sums[lane] = Layer::epilogue(sums[lane], channel.vectors, element.vectors, lane);
  }
  store(layer.out + at, sums);
}

}  // namespace tvm_ext
