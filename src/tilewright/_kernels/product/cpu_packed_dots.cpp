// A few rows times a packed operand, which is decoded in registers as it streams in from memory. The left rows are put
// in whatever order the decoding gives. A lane's sum over one step lies within one block, so it is scaled only once.
//
// A codec takes kStep weights at a time, from kBytes bytes. Each of its lanes stays within kSpan of them.
//   prepare(product, row, k, size_k, steps)  lays a left row out as its `Left`s
//   decode(bytes, zero points)               gives a step's weights
//   dot(weights, left)                       gives each lane's sum
#include "_kernels/formats/halves.h"
#include "cpu_int8.h"

namespace tw::TW_ISA {

#ifdef TW_ISA_portable

bool decodes_in_registers(const Packed&) { return false; }
Index packed_dot_block_k(const Product&, Kernel) { return 0; }
void multiply_packed_dots(const Block&) {}

#else

namespace {

constexpr Index kLongestBlockK = 8192, kShortestStep = 16;

// For the codecs that give floats.
template <int kVectors> struct Floats {
  static constexpr Index kStep = kVectors * kLanes;
  struct Left {
    Vec vectors[kVectors];
  };

  static void prepare(const Product& p, Index row, Index k, Index size_k, Left* steps) {
    float* values = reinterpret_cast<float*>(steps);
    widen_left(p, row, k, size_k, values);
    std::fill(values + size_k, values + round_up(size_k, kStep), 0.f);
  }

  static TW_INLINE Vec dot(const Left& weights, const Left& left) {
    Vec sum = weights.vectors[0] * left.vectors[0];
#pragma GCC unroll 8
    for (int i = 1; i < kVectors; ++i) sum = fma(weights.vectors[i], left.vectors[i], sum);
    return sum;
  }

  static TW_INLINE float unit(const Packed&) { return 1.f; }
};

// Interleaves the low or high halves of each 16 bytes of a and b.
template <bool kHigh, class V> TW_INLINE V zip(V a, V b) {
  constexpr size_t kAll = sizeof(V) / sizeof(a[0]), kPart = 16 / sizeof(a[0]);
  return [&]<size_t... i>(std::index_sequence<i...>) TW_LAMBDA {
    return __builtin_shufflevector(a, b, (i % 2 * kAll + i / kPart * kPart + kHigh * kPart / 2 + i % kPart / 2)...);
  }(std::make_index_sequence<kAll>{});
}

// 4-bit codes of any kind. A lane keeps the eight weights of its own word. Below AVX-512, each of the table's top
// kPlanes bytes is looked up by a byte shuffle.
template <int kPlanes> class Nibbles : public Floats<8> {
 public:
  static constexpr Index kBytes = kVectorBytes, kSpan = 8;

  static void prepare(const Product& p, Index row, Index k, Index size_k, Left* steps) {
    Floats::prepare(p, row, k, size_k, steps);
    for (Index step = 0; step < ceil_div(size_k, kStep); ++step) {
      Vec* v = steps[step].vectors;
      for (int round = 0; round < 3; ++round) {
        const Left before = steps[step];
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) {
          v[i] = alternate<0>(before.vectors[2 * i], before.vectors[2 * i + 1]);
          v[i + 4] = alternate<1>(before.vectors[2 * i], before.vectors[2 * i + 1]);
        }
      }
      for (int i = 0; i < 8 && p.right.packed->high_first; i += 2) std::swap(v[i], v[i + 1]);
    }
  }

#ifdef TW_MASKED_ACCESS
  explicit Nibbles(const Packed& packed) : table_(packed.table) {}

  template <bool kZeroPoints> TW_INLINE Left decode(const uint8_t* bytes, Vec zero_points) const {
    const Bits words = read_bytes<Bits>(bytes);
    Left weights;
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i)
      weights.vectors[i] = kZeroPoints ? table_[words >> 4 * i] - zero_points : table_[words >> 4 * i];
    return weights;
  }

 private:
  FloatTable table_;
#else
  explicit Nibbles(const Packed& packed)
      : order_(byte_table([](int i) { return kPlanes == 2 ? i % 8 / 2 * 4 + i / 8 * 2 + i % 2 : i % 4 * 4 + i / 4; })) {
    for (int plane = 0; plane < kPlanes; ++plane) {
      planes_[plane] = byte_table([&](int code) {
        const Vec value = splat(packed.table[code]);
        return kPlanes == 2 ? round_to_bfloat16(value)[0] >> 8 * (plane + 2) : ((Bits)value)[0] >> 8 * plane;
      });
    }
  }

  template <bool kZeroPoints> TW_INLINE Left decode(const uint8_t* bytes, Vec zero_points) const {
    const Bits words = (Bits)shuffle_bytes(read_bytes<Bytes>(bytes), order_);
    Left weights;
#pragma GCC unroll 2
    for (int nibble = 0; nibble < 2; ++nibble) {
      const Bytes codes = (Bytes)(nibble ? IntegerCodes::high_nibbles(words) : IntegerCodes::low_nibbles(words));
      const auto halves = [&]<bool kHigh>(int plane) TW_LAMBDA {
        return (Words)zip<kHigh>(shuffle_bytes(planes_[plane], codes), shuffle_bytes(planes_[plane + 1], codes));
      };
      const auto two_vectors = [&]<bool kHigh>() TW_LAMBDA {
        const Words top = halves.template operator()<kHigh>(kPlanes - 2), bottom = halves.template operator()<kHigh>(0);
        const Vec first = kPlanes == 2 ? (Vec)((Bits)top << 16) : (Vec)zip<false>(bottom, top);
        const Vec second = kPlanes == 2 ? (Vec)((Bits)top & 0xffff0000) : (Vec)zip<true>(bottom, top);
        weights.vectors[4 * kHigh + nibble] = kZeroPoints ? first - zero_points : first;
        weights.vectors[4 * kHigh + 2 + nibble] = kZeroPoints ? second - zero_points : second;
      };
      two_vectors.template operator()<false>();
      two_vectors.template operator()<true>();
    }
    return weights;
  }

 private:
  Bytes order_, planes_[kPlanes];
#endif
};

struct SignedBytes : Floats<32 / kLanes> {
  static constexpr Index kBytes = kStep, kSpan = kStep;

  explicit SignedBytes(const Packed&) {}

  template <bool kZeroPoints> TW_INLINE Left decode(const uint8_t* bytes, Vec zero_points) const {
    Left weights;
#pragma GCC unroll 8
    for (int i = 0; i < kStep / kLanes; ++i) {
      const Vec codes = to_floats(load_bytes(reinterpret_cast<const int8_t*>(bytes) + i * kLanes));
      weights.vectors[i] = kZeroPoints ? codes - zero_points : codes;
    }
    return weights;
  }
};

// Floats of 6 or 8 bits, whose fields are shifted into a float16's. That leaves them too small by a power of two.
template <int kBits> class SmallFloats : public Floats<32 / kLanes> {
 public:
  static constexpr Index kBytes = kStep * kBits / 8, kSpan = kStep;

  explicit SmallFloats(const Packed& packed) : halves_(packed.element, packed.has_infinity) {}

  static TW_INLINE float unit(const Packed& packed) { return AsHalves::unit(packed.element); }

  template <bool> TW_INLINE Left decode(const uint8_t* bytes, Vec) const {
    Left weights;
#pragma GCC unroll 4
    for (int i = 0; i < kStep / kLanes; i += 2) {
      const auto [first, second] = halves_.decode<kBits>(bytes + i * kLanes * kBits / 8);
      weights.vectors[i] = first, weights.vectors[i + 1] = second;
    }
    return weights;
  }

 private:
  AsHalves halves_;
};

// Weights of kBits against activations that are rounded to int8.
template <int kBits, bool kFused> class Integers {
 public:
  static constexpr int kVectors = 8 / kBits;
  static constexpr Index kBytes = kVectorBytes, kStep = kVectors * kVectorBytes, kSpan = 4 * kVectors;
  struct Left {
    Bits vectors[kVectors];
    Vec scales, offsets;  // as a RoundedRun's, but for each lane's own values
  };
  struct Weights {
    Bits vectors[2];
    Vec zeros;
    bool has_zeros;
  };

  explicit Integers(const Packed& packed) : integers_(packed), zero_(splat(IntegerCodes::zero(packed))) {}

  static TW_INLINE float unit(const Packed& packed) { return IntegerCodes::step(packed); }

  static void prepare(const Product& p, Index row, Index k, Index size_k, Left* steps) {
    const Packed& packed = *p.right.packed;
    const int group_bits = std::countr_zero<uint64_t>(int8_group(packed));
    const float zero = packed.zero_points ? 1.f : IntegerCodes::zero(packed);
    RoundedRun run;
    for (Index i = 0; i < size_k; i += kStep, ++steps) {
      const Index at = i % kRun;
      if (at == 0) round_run(p, row, k + i, run);
      const Bits first = read_bytes<Bits>(run.values + at),
                 last = read_bytes<Bits>(run.values + at + kStep - kVectorBytes);
      steps->vectors[0] = kBits == 4 ? alternate<0>(first, last) : first;
      if constexpr (kBits == 4) steps->vectors[1] = alternate<1>(first, last);
      steps->scales = permute(load(run.scales + (at >> group_bits)), lane_numbers() * int(kSpan) >> group_bits);
      Weights ones{};
      for (int vector = 0; vector < kVectors; ++vector) ones.vectors[vector] += 0x01010101;
      steps->offsets = to_floats(lane_dots(ones, *steps)) * -zero * steps->scales;
    }
  }

  template <bool kZeroPoints> TW_INLINE Weights decode(const uint8_t* bytes, Vec zero_points) const {
    const Bits words = read_bytes<Bits>(bytes), codes = kBits == 8 ? integers_.of_bytes(words) : words;
    const Bits low = integers_.low_nibbles(codes), high = integers_.high_nibbles(codes);
    const Vec zeros = zero_points + zero_;
    if constexpr (kBits == 4) return {{integers_.of_nibbles(low), integers_.of_nibbles(high)}, zeros, kZeroPoints};
    else return {{kFused ? codes : low, high}, zeros, kZeroPoints};
  }

  static TW_INLINE Vec dot(const Weights& weights, const Left& left) {
    const Vec offsets = weights.has_zeros ? left.offsets * weights.zeros : left.offsets;
    return fma(to_floats(lane_dots(weights, left)), left.scales, offsets);
  }

 private:
  static TW_INLINE Ints lane_dots(const Weights& weights, const Left& left) {
    const Bits first = left.vectors[0], last = left.vectors[kVectors - 1];
#ifdef TW_PAIRED_DOTS
    if constexpr (!kFused) {
      const PairSums low = pair_sums(weights.vectors[0], first), high = pair_sums(weights.vectors[1], last);
      return kBits == 4 ? add_pairs(low + high, 1) : add_pairs(low, 1) + add_pairs(high, 16);
    }
#endif
    const Ints dots = add_byte_dots(Ints{}, weights.vectors[0], first);
    return kBits == 4 ? add_byte_dots(dots, weights.vectors[1], last) : dots;
  }

  IntegerCodes integers_;
  Vec zero_;
};

// A few columns' scales and zero points over a part of K, and which of them each lane of each step takes.
struct Blocks {
  static constexpr Index kColumns = 4, kRoom = kColumns * (kLongestBlockK / 8 + 1) + 2 * kLanes;
  Ints lanes[kLongestBlockK / kShortestStep];  // counted from `first`
  int32_t first[kLongestBlockK / kShortestStep];
  alignas(64) float scales[kRoom], zero_points[kRoom];
};
static_assert(sizeof(Blocks) <= sizeof(Scratch::decoded));

// Widens a part of one column's blocks or all of several columns', and fetches those of later columns.
void widen_blocks(const Packed& packed, Index column, Index columns, Index first, Index count, Blocks& blocks) {
  prefetch_blocks(packed, column + 8 + columns, first, columns * count);
  widen_block_scales(packed, column, first, columns * count, blocks.scales);
  if (packed.zero_points) widen_zero_points(packed, column, first, columns * count, blocks.zero_points);
}

template <int Rows, bool kZeroPoints, class Codec>
__attribute__((noinline)) void sum_columns(const Block& block, const Codec codec, const typename Codec::Left* left,
                                           Index pitch, Index k, Index size_k, Blocks& blocks, float* sums) {
  const Packed& packed = *block.product->right.packed;
  const Index first = k / packed.block, count = (k + size_k - 1) / packed.block - first + 1;
  const Index bytes = ceil_div(size_k * packed.element.bits, 8), whole_steps = size_k / Codec::kStep;
  // In the order of reading. Parts of rows may share their cache sets, so fewer of them fit.
  const Index ahead = bytes == packed.row_bytes ? 8192 : ceil_div(4096, bytes) * packed.row_bytes;
  const Index together = count == packed.row_blocks ? Blocks::kColumns : 1;
  const float unit = Codec::unit(packed);
  for (Index column = 0; column < block.columns; ++column) {
    const Index weight_row = block.column + column;
    const uint8_t* codes = packed.codes_at(weight_row, k);
    const Index own = (column & (together - 1)) * count;
    if (!own) widen_blocks(packed, weight_row, std::min(together, block.columns - column), first, count, blocks);
    Vec totals[Rows] = {};
    const auto add_step = [&](Index step, const uint8_t* source) TW_LAMBDA {
      const auto in_lanes = [&](const float* values) TW_LAMBDA {
        if constexpr (Codec::kSpan == Codec::kStep) return splat(values[blocks.first[step]]);
        else return permute(load(values + blocks.first[step]), blocks.lanes[step]);
      };
      const auto weights =
          codec.template decode<kZeroPoints>(source, kZeroPoints ? in_lanes(blocks.zero_points + own) : Vec{});
      const Vec scales = in_lanes(blocks.scales + own);
#pragma GCC unroll 4
      for (int row = 0; row < Rows; ++row)
        totals[row] = fma(Codec::dot(weights, left[row * pitch + step]), scales, totals[row]);
    };
    for (Index step = 0; step < whole_steps; ++step, codes += Codec::kBytes) {
      __builtin_prefetch(codes + ahead);
      add_step(step, codes);
    }
    if (size_k % Codec::kStep) {
      uint8_t rest[Codec::kBytes] = {};
      std::memcpy(rest, codes, bytes - whole_steps * Codec::kBytes);
      add_step(whole_steps, rest);
    }
    const float scale = packed.scale_of(weight_row);
#pragma GCC unroll 4
    for (int row = 0; row < Rows; ++row) sums[row * kSumsPitch + column] += reduce_sum(totals[row]) * unit * scale;
  }
}

template <class Codec, bool kMayHaveZeroPoints> void multiply_with(const Block& block) {
  const Product& p = *block.product;
  const Packed& packed = *p.right.packed;
  const Codec codec(packed);
  Scratch& scratch = thread_scratch();
  Blocks& blocks = *reinterpret_cast<Blocks*>(scratch.decoded);
  auto* left = reinterpret_cast<typename Codec::Left*>(scratch.packed_right);
  const Index block_k = block.plan.block_k, pitch = block_k / Codec::kStep + 1;

  for (Index row = 0; row < block.rows; ++row) std::fill_n(scratch.sums + row * kSumsPitch, block.columns, 0.f);
  for (Index k = 0; k < p.size_k; k += block_k) {
    const Index size_k = std::min(block_k, p.size_k - k);
    for (Index row = 0; row < block.rows; ++row) Codec::prepare(p, block.row + row, k, size_k, left + row * pitch);
    // Lanes past the row's end take its last block.
    for (Index step = 0, i = 0, index = 0, end = packed.block - k % packed.block; i < size_k; ++step) {
      for (int lane = 0; lane < Codec::kStep / Codec::kSpan; ++lane, i += Codec::kSpan) {
        if (i >= end && i < size_k) ++index, end += packed.block;
        if (lane == 0) blocks.first[step] = index;
        blocks.lanes[step][lane] = index - blocks.first[step];
      }
    }
    with_count<kMostPackedDotRows>(block.rows, [&]<int Rows>() {
      const auto sum = kMayHaveZeroPoints && packed.zero_points ? sum_columns<Rows, kMayHaveZeroPoints, Codec>
                                                                : sum_columns<Rows, false, Codec>;
      sum(block, codec, left, pitch, k, size_k, blocks, scratch.sums);
    });
  }
  for (Index row = 0; row < block.rows; ++row)
    finish_row(p, block.row + row, block.column, block.columns, scratch.sums + row * kSumsPitch);
}

}  // namespace

bool decodes_in_registers(const Packed& packed) {
  if (packed.element.bits == 4) return packed.block % 8 == 0;
  return packed.block % 32 == 0 &&
         (packed.kind == Packed::Kind::integer || AsHalves::serves(packed.element, packed.has_infinity));
}

// The left rows should stay in the L1 cache, and the right operand be read in long runs.
Index packed_dot_block_k(const Product& p, Kernel kernel) {
  const bool nibbles = p.right.packed->element.bits == 4;
  if (p.rows == 1) return nibbles && kernel != Kernel::int8_dot ? kLongestBlockK / 2 : kLongestBlockK;
  return (nibbles && kernel == Kernel::int8_dot ? kLongestBlockK : kLongestBlockK / 2) / (p.rows == 2 ? 2 : 4);
}

void multiply_packed_dots(const Block& block) {
  const Packed& packed = *block.product->right.packed;
  const int bits = packed.element.bits;
  if (block.plan.kernel == Kernel::int8_dot) {
    return with_byte_dots([&](auto fused) {
      (bits == 4 ? multiply_with<Integers<4, fused>, true> : multiply_with<Integers<8, fused>, true>)(block);
    });
  }
#ifndef TW_MASKED_ACCESS
  // Two planes hold the other kinds exactly, and a table as closely as bfloat16 activations need.
  if (packed.kind == Packed::Kind::table && block.product->dtype != DType::bf16)
    return multiply_with<Nibbles<4>, false>(block);
#endif
  if (bits == 4) return multiply_with<Nibbles<2>, true>(block);
  if (packed.kind == Packed::Kind::integer) return multiply_with<SignedBytes, true>(block);
  (bits == 6 ? multiply_with<SmallFloats<6>, false> : multiply_with<SmallFloats<8>, false>)(block);
}

#endif

}  // namespace tw::TW_ISA
