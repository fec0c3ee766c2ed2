// Lays out the operands of a matrix product. K is the axis that is summed over, and MN is the other: the left
// operand's rows or the right one's columns. A factor is the 32 bits that one lane multiplies in one step.
#pragma once

#include <type_traits>

#include "loops.h"
#include "shuffles.h"

namespace tw::TW_ISA {

// Two neighbours along K, the first in the low half.
struct BFloat16Pair {
  uint32_t bits;
};

// The fastest factor for elements of type T. Any T may also be packed as float.
#ifdef TW_ISA_avx512bf16
template <class T> using Factor = std::conditional_t<std::is_same_v<T, BFloat16>, BFloat16Pair, float>;
#else
template <class T> using Factor = float;
#endif

template <class F> constexpr int kDepthPerStep = std::is_same_v<F, BFloat16Pair> ? 2 : 1;
template <class F> TW_INLINE constexpr Index steps_for(Index size_k) { return ceil_div(size_k, kDepthPerStep<F>); }

// The factors from one panel to the next. A width that is no multiple of a vector leaves room for the last store.
template <int Width> TW_INLINE constexpr Index panel_size(Index steps) {
  return steps * Width + (Width % kLanes ? kLanes : 0);
}

// A vector of factors along K, where `size_k` elements are left.
template <class F, class T> TW_INLINE Vec load_along(const T* source, Index size_k) {
#ifdef TW_ISA_avx512bf16
  if constexpr (kDepthPerStep<F> == 2)
    return (Vec)_mm512_maskz_loadu_epi16(size_k < 32 ? (1u << size_k) - 1 : ~0u, source);
#endif
  return load_up_to(source, size_k);
}

// The pairs of two vectors that hold bfloat16 values exactly.
TW_INLINE Vec pair_up(Vec first, Vec second) { return (Vec)((Bits)first >> 16 | (Bits)second); }

// One dense row as factors, with zeros up to a whole vector of them.
template <class F, class T> TW_INLINE void pack_row(const T* source, Index size_k, F* target) {
  constexpr int kStride = kLanes * kDepthPerStep<F>;
  Index k = 0;
#pragma GCC unroll 2
  for (; k + kStride <= size_k; k += kStride, target += kLanes) write_bytes(target, load_along<F>(source + k, kStride));
  if (k < size_k) write_bytes(target, load_along<F>(source + k, size_k - k));
}

// panels[mn / Width][step][mn % Width] = the operand's element (mn, k), and zeros up to a whole panel. Each panel takes
// panel_size<Width>(steps_for<F>(size_k)) factors.
//
// This is for an MN-major operand, whose element (0, k) is at `at_k(k)`. With `whole_k`, it fills only `size_k` of
// panels that are that deep. `spare_mn` more elements may be read after the last, which saves a partial load where a
// panel is narrower than a vector.
template <int Width, class F, class AtK>
void pack_panels_across(AtK at_k, Index size_mn, Index size_k, F* panels, Index whole_k = 0, Index spare_mn = 0) {
  constexpr int kPaddedWidth = round_up(Width, kLanes), kAhead = 8;
  const Index size = panel_size<Width>(steps_for<F>(std::max(size_k, whole_k)));
  for (Index k = 0; k < size_k; k += kDepthPerStep<F>, panels += Width) {
    const bool paired = kDepthPerStep<F> == 2 && k + 1 < size_k;
    const auto *first = at_k(k), *second = paired ? at_k(k + 1) : first;
    const auto* later = at_k(std::min(k + kAhead, size_k - 1));
    const auto copy = [=](Index mn, Index count, F* target) TW_LAMBDA {
      __builtin_prefetch(later + mn);
      Vec factors = load_up_to(first + mn, count);
      if constexpr (kDepthPerStep<F> == 2) factors = pair_up(factors, paired ? load_up_to(second + mn, count) : Vec{});
      write_bytes(target, factors);
    };
    F* target = panels;
    Index mn = 0;
    for (; mn + kPaddedWidth <= size_mn + std::min<Index>(spare_mn, kPaddedWidth - Width);
         mn += Width, target += size) {
#pragma GCC unroll 4
      for (int i = 0; i < Width; i += kLanes) copy(mn + i, kLanes, target + i);
    }
    for (; mn < size_mn; mn += Width, target += size) {
      for (int i = 0; i < Width; i += kLanes) copy(mn + i, size_mn - mn - i, target + i);
    }
  }
}

// The same for a K-major operand. The width is a multiple of kLanes.
template <int Width, class F, class T>
void pack_panels_along(const T* source, Index stride, Index size_mn, Index size_k, F* panels) {
  static_assert(Width % kLanes == 0);
  constexpr int kStride = kLanes * kDepthPerStep<F>;
  const Index steps = steps_for<F>(size_k);
  for (Index mn = 0; mn < round_up(size_mn, Width); mn += kLanes) {
    F* target = panels + mn / Width * Width * steps + mn % Width;
    Index k = 0;
    for (; mn + kLanes <= size_mn && k + kStride <= size_k; k += kStride, target += kLanes * Width) {
      Vec vectors[kLanes];
      const T* from = source + mn * stride + k;
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i, from += stride) {
        __builtin_prefetch(from + kLanes * stride, 0, 2);
        vectors[i] = load_along<F>(from, kStride);
      }
      transpose(vectors);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) write_bytes(target + i * Width, vectors[i]);
    }
    for (; k < size_k; k += kStride, target += kLanes * Width) {
      Vec vectors[kLanes];
      for (int i = 0; i < kLanes; ++i) {
        vectors[i] = mn + i < size_mn ? load_along<F>(source + (mn + i) * stride + k, size_k - k) : Vec{};
      }
      transpose(vectors);
      for (int i = 0; i < std::min<Index>(kLanes, steps_for<F>(size_k - k)); ++i)
        write_bytes(target + i * Width, vectors[i]);
    }
  }
}

}  // namespace tw::TW_ISA
