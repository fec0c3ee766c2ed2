// Dot products of bytes: each 32-bit lane takes four weights and four signed activations.
#pragma once

#if defined(TW_ISA_avx2)
#include <cpuid.h>
#elif defined(TW_ISA_neon) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "vec.h"

namespace tw::TW_ISA {

// x86's instructions take unsigned weights, so signed ones have this added. Arm's take signed ones.
#ifdef TW_ISA_neon
constexpr int kByteBias = 0;
#else
constexpr int kByteBias = 128;
#endif

#if defined(TW_ISA_avx2) || defined(TW_MASKED_ACCESS)
#ifndef TW_ISA_avx512bf16
#define TW_PAIRED_DOTS
#endif

constexpr const char* kFusedDotsName = "VNNI";

// Whether to use add_byte_dots. Below its best instruction set a CPU does without, so that it can test both ways.
inline bool has_fused_dots() {
#if defined(TW_ISA_avx512bf16)
  return __builtin_cpu_supports("avx512vnni");
#elif defined(TW_ISA_avx512)
  return __builtin_cpu_supports("avx512vnni") && !__builtin_cpu_supports("avx512bf16");
#else
  static const bool has_avx_vnni = [] {
    unsigned features, b, c, d;
    return __get_cpuid_count(7, 1, &features, &b, &c, &d) && (features & 1u << 4);
  }();
  return has_avx_vnni && !__builtin_cpu_supports("avx512f");
#endif
}

// Assembly, so that the compiler uses the extension nowhere else.
TW_INLINE Ints add_byte_dots(Ints sums, Bits weights, Bits activations) {
#ifdef TW_MASKED_ACCESS
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(activations));
#else
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(activations));
#endif
  return sums;
}

// Without VNNI, pairs of products are added in 16 bits, where they must fit.
typedef int16_t PairSums __attribute__((vector_size(kLanes * 4)));

#ifdef TW_MASKED_ACCESS
TW_INLINE PairSums pair_sums(Bits weights, Bits activations) {
  return (PairSums)_mm512_maddubs_epi16((__m512i)weights, (__m512i)activations);
}
TW_INLINE Ints add_pairs(PairSums sums, int16_t factor) {
  return (Ints)_mm512_madd_epi16((__m512i)sums, _mm512_set1_epi16(factor));
}
#else
TW_INLINE PairSums pair_sums(Bits weights, Bits activations) {
  return (PairSums)_mm256_maddubs_epi16((__m256i)weights, (__m256i)activations);
}
TW_INLINE Ints add_pairs(PairSums sums, int16_t factor) {
  return (Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(factor));
}
#endif

#elif defined(TW_ISA_neon)

constexpr const char* kFusedDotsName = "NEON's dot products";

inline bool has_fused_dots() {
#if defined(__ARM_FEATURE_DOTPROD)
  return true;
#elif defined(__linux__)
  static const bool found = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  return found;
#else
  return false;
#endif
}

TW_INLINE Ints add_byte_dots(Ints sums, Bits weights, Bits activations) {
#ifdef __ARM_FEATURE_DOTPROD
  return (Ints)vdotq_s32((int32x4_t)sums, (int8x16_t)weights, (int8x16_t)activations);
#else
  asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(weights), "w"(activations));
  return sums;
#endif
}

#endif

}  // namespace tw::TW_ISA
