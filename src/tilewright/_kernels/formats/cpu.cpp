// The low-precision formats. A row goes through in chunks, whose block scales and unpacked codes stay in the L1 cache.
#include <atomic>
#include <cfloat>

#include "element.h"
#include "packing.h"

namespace tw::TW_ISA {
namespace {

constexpr Index kChunk = 1024;
constexpr Index kMostBlocks = kChunk / kNvBlock;
constexpr Index kBufferBytes = kChunk + 2 * kVectorBytes;

// Calls body(block) with the block size as a constant.
template <class Body> TW_INLINE void with_block(int block, Body&& body) {
  if (block == kNvBlock) return body(std::integral_constant<int, kNvBlock>{});
  if (block == kMxBlock) return body(std::integral_constant<int, kMxBlock>{});
  body(std::integral_constant<int, 0>{});
}

// The fewest elements that fill whole bytes.
constexpr int group_of(int bits) { return bits == 6 ? 4 : 8 / bits; }
Index packed_bytes(Index count, int bits) { return round_up(count, group_of(bits)) * bits / 8; }

// Where a chunk lies in the values, in the packed data and in the block scales.
struct Chunk {
  Index row, column, count, byte, bytes, block, blocks;
};

// Cuts a tensor into chunks. Contiguous rows that need no padding count as one long row.
class Chunks {
 public:
  Chunks(const Tensor& values, int bits, int block)
      : rows_(values.rows()), width_(values.size(-1)), bits_(bits), block_(block) {
    bool joined = width_ % (block ? block : group_of(bits)) == 0;
    for (Index axis = values.ndim - 1, dense = 1; axis >= 0; dense *= values.size(axis--)) {
      joined &= values.size(axis) == 1 || values.stride(axis) == dense;
    }
    if (joined) width_ *= std::exchange(rows_, 1);
  }

  Index width() const { return width_; }

  template <class Body> void for_each(Body body) const {
    const Index per_row = ceil_div(width_, kChunk), row_bytes = bytes(width_), row_blocks = blocks(width_);
    const Index whole_bytes = bytes(kChunk), whole_blocks = blocks(kChunk);
    const Index last = width_ - (per_row - 1) * kChunk, last_bytes = bytes(last), last_blocks = blocks(last);
    parallel_for(rows_ * per_row, std::min(width_, kChunk), [&](Index begin, Index end) {
      for (Index i = begin, row = begin / per_row, in_row = begin % per_row; i < end; ++i) {
        const bool whole = in_row + 1 < per_row;
        body(Chunk{row, in_row * kChunk, whole ? kChunk : last, row * row_bytes + in_row * whole_bytes,
                   whole ? whole_bytes : last_bytes, row * row_blocks + in_row * whole_blocks,
                   whole ? whole_blocks : last_blocks});
        if (++in_row == per_row) in_row = 0, ++row;
      }
    });
  }

 private:
  Index bytes(Index count) const { return packed_bytes(count, bits_); }
  Index blocks(Index count) const { return block_ ? ceil_div(count, block_) : 0; }

  Index rows_, width_;
  int bits_, block_;
};

// A chunk's values, readable up to a multiple of kStep: a short chunk is copied and padded with zeros.
template <class T, Index kStep> struct Padded {
  const T* values;
  T copy[kChunk];

  TW_INLINE Padded(const Tensor& x, const Chunk& chunk) : values(x.row<T>(chunk.row) + chunk.column) {
    if (chunk.count % kStep == 0) return;
    std::memcpy(copy, values, chunk.count * sizeof(T));
    std::memset(copy + chunk.count, 0, (round_up(chunk.count, kStep) - chunk.count) * sizeof(T));
    values = copy;
  }
};

// The largest finite magnitude, found on the raw bits. An offset wraps infinities and NaN round to negative numbers.
template <class T> float finite_amax(const Tensor& x) {
  using Raw = std::conditional_t<sizeof(T) == 2, int16_t, int32_t>;
  using Unsigned = std::conditional_t<sizeof(T) == 2, Words, Bits>;
  typedef Raw Raws __attribute__((vector_size(kVectorBytes)));
  constexpr Raw kMagnitude = std::numeric_limits<Raw>::max();
  constexpr Raw kOffset = std::is_same_v<T, float> ? 1 << 23 : std::is_same_v<T, Half> ? 1 << 10 : 1 << 7;
  constexpr Index kStep = 64 / sizeof(T);

  std::atomic<Raw> found = kOffset;
  Chunks(x, 8, 0).for_each([&](const Chunk& chunk) {
    const Padded<T, kStep> source(x, chunk);
    Raws largest{};
    for (Index i = 0; i < chunk.count; i += kStep) {
      prefetch_ahead(source.values + i);
#pragma GCC unroll 4
      for (Index part = 0; part < kStep; part += kVectorBytes / sizeof(T)) {
        const Raws key = (Raws)((read_bytes<Unsigned>(source.values + i + part) & kMagnitude) + kOffset);
        largest = key > largest ? key : largest;
      }
    }
    Raw seen = found.load(std::memory_order_relaxed);
    if (reduce_max(__builtin_convertvector((Bits)(largest > seen) != 0, Vec) * -1.f) == 0.f) return;
    for (size_t lane = 0; lane < kVectorBytes / sizeof(T); ++lane) {
      while (largest[lane] > seen && !found.compare_exchange_weak(seen, largest[lane])) {
      }
    }
  });
  const T amax = std::bit_cast<T>(static_cast<Raw>(found - kOffset));
  return load_one(&amax);
}

float choose_scale(const char* op, const Tensor& x, const Tensor& held, float given, float amax_divisor) {
  if (held) {
    given = *held.as<float>();
    if (!(given >= FLT_MIN && given <= FLT_MAX))
      fail_value("%s: scale must be between %g and %g; got %g", op, FLT_MIN, FLT_MAX, given);
  }
  if (given > 0) return given;
  float amax = 0;
  if (amax_divisor > 0) with_float_type(x.dtype, [&]<class T>(T) { amax = finite_amax<T>(x); });
  return amax > 0 ? std::max(amax / amax_divisor, FLT_MIN) : 1.f;
}

// Lane i holds part of the answer for block i * kCount / kLanes; with kCount = kLanes, all of it.
template <int kBlock, int kCount, class T> TW_INLINE Ints block_keys(const T* values) {
  if constexpr (kCount > 1) {
    const Ints a = block_keys<kBlock, kCount / 2>(values),
               b = block_keys<kBlock, kCount / 2>(values + kCount / 2 * kBlock);
    return max((Ints)alternate<0>((Vec)a, (Vec)b), (Ints)alternate<1>((Vec)a, (Vec)b));
  } else {
    Ints largest = Ints{} + (1 << 23);
#pragma GCC unroll 8
    for (int i = 0; i < kBlock; i += kLanes) largest = max(largest, (Ints)((Bits)abs(load(values + i)) + (1 << 23)));
    return largest;
  }
}

// The largest finite magnitudes of kLanes blocks.
template <int kBlock, class T> TW_INLINE Vec block_amax(const T* values) {
  return (Vec)(block_keys<kBlock, kLanes>(values) - (1 << 23));
}

// One chunk of x, with the scales that bring it into the elements' range.
template <class T, int kBlock> struct Scaled {
  Padded<T, kLanes * std::max(kBlock, 4)> source;
  float factors[kMostBlocks];
  uint32_t block_codes[kMostBlocks];

  TW_INLINE Scaled(const Tensor& x, const Chunk& chunk, const Element& element, float scale) : source(x, chunk) {
    if constexpr (kBlock > 0) {
      for (Index block = 0; block < chunk.blocks; block += kLanes) {
        const Vec amax = block_amax<kBlock>(source.values + block * kBlock);
        if constexpr (kBlock == kNvBlock) {
          const Vec wanted = max(splat(0x1p-6f), amax / element.largest / scale);
          write_bytes(block_codes + block, e4m3().encode<true>(wanted) & 0xff);
          store(factors + block, min(splat(FLT_MAX), (1.f / scale) / e4m3().round(wanted)));
        } else {
          const Ints codes = max(((Ints)min(splat(FLT_MAX), amax / scale) >> 23) - element.largest_exponent(), Ints{});
          write_bytes(block_codes + block, codes);
          write_bytes(factors + block, (254 - codes) << 23);
        }
      }
    }
  }

  // `values` is source.values, which the caller keeps in a register.
  TW_INLINE Vec at(const T* values, size_t i, float scale, bool divides) const {
    const Vec value = load(values + i);
    if constexpr (kBlock == 0) return value / scale;
    else if (kBlock == kMxBlock && divides) return value / scale * factors[i / kBlock];
    else return value * factors[i / kBlock];
  }
};

// Writes a code to each byte, and says whether a NaN may have been among the values.
template <bool kPlain, class T, int kBlock>
TW_INLINE bool encode_chunk(const Scaled<T, kBlock>& scaled, size_t count, const Element element, float scale,
                            uint8_t* codes) {
  const T* values = scaled.source.values;
  const bool divides = scale != 1.f;
  Vec sum{};
  for (size_t i = 0; i < count; i += 4 * kLanes) {
    Vec parts[4];
#pragma GCC unroll 4
    for (size_t part = 0; part < 4; ++part) {
      if (part * kLanes * sizeof(T) % 64 == 0) prefetch_ahead(values + i + part * kLanes + (kBlock ? kChunk / 2 : 0));
      parts[part] = scaled.at(values, i + part * kLanes, scale, divides);
    }
    sum += (parts[0] + parts[1]) + (parts[2] + parts[3]);
    write_bytes(codes + i, low_bytes(element.encode<kPlain>(parts[0]), element.encode<kPlain>(parts[1]),
                                     element.encode<kPlain>(parts[2]), element.encode<kPlain>(parts[3])));
  }
  return __builtin_isnan(reduce_sum(sum));
}

template <class T, int kBlock>
void quantize_chunks(const Tensor& x, const Element& element, float scale, uint8_t* data, float* stored_scale,
                     uint8_t* block_scales) {
  Chunks(x, element.bits, kBlock).for_each([&](const Chunk& chunk) {
    const Scaled<T, kBlock> scaled(x, chunk, element, scale);
    alignas(64) uint8_t buffer[kBufferBytes], stream[kBufferBytes];
    uint8_t* codes = element.bits == 8 && chunk.count == kChunk ? data + chunk.byte : buffer;
    // The quick encoding nearly always serves.
    const bool careful = !element.has_negative_zero() || encode_chunk<true>(scaled, chunk.count, element, scale, codes);
    const bool suspect = careful && encode_chunk<false>(scaled, chunk.count, element, scale, codes);
    if (element.bits != 8) pack_codes(codes, chunk.count, element.bits, stream);
    if (codes == buffer) std::memcpy(data + chunk.byte, element.bits == 8 ? codes : stream, chunk.bytes);
    for (Index block = 0; block < chunk.blocks; block += kLanes) {
      const Bits block_codes = read_bytes<Bits>(scaled.block_codes + block);
      write_bytes(buffer + block, low_bytes(block_codes, block_codes, block_codes, block_codes));
    }
    if (kBlock) std::memcpy(block_scales + chunk.block, buffer, chunk.blocks);

    if (!suspect || element.nan_code) return;
    for (Index i = 0; i < chunk.count; ++i) {
      if (!__builtin_isnan(load_one(scaled.source.values + i))) continue;
      if constexpr (kBlock > 0) block_scales[chunk.block + i / kBlock] = kBlock == kNvBlock ? e4m3().nan_code : 255;
      else return __atomic_store(stored_scale, const_cast<float*>(&kNaN), __ATOMIC_RELAXED);
    }
  });
}

// Stores element(i) × block scale × scale for each i of a chunk.
template <int kBlock, class T, class Elements>
TW_INLINE void store_values(T* target, size_t count, const float* block_scales, float scale, Elements elements) {
  const auto value = [=](size_t i) TW_LAMBDA {
    if constexpr (kBlock > 0) return elements(i) * block_scales[i / kBlock] * scale;
    else return elements(i) * scale;
  };
  T copy[kChunk];
  T* whole = count % (2 * kLanes) ? copy : target;
  for (size_t i = 0; i < count; i += 2 * kLanes) store_pair(whole + i, value(i), value(i + kLanes));
  if (whole != target) std::memcpy(target, copy, count * sizeof(T));
}

template <class T, int kBlock> void round_chunks(const Tensor& x, const Element& element, float scale, T* rounded) {
  const Chunks chunks(x, 8, kBlock);
  chunks.for_each([&](const Chunk& chunk) {
    const Scaled<T, kBlock> scaled(x, chunk, element, scale);
    float block_scales[kMostBlocks];
    for (Index block = 0; block < chunk.blocks; block += kLanes) {
      store(block_scales + block, decode_block_scales<kBlock>(read_bytes<Bits>(scaled.block_codes + block)));
    }
    store_values<kBlock>(rounded + chunk.row * chunks.width() + chunk.column, chunk.count, block_scales, scale,
                         [&scaled, values = scaled.source.values, element, scale, divides = scale != 1.f](size_t i)
                             TW_LAMBDA {
                               prefetch_ahead(values + i + (kBlock ? kChunk / 2 : 0));
                               return element.round(scaled.at(values, i, scale, divides));
                             });
  });
}

void quantize(Tensor x, Tensor held_scale, float given_scale, float amax_divisor, Tensor data, Tensor used_scale,
              Tensor block_scales, int bits, int mantissa, int bias, float largest, int nan_code, int block) {
  const float scale = *used_scale.as<float>() = choose_scale("quantize", x, held_scale, given_scale, amax_divisor);
  const Element element(bits, mantissa, bias, largest, nan_code);
  advise_huge_pages(data);
  with_float_type(x.dtype, [&]<class T>(T) {
    with_block(block, [&](auto size) {
      quantize_chunks<T, size()>(x, element, scale, data.as<uint8_t>(), used_scale.as<float>(),
                                 block_scales.as<uint8_t>());
    });
  });
}

void fake_quantize(Tensor x, Tensor held_scale, float given_scale, float amax_divisor, Tensor rounded, int bits,
                   int mantissa, int bias, float largest, int nan_code, int block) {
  const float scale = choose_scale("fake_quantize", x, held_scale, given_scale, amax_divisor);
  const Element element(bits, mantissa, bias, largest, nan_code);
  advise_huge_pages(rounded);
  with_float_type(x.dtype, [&]<class T>(T) {
    with_block(block, [&](auto size) { round_chunks<T, size()>(x, element, scale, rounded.as<T>()); });
  });
}

}  // namespace

TW_EXPORT(quantize);
TW_EXPORT(fake_quantize);

}  // namespace tw::TW_ISA
