// Intel's matrix unit (AMX). Its tiles are 16 rows of 64 bytes.
#pragma once

#if defined(TW_ISA_avx512bf16) && defined(__linux__)
#define TW_AMX
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "vec.h"

namespace tw::TW_ISA {

constexpr Index kAmxSide = 16;

#ifdef TW_AMX

// Linux lends a process the tile registers only when asked.
inline bool has_amx() {
  static const bool granted = [] {
    constexpr unsigned kTiles = 1u << 24, kBFloat16 = 1u << 22, kInt8 = 1u << 25, kAll = kTiles | kBFloat16 | kInt8;
    constexpr int kRequestPermission = 0x1023, kTileData = 18;
    unsigned a, b, c, features;
    return __get_cpuid_count(7, 0, &a, &b, &c, &features) && (features & kAll) == kAll &&
           syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  }();
  return granted;
}

// While it lives, this thread's tiles are configured: 0 to 3 for sums, 4 and 5 for a left operand, and 6 and 7 for a
// right one. One product takes `steps` steps of 32 bits along K.
struct AmxScope {
  AmxScope(uint8_t steps = kAmxSide) {
    const uint16_t left = 4 * steps;
    const struct alignas(64) {
      uint8_t palette[16];
      uint16_t row_bytes[16];
      uint8_t rows[16];
    } shapes{{1}, {64, 64, 64, 64, left, left, 64, 64}, {16, 16, 16, 16, 16, 16, steps, steps}};
    if (has_amx()) asm volatile("ldtilecfg %0" ::"m"(shapes));
  }
  ~AmxScope() {
    if (has_amx()) asm volatile("tilerelease");
  }
};

// Assembly, because GCC's intrinsics do not tell the compiler that they touch memory. A pitch counts 32-bit words.
template <int tile> TW_INLINE void load_tile(const void* source, Index pitch) {
  asm volatile("tileloadd (%0,%1,4), %%tmm%c2" ::"r"(source), "r"(pitch), "i"(tile) : "memory");
}
template <int tile> TW_INLINE void store_tile(void* target, Index pitch) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)" ::"r"(target), "r"(pitch), "i"(tile) : "memory");
}
template <int tile> TW_INLINE void zero_tile() { asm volatile("tilezero %%tmm%c0" ::"i"(tile)); }

// Of pairs of bfloat16.
template <int sums, int left, int right> TW_INLINE void add_tile_product() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(sums), "i"(left), "i"(right));
}
// Of signed bytes on the left, and unsigned ones on the right.
template <int sums, int left, int right> TW_INLINE void add_tile_byte_product() {
  asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(sums), "i"(left), "i"(right));
}

#else

constexpr bool has_amx() { return false; }
struct AmxScope {};

#endif

}  // namespace tw::TW_ISA
