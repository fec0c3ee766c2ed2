// Tables of 16 entries, held in registers.
#pragma once

#include "packing.h"

namespace tw::TW_ISA {

// Floats, chosen by the low four bits of each lane.
class FloatTable {
 public:
  TW_INLINE explicit FloatTable(const float* values) { std::memcpy(parts_, values, sizeof parts_); }

  TW_INLINE Vec operator[](Bits codes) const {
#if defined(TW_MASKED_ACCESS)
    return _mm512_permutexvar_ps((__m512i)codes, parts_[0]);
#elif defined(TW_ISA_avx2)
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(parts_[0], (__m256i)codes),
                            _mm256_permutevar8x32_ps(parts_[1], (__m256i)codes), (Vec)(codes << 28));
#elif defined(TW_ISA_neon)
    const uint8x16x4_t bytes{(uint8x16_t)parts_[0], (uint8x16_t)parts_[1], (uint8x16_t)parts_[2],
                             (uint8x16_t)parts_[3]};
    return (Vec)vqtbl4q_u8(bytes, (uint8x16_t)((codes & 15) * 0x04040404 + 0x03020100));
#else
    const float* values = reinterpret_cast<const float*>(parts_);
    return Vec{values[codes[0] & 15], values[codes[1] & 15], values[codes[2] & 15], values[codes[3] & 15]};
#endif
  }

 private:
  Vec parts_[16 / kLanes];
};

}  // namespace tw::TW_ISA
