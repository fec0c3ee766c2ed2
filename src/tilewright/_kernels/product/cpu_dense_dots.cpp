// A few rows times a dense right operand, as cpu_dots.h describes.
#include "cpu_dots.h"

namespace tw::TW_ISA {
namespace {

// A vector's worth of bytes at a step. Four lanes of float32 would make long chains of additions, which round more, so
// they take four vectors and add up their products first.
template <class T> constexpr int kVectorsRead = sizeof(T) == 4 && kLanes == 4 ? 4 : 1;

template <class T> struct DenseReader : Floats<kVectorsRead<T> * 4 / sizeof(T)> {
  using Wide = Floats<kVectorsRead<T> * 4 / sizeof(T)>;
  static constexpr bool kInPairs = kDepthPerStep<Factor<T>> == 2;
  // Shifts and masks widen a bfloat16 sooner than shuffles do, but give the even elements and then the odd ones.
  static constexpr bool kAlternates = std::is_same_v<T, BFloat16> && !kInPairs;
  static constexpr int kVectors = kInPairs ? 1 : Wide::kStep / kLanes, kRows = kLanes == 8 ? 3 : 4,
                       kSums = kRows * kStreams;
  static constexpr Index kBytes = kVectorsRead<T> * kVectorBytes;
  using Left = typename Floats<kVectors>::Left;

  static void prepare(const Product& p, Index row, Index k, Index size_k, Left* steps) {
    if constexpr (kInPairs) {
      pack_pairs(p, row, k, size_k, reinterpret_cast<BFloat16Pair*>(steps));
    } else {
      Wide::prepare(p, row, k, size_k, steps);
      if constexpr (kAlternates) {
        for (Index step = 0; step < ceil_div(size_k, Wide::kStep); ++step) {
          const auto [a, b] = steps[step].vectors;
          steps[step] = {alternate<0>(a, b), alternate<1>(a, b)};
        }
      }
    }
  }

  static TW_INLINE Index start(Index, Index) { return kFewRowsColumns; }
  static TW_INLINE void fetch(int, Index, Index) {}
  static TW_INLINE void scale(float*, Index, Index) {}

  template <int Rows>
  static TW_INLINE void add(Index, bool, int, Index, const uint8_t* bytes, const Left* left, Index pitch,
                            Vec (&sums)[Rows]) {
    if constexpr (kVectorsRead<T> > 1) {
      const Left weights = read_bytes<Left>(bytes);
#pragma GCC unroll 4
      for (int row = 0; row < Rows; ++row) sums[row] += Wide::dot(weights, left[row * pitch]);
      return;
    }
    const Bits words = read_bytes<Bits>(bytes);
#pragma GCC unroll 2
    for (int i = 0; i < kVectors; ++i) {
      const Vec weights = kInPairs      ? (Vec)words
                          : kAlternates ? (Vec)(i ? words & 0xffff0000 : words << 16)
                                        : load(reinterpret_cast<const T*>(bytes) + i * kLanes);
#pragma GCC unroll 4
      for (int row = 0; row < Rows; ++row)
        sums[row] = multiply_add(weights, left[row * pitch].vectors[i], sums[row], Factor<T>{});
    }
  }
};

}  // namespace

void multiply_dense_dots(const Block& block) {
  const Operand& right = block.product->right;
  with_float_type(block.product->dtype, [&]<class T>(T) {
    const Lines lines{static_cast<const uint8_t*>(right.data), right.mn_stride * Index{sizeof(T)}, 8 * sizeof(T)};
    multiply_dots(block, lines, DenseReader<T>{});
  });
}

}  // namespace tw::TW_ISA
