// 64-bit Arm's NEON.
#pragma once

#include <arm_neon.h>

#include "vector_types.h"

namespace tw::TW_ISA {

TW_INLINE Vec load(const float* source, Full = {}) { return read_bytes<Vec>(source); }
TW_INLINE Vec load(const Half* source, Full = {}) { return (Vec)vcvt_f32_f16(read_bytes<float16x4_t>(source)); }
TW_INLINE Vec load(const BFloat16* source, Full = {}) { return (Vec)vshll_n_u16(read_bytes<uint16x4_t>(source), 16); }

TW_INLINE void store(float* target, Vec value, Full = {}) { write_bytes(target, value); }
TW_INLINE void store(Half* target, Vec value, Full = {}) { write_bytes(target, vcvt_f16_f32((float32x4_t)value)); }
TW_INLINE void store(BFloat16* target, Vec value, Full = {}) {
  write_bytes(target, vshrn_n_u32((uint32x4_t)round_to_bfloat16(value), 16));
}

// Arm cores detect streaming writes themselves.
TW_INLINE void finish_streaming() {}

TW_INLINE Vec fma(Vec a, Vec b, Vec c) { return (Vec)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }
TW_INLINE Vec max(Vec a, Vec b) { return (Vec)vmaxq_f32((float32x4_t)a, (float32x4_t)b); }
TW_INLINE Vec min(Vec a, Vec b) { return (Vec)vminq_f32((float32x4_t)a, (float32x4_t)b); }
TW_INLINE Vec sqrt(Vec value) { return (Vec)vsqrtq_f32((float32x4_t)value); }
TW_INLINE Vec swap_pairs(Vec value) { return (Vec)vrev64q_f32((float32x4_t)value); }
TW_INLINE float reduce_sum(Vec value) { return vaddvq_f32((float32x4_t)value); }
TW_INLINE float reduce_max(Vec value) { return vmaxvq_f32((float32x4_t)value); }

}  // namespace tw::TW_ISA
