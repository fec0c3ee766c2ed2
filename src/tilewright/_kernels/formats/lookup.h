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

#ifndef TW_ISA_portable

// Each 16 bytes of the result are chosen from the same 16 of `table`, by indices below 16.
TW_INLINE Bytes shuffle_bytes(Bytes table, Bytes indices) {
#if defined(TW_MASKED_ACCESS)
  return (Bytes)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
#elif defined(TW_ISA_avx2)
  return (Bytes)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
#else
  return (Bytes)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
#endif
}

// entry(0) to entry(15), in each 16 bytes.
template <class Entry> TW_INLINE Bytes byte_table(Entry entry) {
  uint8_t bytes[kVectorBytes];
  for (int i = 0; i < 16; ++i) bytes[i] = entry(i);
  for (int i = 16; i < kVectorBytes; i += 16) std::memcpy(bytes + i, bytes, 16);
  return read_bytes<Bytes>(bytes);
}

TW_INLINE Vec permute(Vec values, Ints lanes) {
#if defined(TW_MASKED_ACCESS)
  return _mm512_permutexvar_ps((__m512i)lanes, values);
#elif defined(TW_ISA_avx2)
  return _mm256_permutevar8x32_ps(values, (__m256i)lanes);
#else
  return (Vec)shuffle_bytes((Bytes)values, (Bytes)(lanes * 0x04040404 + 0x03020100));
#endif
}

#endif

}  // namespace tw::TW_ISA
