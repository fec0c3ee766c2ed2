// Decodes floats of 6 or 8 bits by shifting their fields into a float16's, which the processor then widens.
#pragma once

#include "element.h"
#include "lookup.h"

#ifndef TW_ISA_portable

namespace tw::TW_ISA {

class AsHalves {
 public:
  // A float16's largest exponent is not finite.
  static TW_INLINE bool serves(const Element& element, bool has_infinity) {
    return has_infinity || element.exponent_bits() < 5;
  }

  // The power of two that decoded values lack.
  static TW_INLINE float unit(const Element& element) { return 1 << (15 - element.bias()); }

  TW_INLINE AsHalves(const Element& element, bool has_infinity) {
    const int narrower = 5 - element.exponent_bits(), fields = (1 << (element.bits - 1)) - 1;
    shift_ = element.bits == 8 ? 8 - narrower : narrower;
    mask_ = repeat(0x8000 | fields << (16 - element.bits - narrower));
    // Codes are compared with their signs extended. With an infinity, NaN's codes are a float16's own.
    const bool either_sign = element.has_negative_zero();
    nan_bits_ = repeat(either_sign ? 0x7f : 0xff);
    nan_code_ = repeat(has_infinity ? -1 : element.nan_code);
  }

  // 2 × kLanes values. Reads no more than their bytes.
  template <int kBits> TW_INLINE std::pair<Vec, Vec> decode(const uint8_t* bytes) const {
    Shorts halves;
    if constexpr (kBits == 8) {
      const Shorts codes = widen_signed(bytes);
      halves = ((Shorts)((Words)codes << shift_) & mask_) | ((codes & nan_bits_) == nan_code_);
    } else {
      halves = left_aligned_sixes(bytes) >> shift_ & mask_;
    }
#if defined(TW_MASKED_ACCESS)
    return {widen(_mm512_castsi512_si256((__m512i)halves), Half{}),
            widen(_mm512_extracti64x4_epi64((__m512i)halves, 1), Half{})};
#elif defined(TW_ISA_avx2)
    return {widen(_mm256_castsi256_si128((__m256i)halves), Half{}),
            widen(_mm256_extracti128_si256((__m256i)halves, 1), Half{})};
#else
    return {(Vec)vcvt_f32_f16(vget_low_f16((float16x8_t)halves)), (Vec)vcvt_high_f32_f16((float16x8_t)halves)};
#endif
  }

 private:
  typedef int16_t Shorts __attribute__((vector_size(kVectorBytes)));

  static TW_INLINE Shorts repeat(int16_t value) { return Shorts{} + value; }

  static TW_INLINE Shorts widen_signed(const uint8_t* bytes) {
#if defined(TW_MASKED_ACCESS)
    return (Shorts)_mm512_cvtepi8_epi16(read_bytes<__m256i>(bytes));
#elif defined(TW_ISA_avx2)
    return (Shorts)_mm256_cvtepi8_epi16(read_bytes<__m128i>(bytes));
#else
    return (Shorts)vmovl_s8(read_bytes<int8x8_t>(bytes));
#endif
  }

  // Each code in the top six bits of a short, above its neighbours' bits.
  static TW_INLINE Shorts left_aligned_sixes(const uint8_t* bytes) {
    // Each 16 bytes of `spread` get the six bytes of their eight codes.
#if defined(TW_MASKED_ACCESS)
    const __m512i all = _mm512_maskz_loadu_epi32(0x3f, bytes);
    const Bytes spread =
        (Bytes)_mm512_permutexvar_epi32(_mm512_setr_epi32(0, 1, 0, 0, 1, 2, 0, 0, 3, 4, 0, 0, 4, 5, 0, 0), all);
#elif defined(TW_ISA_avx2)
    const Bytes spread = (Bytes)_mm256_blend_epi32(_mm256_set1_epi64x(read_bytes<int64_t>(bytes)),
                                                   _mm256_set1_epi64x(read_bytes<int64_t>(bytes + 4)), 0xf0);
#else
    const Bytes spread = (Bytes)Bits{read_bytes<uint32_t>(bytes), read_bytes<uint16_t>(bytes + 4)};
#endif
    return [&]<size_t... i>(std::index_sequence<i...>) TW_LAMBDA {
      // A code starts at bit 6 × its number. Every second 16 bytes hold theirs from byte 2 on.
      constexpr auto first_byte = [](size_t code) constexpr { return code / 8 % 2 * 2 + code % 8 * 6 / 8; };
      const Words order{uint16_t(first_byte(i) * 0x0101 + 0x0100)...}, factors{uint16_t(1 << (10 - i * 6 % 8))...};
      return (Shorts)((Words)shuffle_bytes(spread, (Bytes)order) * factors);
    }(std::make_index_sequence<2 * kLanes>{});
  }

  int shift_;
  Shorts mask_, nan_bits_, nan_code_;
};

}  // namespace tw::TW_ISA

#endif
