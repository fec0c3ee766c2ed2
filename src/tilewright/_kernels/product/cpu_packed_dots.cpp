// A few rows times a packed operand, as cpu_dots.h describes. Each lane of a codec stays within kSpan weights, which
// lie in one block, so its sum over a step is scaled only once.
//   decode(bytes, zero points)  gives a step's weights
//   dot(weights, left)          gives each lane's sum
//   unit(packed)                what those sums are in, if not in ones
//   kOutrunsMemory              whether it is quick enough, for one row, to gain from picked `Scales`
#include "_kernels/formats/halves.h"
#include "_kernels/simd/amx.h"
#include "cpu_dots.h"
#include "cpu_int8.h"

namespace tw::TW_ISA {

#ifdef TW_ISA_portable

bool decodes_in_registers(const Packed&) { return false; }
Index most_packed_dot_rows(const Product&) { return 0; }
void multiply_packed_dots(const Block&) {}

#else

namespace {

constexpr Index kShortestStep = 16;

// Or the compiler folds a load into each use, and loads are what these kernels run short of.
TW_INLINE Bits read_once(const uint8_t* bytes) {
  Bits words = read_bytes<Bits>(bytes);
#ifndef TW_ISA_neon
  asm("" : "+v"(words));
#endif
  return words;
}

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
  static constexpr int kSums = kLanes == 16 ? 4 : 1;
  static constexpr bool kOutrunsMemory = false;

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
    const Bits words = read_once(bytes);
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

#ifdef TW_ISA_avx512bf16
// The same against bfloat16 activations, two weights to a lane at a time.
template <bool kHasZeros> class NibblePairs {
 public:
  static constexpr Index kBytes = kVectorBytes, kStep = 8 * kLanes, kSpan = 8;
  static constexpr int kSums = 8;
  static constexpr bool kOutrunsMemory = true;
  struct Left {
    Vec pairs[4 + kHasZeros];  // zero points need the sum of each lane's values too
  };
  struct Weights {
    Vec pairs[4];
    Vec zero_points;
  };

  // The lookup takes five bits, so the table is there twice.
  explicit NibblePairs(const Packed& packed) : table_(_mm512_broadcast_i64x4(narrow(load(packed.table), BFloat16{}))) {}

  static void prepare(const Product& p, Index row, Index k, Index size_k, Left* steps) {
    for (Index i = 0; i < size_k; i += kStep, ++steps) {
      Floats<8>::Left wide;
      Nibbles<2>::prepare(p, row, k + i, std::min(kStep, size_k - i), &wide);
      Vec sums{};
      for (int j = 0; j < 4; ++j) {
        steps->pairs[j] = pair_up(wide.vectors[j], wide.vectors[j + 4]);
        sums += wide.vectors[j] + wide.vectors[j + 4];
      }
      if constexpr (kHasZeros) steps->pairs[4] = sums;
    }
  }

  template <bool> TW_INLINE Weights decode(const uint8_t* bytes, Vec zero_points) const {
    const Bits words = read_once(bytes);
    const auto pairs = [&](int j)
                           TW_LAMBDA { return (Vec)_mm512_permutexvar_epi16((__m512i)(words >> 4 * j), table_); };
    return {{pairs(0), pairs(1), pairs(2), pairs(3)}, zero_points};
  }

  static TW_INLINE Vec dot(const Weights& weights, const Left& left) {
    Vec sum{};
    if constexpr (kHasZeros) sum = -weights.zero_points * left.pairs[4];
#pragma GCC unroll 4
    for (int j = 0; j < 4; ++j) sum = multiply_add(weights.pairs[j], left.pairs[j], sum, BFloat16Pair{});
    return sum;
  }

 private:
  __m512i table_;
};
#endif

struct SignedBytes : Floats<32 / kLanes> {
  static constexpr Index kBytes = kStep, kSpan = kStep;
  static constexpr int kSums = kLanes == 16 ? 8 : 4;
  static constexpr bool kOutrunsMemory = true;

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
  static constexpr int kSums = kLanes == 16 ? 8 : 2;
  static constexpr bool kOutrunsMemory = false;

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

// Weights of kBits against activations that are rounded to int8. With kTable, codes are not themselves the integers.
template <int kBits, bool kFused, bool kTable = false> class Integers {
 public:
  static constexpr int kVectors = 8 / kBits, kSums = kLanes == 16 ? 16 : kLanes;
  static constexpr bool kOutrunsMemory = !kTable;  // whose scales are bytes
#ifdef TW_ISA_avx2
  // A weight's sign moves to its activation, and then a pair of products fits 16 bits.
  static constexpr bool kMovesSigns = kBits == 8 && !kFused;
#else
  static constexpr bool kMovesSigns = false;
#endif
  static constexpr Index kBytes = kVectorBytes, kStep = kVectors * kVectorBytes, kSpan = 4 * kVectors;
  struct Left {
    Bits vectors[kVectors];
#ifdef TW_MASKED_ACCESS
    // Both of those below, since a long row has to stay in the L1 cache: a scale has only a bfloat16's bits.
    Bits scales_and_sums;
#else
    Vec scales, offsets;  // as a RoundedRun's, but for each lane's own values
#endif
  };
  struct Weights {
    Bits vectors[2];
    Vec zeros;  // with the zero points, if there are any
    bool has_zeros;
  };

  explicit Integers(const Packed& packed) : integers_(packed), zero_(splat(zero_of(packed))) {}

  static TW_INLINE float unit(const Packed& packed) { return IntegerCodes::step(packed); }

  static void prepare(const Product& p, Index row, Index k, Index size_k, Left* steps) {
    const Packed& packed = *p.right.packed;
    const int group_bits = std::countr_zero<uint64_t>(int8_group(packed));
    RoundedRun run;
    for (Index i = 0; i < size_k; i += kStep, ++steps) {
      const Index at = i % kRun;
      if (at == 0) round_run(p, row, k + i, run);
      const Bits first = read_bytes<Bits>(run.values + at),
                 last = read_bytes<Bits>(run.values + at + kStep - kVectorBytes);
      steps->vectors[0] = kBits == 4 ? alternate<0>(first, last) : first;
      if constexpr (kBits == 4) steps->vectors[1] = alternate<1>(first, last);
      const Vec scales = permute(load(run.scales + (at >> group_bits)), lane_numbers() * int(kSpan) >> group_bits);
      Weights ones{};
      for (int vector = 0; vector < kVectors; ++vector) ones.vectors[vector] += 0x01010101;
      const Ints sums = -lane_dots(ones, *steps);
#ifdef TW_MASKED_ACCESS
      steps->scales_and_sums = ((Bits)scales & 0xffff0000) | ((Bits)sums & 0xffff);
#else
      steps->scales = scales, steps->offsets = to_floats(sums) * (packed.zero_points ? 1.f : zero_of(packed)) * scales;
#endif
    }
  }

  template <bool kZeroPoints> TW_INLINE Weights decode(const uint8_t* bytes, Vec zero_points) const {
    const Bits words = read_once(bytes), codes = kBits == 8 && !kMovesSigns ? integers_.of_bytes(words) : words;
    const Bits low = integers_.low_nibbles(codes), high = integers_.high_nibbles(codes);
    const Vec zeros = kZeroPoints ? zero_points + zero_ : zero_;
    if constexpr (kTable) return {{integers_.from_table(low), integers_.from_table(high)}, zeros, kZeroPoints};
    else return {{kBits == 8 && (kFused || kMovesSigns) ? codes : low, high}, zeros, kZeroPoints};
  }

  static TW_INLINE Vec dot(const Weights& weights, const Left& left) {
#ifdef TW_MASKED_ACCESS
    const Vec sums = to_floats((Ints)(left.scales_and_sums << 16) >> 16);
    const Vec scales = (Vec)(left.scales_and_sums & 0xffff0000);
    if (weights.has_zeros) return fma(sums, weights.zeros, to_floats(lane_dots(weights, left))) * scales;
    return fma(to_floats(lane_dots(weights, left)), scales, sums * weights.zeros * scales);
#else
    const Vec offsets = weights.has_zeros ? left.offsets * weights.zeros : left.offsets;
    return fma(to_floats(lane_dots(weights, left)), left.scales, offsets);
#endif
  }

 private:
  static TW_INLINE float zero_of(const Packed& packed) { return kMovesSigns ? 0 : IntegerCodes::zero(packed); }

  static TW_INLINE Ints lane_dots(const Weights& weights, const Left& left) {
    const Bits first = left.vectors[0], last = left.vectors[kVectors - 1];
#ifdef TW_ISA_avx2
    if constexpr (kMovesSigns) {
      const __m256i codes = (__m256i)weights.vectors[0];
      return add_pairs(pair_sums((Bits)_mm256_abs_epi8(codes), (Bits)_mm256_sign_epi8((__m256i)first, codes)), 1);
    }
#endif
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
  static constexpr Index kMostSteps = kLongestBlockK / kShortestStep, kRoom = kLongestBlockK / 8 + 3 * kLanes;
  Ints lanes[kMostSteps];   // counted from `first`
  Bytes picks[kMostSteps];  // the same, as the bytes of their stored scales
  int32_t first[kMostSteps];
  alignas(64) float scales[kStreams][kRoom], zero_points[kStreams][kRoom];
};
static_assert(sizeof(Blocks) <= sizeof(Scratch::packed_right));

// Scales are widened into memory, for several rows to share. For one row that would hold up the stream of weights, so
// each step picks its own from 16 stored bytes: as the top bytes of floats, or as float16.
enum class Scales { widened, picked, picked_halves };

TW_INLINE Bytes repeat_16_bytes(const char* source) {
#if defined(TW_MASKED_ACCESS)
  return (Bytes)_mm512_broadcast_i32x4(read_bytes<__m128i>(source));
#elif defined(TW_ISA_avx2)
  return (Bytes)_mm256_broadcastsi128_si256(read_bytes<__m128i>(source));
#else
  return read_bytes<Bytes>(source);
#endif
}

template <class Codec, bool kZeroPoints, Scales kScales = Scales::widened> class PackedReader : public Codec {
 public:
  using Left = typename Codec::Left;
  static constexpr bool kPicks = kScales != Scales::widened;
  static constexpr int kRows = kPicks ? 1 : kMostPackedDotRows;

  explicit PackedReader(const Packed& packed)
      : Codec(packed),
        packed_(packed),
        blocks_(*reinterpret_cast<Blocks*>(thread_scratch().packed_right)),
        size_(item_size(packed.block_dtype)),
        varies_(Codec::kStep % packed.block && packed.block % Codec::kStep ? -1 : 0) {}

  Index start(Index k, Index size_k) {
    const Index block = packed_.block;
    first_ = k / block, count_ = (k + size_k - 1) / block - first_ + 1;
    lay_out(k, size_k);
    if (!packed_.block_scales) return count_ = 0, kFewRowsColumns;
    return count_ == packed_.row_blocks ? ceil_div(kPicks && !kZeroPoints ? 1024 : 256, count_) : 1;
  }

  // A part of one column's blocks, or all of several columns'.
  TW_INLINE void fetch(int stream, Index column, Index columns) {
    const Index count = columns * count_, start = column * packed_.row_blocks + first_;
    if (kZeroPoints) widen_zero_points(packed_, column, first_, count, blocks_.zero_points[stream]);
    if (kZeroPoints || !kPicks) prefetch_blocks(packed_, column + columns, first_, count);
    if (!kPicks) return widen_block_scales(packed_, column, first_, count, blocks_.scales[stream]);
    stored_[stream] = packed_.block_scales + start * size_;
    if (start + count + 8 > packed_.all_blocks)  // the last step's 16 bytes would pass the end
      stored_[stream] = static_cast<char*>(std::memcpy(blocks_.scales[stream], stored_[stream], count * size_));
  }

  template <int Rows>
  TW_INLINE void add(Index step, bool is_rest, int stream, Index nth, const uint8_t* bytes, const Left* left,
                     Index pitch, Vec (&sums)[Rows]) const {
    const Index first = nth * count_ + blocks_.first[step], entry = is_rest ? step : step & varies_;
    const auto in_lanes = [&](const float* values) TW_LAMBDA {
      if constexpr (Codec::kSpan == Codec::kStep) return splat(values[first]);
      else return permute(load(values + first), blocks_.lanes[entry]);
    };
    const auto weights =
        Codec::template decode<kZeroPoints>(bytes, kZeroPoints ? in_lanes(blocks_.zero_points[stream]) : Vec{});
    const Vec scales = kPicks ? pick(stored_[stream] + first * size_, entry) : in_lanes(blocks_.scales[stream]);
#pragma GCC unroll 4
    for (int row = 0; row < Rows; ++row) sums[row] = fma(Codec::dot(weights, left[row * pitch]), scales, sums[row]);
  }

  void scale(float* sums, Index column, Index columns) const {
    float unit = 1;
    if constexpr (requires { Codec::unit(packed_); }) unit = Codec::unit(packed_);
    const float* scales = packed_.scales + column * packed_.scale_stride;
    for_each_vector(columns, [=, each = packed_.scale_stride](Index i, auto lanes) TW_LAMBDA {
      store(sums + i, load(sums + i) * unit * (each ? load(scales + i, lanes) : splat(*scales)));
    });
  }

 private:
  void lay_out(Index k, Index size_k) {
    const Index block = packed_.block;
    const Vec places = to_floats(lane_numbers() * int(Codec::kSpan % Codec::kStep));
    for (Index step = 0, i = 0, index = 0, end = block - k % block; i < size_k; ++step, i += Codec::kStep) {
      while (i >= end) ++index, end += block;
      // Lanes past the row's end take its last block.
      const Vec past_end = min(places, splat(size_k - i - 1)) - float(std::min(end - i, Codec::kStep));
      const Ints lanes = (__builtin_convertvector((past_end + 0.5f) * (1.f / block), Ints) + 1) & (past_end >= 0.f);
      blocks_.first[step] = index, blocks_.lanes[step] = lanes;
      if constexpr (kScales == Scales::picked_halves)
        blocks_.picks[step] = (Bytes)(alternate<0>((Words)lanes, (Words)lanes) * 0x0202 + 0x0100);
      else if constexpr (kPicks)  // an index of 0x80 gives zero
        blocks_.picks[step] = (Bytes)(size_ == 2 ? lanes * 0x02020000 + 0x01008080 : lanes * 0x04040404 + 0x03020100);
    }
  }

  TW_INLINE Vec pick(const char* stored, Index entry) const {
    __builtin_prefetch(stored + 256);
    const Bytes picked = shuffle_bytes(repeat_16_bytes(stored), blocks_.picks[entry]);
    return kScales == Scales::picked ? (Vec)picked : load(reinterpret_cast<const Half*>(&picked));
  }

  const Packed& packed_;
  Blocks& blocks_;
  Index size_, first_, count_;
  Index varies_;  // a mask for step numbers: where all whole steps are alike, they spare the cache by sharing an entry
  const char* stored_[kStreams];
};

template <class Codec, bool kZeroPoints> void multiply_reading(const Block& block) {
  const Packed& packed = *block.product->right.packed;
  const Lines lines{packed.data, packed.row_bytes, packed.element.bits};
  if constexpr (Codec::kOutrunsMemory) {
    const Index blocks_in_step = Codec::kStep / packed.block + (Codec::kStep % packed.block ? 2 : 0);
    const bool fit = packed.block >= 16 && blocks_in_step * item_size(packed.block_dtype) <= 16;
    if (block.rows == 1 && packed.block_scales && packed.block_dtype != DType::u8 && fit) {
      if (packed.block_dtype == DType::f16)
        return multiply_dots(block, lines, PackedReader<Codec, kZeroPoints, Scales::picked_halves>(packed));
      return multiply_dots(block, lines, PackedReader<Codec, kZeroPoints, Scales::picked>(packed));
    }
  }
  multiply_dots(block, lines, PackedReader<Codec, kZeroPoints>(packed));
}

template <class Codec, bool kMayHaveZeroPoints> void multiply_with(const Block& block) {
  if (block.product->right.packed->zero_points) multiply_reading<Codec, kMayHaveZeroPoints>(block);
  else multiply_reading<Codec, false>(block);
}

}  // namespace

bool decodes_in_registers(const Packed& packed) {
  if (packed.element.bits == 4) return packed.block % 8 == 0;
  return packed.block % 32 == 0 &&
         (packed.kind == Packed::Kind::integer || AsHalves::serves(packed.element, packed.has_infinity));
}

Index most_packed_dot_rows(const Product& p) {
  const bool in_pairs =
      kDepthPerStep<Factor<BFloat16>> == 2 && p.dtype == DType::bf16 && p.right.packed->element.bits == 4;
  return in_pairs && !has_amx() ? 24 : 8;
}

void multiply_packed_dots(const Block& block) {
  const Packed& packed = *block.product->right.packed;
  const int bits = packed.element.bits;
  if (block.plan->kernel == Kernel::int8_dot) {
    return with_byte_dots([&](auto fused) {
      if (packed.kind != Packed::Kind::integer) return multiply_with<Integers<4, fused, true>, false>(block);
      (bits == 4 ? multiply_with<Integers<4, fused>, true> : multiply_with<Integers<8, fused>, true>)(block);
    });
  }
#ifdef TW_ISA_avx512bf16
  if (bits == 4 && block.product->dtype == DType::bf16)
    return (packed.zero_points ? multiply_reading<NibblePairs<true>, true>
                               : multiply_reading<NibblePairs<false>, false>)(block);
#elif !defined(TW_MASKED_ACCESS)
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
