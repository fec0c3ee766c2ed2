// The vector types. Operators, comparisons and ?: come from the compiler; the rest from an isa_*.h.
#pragma once

#include <cstring>

#include "_native/tensor.h"

namespace tw::TW_ISA {

#if defined(TW_ISA_avx512) || defined(TW_ISA_avx512bf16)
constexpr int kLanes = 16;
#elif defined(TW_ISA_avx2)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

typedef float Vec __attribute__((vector_size(kLanes * 4)));
typedef int32_t Ints __attribute__((vector_size(kLanes * 4)));  // also what a comparison gives
typedef uint32_t Bits __attribute__((vector_size(kLanes * 4)));

// How much of a vector a load or store touches.
struct Full {};
struct Streamed : Full {};  // stores bypass the cache; the address is aligned to the vector
struct Partial {
  int count;
};

template <class T> TW_INLINE T read_bytes(const void* source) {
  T value;
  std::memcpy(&value, source, sizeof value);
  return value;
}
template <class T> TW_INLINE void write_bytes(void* target, T value) { std::memcpy(target, &value, sizeof value); }

TW_INLINE Vec splat(float value) { return value - Vec{}; }

// Rounds to nearest even, leaving the bfloat16 in the upper half of each lane.
TW_INLINE Bits round_to_bfloat16(Vec value) {
  const Bits bits = (Bits)value;
  return (bits + 0x7fff + ((bits >> 16) & 1)) | (Bits)(value != value);
}

}  // namespace tw::TW_ISA
