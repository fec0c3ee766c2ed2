// AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

#include "vector_types.h"

namespace tw::TW_ISA {

TW_INLINE Vec widen(__m128i halves, Half) { return _mm256_cvtph_ps(halves); }
TW_INLINE Vec widen(__m128i halves, BFloat16) {
  // The broadcast folds into the load, leaving one in-lane shuffle.
  const __m256i order = _mm256_setr_epi8(-1, -1, 0, 1, -1, -1, 2, 3, -1, -1, 4, 5, -1, -1, 6, 7,  //
                                         -1, -1, 8, 9, -1, -1, 10, 11, -1, -1, 12, 13, -1, -1, 14, 15);
  return (Vec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(halves), order);
}
TW_INLINE __m128i narrow(Vec value, Half) { return _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT); }
TW_INLINE __m128i narrow(Vec value, BFloat16) {
  const __m256i rounded = (__m256i)(round_to_bfloat16(value) >> 16);
  return _mm_packus_epi32(_mm256_castsi256_si128(rounded), _mm256_extracti128_si256(rounded, 1));
}

TW_INLINE Vec load(const float* source, Full = {}) { return _mm256_loadu_ps(source); }
TW_INLINE void store(float* target, Vec value, Full = {}) { _mm256_storeu_ps(target, value); }
TW_INLINE void store(float* target, Vec value, Streamed) { _mm256_stream_ps(target, value); }

template <class T> TW_INLINE Vec load(const T* source, Full = {}) {
  return widen(_mm_loadu_si128(reinterpret_cast<const __m128i*>(source)), T{});
}
template <class T> TW_INLINE void store(T* target, Vec value, Full = {}) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(target), narrow(value, T{}));
}
template <class T> TW_INLINE void store(T* target, Vec value, Streamed) {
  _mm_stream_si128(reinterpret_cast<__m128i*>(target), narrow(value, T{}));
}

TW_INLINE void finish_streaming() { _mm_sfence(); }

TW_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
TW_INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
TW_INLINE Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
TW_INLINE Vec sqrt(Vec value) { return _mm256_sqrt_ps(value); }
TW_INLINE Vec swap_pairs(Vec value) { return _mm256_permute_ps(value, 0xb1); }

TW_INLINE float reduce_sum(Vec value) {
  __m128 half = _mm256_castps256_ps128(value) + _mm256_extractf128_ps(value, 1);
  half += _mm_movehl_ps(half, half);
  return half[0] + half[1];
}
TW_INLINE float reduce_max(Vec value) {
  __m128 half = _mm_max_ps(_mm256_castps256_ps128(value), _mm256_extractf128_ps(value, 1));
  half = _mm_max_ps(half, _mm_movehl_ps(half, half));
  return half[0] > half[1] ? half[0] : half[1];
}

}  // namespace tw::TW_ISA
