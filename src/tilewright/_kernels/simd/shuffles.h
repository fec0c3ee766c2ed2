// Moving values between lanes.
#pragma once

#include <algorithm>
#include <utility>

#include "vec.h"

namespace tw::TW_ISA {

template <class Source, size_t... lane>
TW_INLINE Vec shuffle(Vec a, Vec b, Source source, std::index_sequence<lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Source{}(lane)...);
#else
  return __builtin_shuffle(a, b, Ints{source(lane)...});
#endif
}

// Interleaves runs of `Run` lanes from the low or high half of each `Span` lanes of a and b.
template <int Run, int Span, bool kHigh> TW_INLINE Vec interleave(Vec a, Vec b) {
  constexpr auto source = [](int lane) constexpr {
    const int run = lane % Span / Run;
    return run % 2 * kLanes + lane / Span * Span + kHigh * Span / 2 + run / 2 * Run + lane % Run;
  };
  return shuffle(a, b, source, std::make_index_sequence<kLanes>{});
}

// Transposes 4×4 subtiles within 128 bits, where shuffles are cheapest, and then swaps the subtiles.
template <int Run = 1> TW_INLINE void transpose(Vec (&vectors)[kLanes]) {
  constexpr int kSpan = std::max(4, 2 * Run);
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if (i & Run) continue;
    const Vec a = vectors[i], b = vectors[i + Run];
    vectors[i] = interleave<Run, kSpan, false>(a, b);
    vectors[i + Run] = interleave<Run, kSpan, true>(a, b);
  }
  if constexpr (Run == 2) {
#pragma GCC unroll 4
    for (int i = 0; i < kLanes; i += 4) std::swap(vectors[i + 1], vectors[i + 2]);
  }
  if constexpr (2 * Run < kLanes) transpose<2 * Run>(vectors);
}

// Lanes kFirst, kFirst + 2 and so on, of a followed by b.
template <int kFirst, class V> TW_INLINE V alternate(V a, V b) {
  return [&]<size_t... lanes>(std::index_sequence<lanes...>) TW_LAMBDA {
    return __builtin_shufflevector(a, b, (2 * lanes + kFirst)...);
  }(std::make_index_sequence<sizeof(V) / sizeof(a[0])>{});
}

struct EvenAndOdd {
  Vec even, odd;
};

// Each lane takes two neighbouring elements.
template <class T> TW_INLINE EvenAndOdd load_pairs(const T* source, auto lanes) {
  const int count = 2 * lane_count(lanes);
  const Vec low = load_up_to(source, count), high = load_up_to(source + kLanes, count - kLanes);
  return {alternate<0>(low, high), alternate<1>(low, high)};
}

template <class T> TW_INLINE void store_pairs(T* target, Vec even, Vec odd, auto lanes) {
  const int count = 2 * lane_count(lanes);
  store_up_to(target, interleave<1, kLanes, false>(even, odd), count);
  store_up_to(target + kLanes, interleave<1, kLanes, true>(even, odd), count - kLanes);
}

}  // namespace tw::TW_ISA
