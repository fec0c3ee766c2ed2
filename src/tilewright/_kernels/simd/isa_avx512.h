// AVX-512 (F, BW, DQ, VL), with the BF16 conversion where the build has it.
#pragma once

#include <immintrin.h>

#include "vector_types.h"

namespace tw::TW_ISA {

TW_INLINE Vec widen(__m256i halves, Half) { return _mm512_cvtph_ps(halves); }
TW_INLINE Vec widen(__m256i halves, BFloat16) { return (Vec)((Bits)_mm512_cvtepu16_epi32(halves) << 16); }
TW_INLINE __m256i narrow(Vec value, Half) { return _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT); }
TW_INLINE __m256i narrow(Vec value, BFloat16) {
#ifdef TW_ISA_avx512bf16
  return (__m256i)_mm512_cvtneps_pbh(value);  // flushes values under 2^-126 to zero
#else
  return _mm512_cvtepi32_epi16((__m512i)(round_to_bfloat16(value) >> 16));
#endif
}

TW_INLINE __mmask16 lane_mask(Partial lanes) { return static_cast<__mmask16>((1u << lanes.count) - 1); }

TW_INLINE Vec load(const float* source, Full = {}) { return _mm512_loadu_ps(source); }
TW_INLINE Vec load(const float* source, Partial lanes) { return _mm512_maskz_loadu_ps(lane_mask(lanes), source); }
TW_INLINE void store(float* target, Vec value, Full = {}) { _mm512_storeu_ps(target, value); }
TW_INLINE void store(float* target, Vec value, Streamed) { _mm512_stream_ps(target, value); }
TW_INLINE void store(float* target, Vec value, Partial lanes) {
  _mm512_mask_storeu_ps(target, lane_mask(lanes), value);
}

template <class T> TW_INLINE Vec load(const T* source, Full = {}) {
  return widen(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(source)), T{});
}
template <class T> TW_INLINE Vec load(const T* source, Partial lanes) {
  return widen(_mm256_maskz_loadu_epi16(lane_mask(lanes), source), T{});
}
template <class T> TW_INLINE void store(T* target, Vec value, Full = {}) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(target), narrow(value, T{}));
}
template <class T> TW_INLINE void store(T* target, Vec value, Streamed) {
  _mm256_stream_si256(reinterpret_cast<__m256i*>(target), narrow(value, T{}));
}
template <class T> TW_INLINE void store(T* target, Vec value, Partial lanes) {
  _mm256_mask_storeu_epi16(target, lane_mask(lanes), narrow(value, T{}));
}

TW_INLINE void finish_streaming() { _mm_sfence(); }

TW_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
TW_INLINE Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }
TW_INLINE Vec min(Vec a, Vec b) { return _mm512_min_ps(a, b); }
TW_INLINE Vec sqrt(Vec value) { return _mm512_sqrt_ps(value); }
TW_INLINE Vec swap_pairs(Vec value) { return _mm512_permute_ps(value, 0xb1); }
TW_INLINE float reduce_sum(Vec value) { return _mm512_reduce_add_ps(value); }
TW_INLINE float reduce_max(Vec value) { return _mm512_reduce_max_ps(value); }

}  // namespace tw::TW_ISA
