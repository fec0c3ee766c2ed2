// Compiler vector extensions alone, for any other CPU.
#pragma once

#include "vector_types.h"

namespace tw::TW_ISA {

typedef uint16_t Shorts __attribute__((vector_size(kLanes * 2)));

TW_INLINE Bits load_shorts(const void* source) { return __builtin_convertvector(read_bytes<Shorts>(source), Bits); }
TW_INLINE void store_shorts(void* target, Bits bits) { write_bytes(target, __builtin_convertvector(bits, Shorts)); }

TW_INLINE Vec load(const float* source, Full = {}) { return read_bytes<Vec>(source); }
TW_INLINE Vec load(const BFloat16* source, Full = {}) { return (Vec)(load_shorts(source) << 16); }
TW_INLINE Vec load(const Half* source, Full = {}) {
  const Bits half = load_shorts(source);
  const Ints magnitude = (Ints)(half & 0x7fff);
  const Bits normal = ((Bits)magnitude << 13) + ((127 - 15) << 23);
  const Bits subnormal = (Bits)(__builtin_convertvector(magnitude, Vec) * 0x1p-24f);
  const Bits finite = magnitude < 0x400 ? subnormal : normal;
  return (Vec)((magnitude >= 0x7c00 ? normal | 0x7f800000 : finite) | (half & 0x8000) << 16);
}

TW_INLINE void store(float* target, Vec value, Full = {}) { write_bytes(target, value); }
TW_INLINE void store(BFloat16* target, Vec value, Full = {}) { store_shorts(target, round_to_bfloat16(value) >> 16); }
TW_INLINE void store(Half* target, Vec value, Full = {}) {
  const Bits bits = (Bits)value & 0x7fffffff;
  const Vec magnitude = (Vec)bits;
  const Bits normal = (bits - ((127 - 15) << 23) + 0xfff + ((bits >> 13) & 1)) >> 13;
  // Beside 0.5, float32's last place is float16's smallest step, so the addition does the rounding.
  const Bits subnormal = (Bits)(magnitude + 0.5f) - 0x3f000000;
  Bits half = magnitude < 0x1p-14f ? subnormal : normal;
  half = magnitude >= 65536.f ? Bits{} + 0x7c00 : half;
  half = value != value ? Bits{} + 0x7e00 : half;
  store_shorts(target, half | ((Bits)value >> 16 & 0x8000));
}

TW_INLINE void finish_streaming() {}

TW_INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
TW_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
TW_INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }
TW_INLINE Vec sqrt(Vec v) {
  return Vec{__builtin_sqrtf(v[0]), __builtin_sqrtf(v[1]), __builtin_sqrtf(v[2]), __builtin_sqrtf(v[3])};
}
TW_INLINE Vec swap_pairs(Vec v) { return Vec{v[1], v[0], v[3], v[2]}; }
TW_INLINE float reduce_sum(Vec v) { return (v[0] + v[2]) + (v[1] + v[3]); }
TW_INLINE float reduce_max(Vec v) {
  const Vec pairs = max(v, swap_pairs(v));
  return pairs[0] > pairs[2] ? pairs[0] : pairs[2];
}

}  // namespace tw::TW_ISA
