// Moving codes between vector lanes, bytes and packed bit streams.
#pragma once

#include "_kernels/simd/kernel.h"
#include "_kernels/simd/shuffles.h"

namespace tw::TW_ISA {

constexpr int kVectorBytes = kLanes * 4;

typedef uint8_t Bytes __attribute__((vector_size(kVectorBytes)));
typedef uint16_t Words __attribute__((vector_size(kVectorBytes)));
typedef uint8_t Bytes16 __attribute__((vector_size(16)));
typedef uint32_t Bits16 __attribute__((vector_size(16)));

// The low byte of every lane, in order.
TW_INLINE Bytes low_bytes(Bits a, Bits b, Bits c, Bits d) {
#if defined(TW_ISA_avx2)
  const __m256i first = _mm256_packus_epi32((__m256i)(a & 0xff), (__m256i)(b & 0xff));
  const __m256i second = _mm256_packus_epi32((__m256i)(c & 0xff), (__m256i)(d & 0xff));
  return (Bytes)_mm256_permutevar8x32_epi32(_mm256_packus_epi16(first, second),
                                            _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
#elif defined(TW_MASKED_ACCESS)
  const __m512i first = _mm512_packus_epi32((__m512i)(a & 0xff), (__m512i)(b & 0xff));
  const __m512i second = _mm512_packus_epi32((__m512i)(c & 0xff), (__m512i)(d & 0xff));
  const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
  return (Bytes)_mm512_permutexvar_epi32(order, _mm512_packus_epi16(first, second));
#else
  return alternate<0>((Bytes)alternate<0>((Words)a, (Words)b), (Bytes)alternate<0>((Words)c, (Words)d));
#endif
}

// A byte to each lane.
TW_INLINE Bits load_bytes(const uint8_t* source) {
#if defined(TW_ISA_avx2)
  return (Bits)_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(source)));
#elif defined(TW_MASKED_ACCESS)
  return (Bits)_mm512_cvtepu8_epi32(read_bytes<__m128i>(source));
#elif defined(TW_ISA_neon)
  return (Bits)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(read_bytes<uint32_t>(source)))));
#else
  return Bits{source[0], source[1], source[2], source[3]};
#endif
}

TW_INLINE Ints load_bytes(const int8_t* source) {
#if defined(TW_ISA_avx2)
  return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(source)));
#elif defined(TW_MASKED_ACCESS)
  return (Ints)_mm512_cvtepi8_epi32(read_bytes<__m128i>(source));
#elif defined(TW_ISA_neon)
  return (Ints)vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(read_bytes<uint32_t>(source)))));
#else
  return Ints{source[0], source[1], source[2], source[3]};
#endif
}

// Packs `count` codes of 4 or 6 bits, one to a byte, into a stream. Both buffers need two vectors to spare.
inline void pack_codes(const uint8_t* codes, Index count, int bits, uint8_t* stream) {
  if (bits == 4) {
    for (Index i = 0; i < count; i += 2 * kVectorBytes) {
      const Words a = read_bytes<Words>(codes + i), b = read_bytes<Words>(codes + i + kVectorBytes);
      write_bytes(stream + i / 2, alternate<0>((Bytes)(a | a >> 4), (Bytes)(b | b >> 4)));
    }
    return;
  }
  for (Index i = 0; i < count; i += 16, stream += 12) {
    const Bits16 fours = read_bytes<Bits16>(codes + i), pairs = (fours & 0x003f003f) | (fours >> 2 & 0x0fc00fc0);
    const Bytes16 groups = (Bytes16)((pairs & 0xfff) | (pairs >> 4 & 0xfff000));
    write_bytes(stream, __builtin_shufflevector(groups, groups, 0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, 3, 7, 11, 15));
  }
}

// Stores two vectors. AVX-512's own bfloat16 conversion would flush subnormals, and so differ from other devices.
template <class T> TW_INLINE void store_pair(T* target, Vec a, Vec b) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    write_bytes(target, alternate<1>((Words)round_to_bfloat16(a), (Words)round_to_bfloat16(b)));
  } else {
    store(target, a);
    store(target + kLanes, b);
  }
}

}  // namespace tw::TW_ISA
