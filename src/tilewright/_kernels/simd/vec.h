// One vector interface over every instruction set. Loads widen to float32 and stores round once.
// max(a, b) and min(a, b) keep a NaN in b; what they do with one in a depends on the CPU.
#pragma once

#if defined(TW_ISA_avx512) || defined(TW_ISA_avx512bf16)
#include "isa_avx512.h"
#define TW_MASKED_ACCESS
#elif defined(TW_ISA_avx2)
#include "isa_avx2.h"
#elif defined(TW_ISA_neon)
#include "isa_neon.h"
#else
#include "isa_portable.h"
#endif

#include "_native/host.h"

namespace tw::TW_ISA {

#ifndef TW_MASKED_ACCESS
// Lanes past the end read as zero. Out of line: a row has one tail, and inlined tails swell every loop.
template <class T> __attribute__((noinline)) Vec load(const T* source, Partial lanes) {
  T padded[kLanes] = {};
  std::memcpy(padded, source, lanes.count * sizeof(T));
  return load(static_cast<const T*>(padded), Full{});
}
template <class T> __attribute__((noinline)) void store(T* target, Vec value, Partial lanes) {
  T padded[kLanes];
  store(static_cast<T*>(padded), value, Full{});
  std::memcpy(target, padded, lanes.count * sizeof(T));
}
#endif

// The first `count` elements, which may be more than a vector holds, or none; zeros after them.
template <class T> TW_INLINE Vec load_up_to(const T* source, Index count) {
  return count >= kLanes ? load(source) : count > 0 ? load(source, Partial{static_cast<int>(count)}) : Vec{};
}

template <class T> TW_INLINE void store_up_to(T* target, Vec value, Index count) {
  if (count >= kLanes) store(target, value);
  else if (count > 0) store(target, value, Partial{static_cast<int>(count)});
}

TW_INLINE int lane_count(Full) { return kLanes; }
TW_INLINE int lane_count(Partial lanes) { return lanes.count; }

TW_INLINE Ints lane_numbers() {
  Ints numbers{};
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// `value` in the lanes that exist and `padding` in the rest.
TW_INLINE Vec pad(Vec value, Full, float) { return value; }
TW_INLINE Vec pad(Vec value, Partial lanes, float padding) {
  return lane_numbers() < lanes.count ? value : splat(padding);
}

TW_INLINE Vec to_floats(Ints values) { return __builtin_convertvector(values, Vec); }
TW_INLINE Vec abs(Vec value) { return (Vec)((Bits)value & 0x7fffffff); }
TW_INLINE Vec copy_sign(Vec magnitude, Vec sign) { return (Vec)((Bits)abs(magnitude) | ((Bits)sign & 0x80000000)); }

template <class T> TW_INLINE float load_one(const T* source) { return load(source, Partial{1})[0]; }
template <class T> TW_INLINE void store_one(T* target, float value) { store(target, splat(value), Partial{1}); }

// Calls body(T{}) with the C++ type of a floating dtype.
template <class Body> TW_INLINE void with_float_type(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::f32: return body(float{});
    case DType::f16: return body(Half{});
    case DType::bf16: return body(BFloat16{});
    default: fail_value("a CPU kernel got a dtype that is not float32, float16 or bfloat16");
  }
}

}  // namespace tw::TW_ISA
