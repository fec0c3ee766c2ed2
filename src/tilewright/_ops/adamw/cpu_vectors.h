// What only AdamW asks of each instruction set: lanes as halves with no rounding, and short cuts.
#pragma once

#include <bit>
#include <cmath>

#include "_kernels/simd/kernel.h"

namespace tw::TW_ISA {

// Within 2^-11 for a normal x. The one divider would otherwise set the pace.
TW_INLINE Vec rough_inverse_root(Vec x) {
#if defined(TW_MASKED_ACCESS)
  return _mm512_rsqrt14_ps(x);
#elif defined(TW_ISA_avx2)
  return _mm256_rsqrt_ps(x);
#else
  return 1.f / sqrt(x);
#endif
}

// For 0 <= x < 2^23.
TW_INLINE Vec nearest_whole(Vec x) {
#if defined(TW_ISA_avx2)
  return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#else
  return (x + 0x1p23f) - 0x1p23f;
#endif
}

// Of lanes that are not negative. NaN is kept.
TW_INLINE float largest_of(Vec magnitudes) {
#if defined(TW_MASKED_ACCESS)
  return std::bit_cast<float>(_mm512_reduce_max_epi32((__m512i)magnitudes));
#else
  return std::isnan(reduce_sum(magnitudes)) ? kNaN : reduce_max(magnitudes);
#endif
}

TW_INLINE void store_upper_halves(BFloat16* target, Bits bits, Full) {
#if defined(TW_ISA_avx2)
  const __m256i upper = (__m256i)(bits >> 16);
  write_bytes(target, _mm_packus_epi32(_mm256_castsi256_si128(upper), _mm256_extracti128_si256(upper, 1)));
#else
  typedef uint16_t Halves __attribute__((vector_size(kLanes * 2)));
  write_bytes(target, __builtin_convertvector(bits >> 16, Halves));
#endif
}

TW_INLINE void store_upper_halves(BFloat16* target, Bits bits, Partial lanes) {
  BFloat16 padded[kLanes];
  store_upper_halves(padded, bits, Full{});
  std::memcpy(target, padded, lanes.count * sizeof(BFloat16));
}

}  // namespace tw::TW_ISA
