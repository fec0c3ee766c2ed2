// Lays out the operands of a matrix product. The depth is the axis that is summed over, and a line is a row of the
// left operand or a column of the right one. A factor is the 32 bits that one lane multiplies in one step.
#pragma once

#include <type_traits>
#include <utility>

#include "loops.h"

namespace tw::TW_ISA {

// Two neighbours along the depth, the first in the low half.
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
template <class F> TW_INLINE constexpr Index steps_for(Index depth) { return ceil_div(depth, kDepthPerStep<F>); }

// The factors from one panel to the next. A width that is no multiple of a vector leaves room for the last store.
template <int Width> TW_INLINE constexpr Index panel_size(Index steps) {
  return steps * Width + (Width % kLanes ? kLanes : 0);
}

// The first `count` elements, which may be more than a vector holds, or none; zeros after them.
template <class T> TW_INLINE Vec load_up_to(const T* source, Index count) {
  return count >= kLanes ? load(source) : count > 0 ? load(source, Partial{static_cast<int>(count)}) : Vec{};
}

// A vector of factors along a line that has `depth` elements left.
template <class F, class T> TW_INLINE Vec load_along(const T* source, Index depth) {
#ifdef TW_ISA_avx512bf16
  if constexpr (kDepthPerStep<F> == 2)
    return (Vec)_mm512_maskz_loadu_epi16(depth < 32 ? (1u << depth) - 1 : ~0u, source);
#endif
  return load_up_to(source, depth);
}

// The pairs of two vectors that hold bfloat16 values exactly.
TW_INLINE Vec pair_up(Vec first, Vec second) { return (Vec)((Bits)first >> 16 | (Bits)second); }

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

// Transposes 4×4 squares within 128 bits, where shuffles are cheapest, and then swaps the squares.
template <int Run = 1> TW_INLINE void transpose(Vec (&square)[kLanes]) {
  constexpr int kSpan = std::max(4, 2 * Run);
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if (i & Run) continue;
    const Vec a = square[i], b = square[i + Run];
    square[i] = interleave<Run, kSpan, false>(a, b);
    square[i + Run] = interleave<Run, kSpan, true>(a, b);
  }
  if constexpr (Run == 2) {
#pragma GCC unroll 4
    for (int i = 0; i < kLanes; i += 4) std::swap(square[i + 1], square[i + 2]);
  }
  if constexpr (2 * Run < kLanes) transpose<2 * Run>(square);
}

// One dense line as factors, with zeros up to a whole vector of them.
template <class F, class T> TW_INLINE void pack_row(const T* source, Index depth, F* target) {
  constexpr int kStride = kLanes * kDepthPerStep<F>;
  Index k = 0;
#pragma GCC unroll 2
  for (; k + kStride <= depth; k += kStride, target += kLanes) write_bytes(target, load_along<F>(source + k, kStride));
  if (k < depth) write_bytes(target, load_along<F>(source + k, depth - k));
}

// pack_panels for lines that are neighbours in memory. `at_depth(k)` is the address of the first line's element k.
template <int Width, class F, class AtDepth>
void pack_panels_across(AtDepth at_depth, Index lines, Index depth, F* panels) {
  constexpr int kReach = round_up(Width, kLanes), kAhead = 8;
  const Index size = panel_size<Width>(steps_for<F>(depth));
  for (Index k = 0; k < depth; k += kDepthPerStep<F>, panels += Width) {
    const bool paired = kDepthPerStep<F> == 2 && k + 1 < depth;
    const auto *first = at_depth(k), *second = paired ? at_depth(k + 1) : first;
    const auto* later = at_depth(std::min(k + kAhead, depth - 1));
    const auto copy = [=](Index line, Index count, F* target) TW_LAMBDA {
      __builtin_prefetch(later + line);
      Vec factors = load_up_to(first + line, count);
      if constexpr (kDepthPerStep<F> == 2)
        factors = pair_up(factors, paired ? load_up_to(second + line, count) : Vec{});
      write_bytes(target, factors);
    };
    F* target = panels;
    Index line = 0;
    for (; line + kReach <= lines; line += Width, target += size) {
#pragma GCC unroll 4
      for (int i = 0; i < Width; i += kLanes) copy(line + i, kLanes, target + i);
    }
    for (; line < lines; line += Width, target += size) {
      for (int i = 0; i < Width; i += kLanes) copy(line + i, lines - line - i, target + i);
    }
  }
}

// pack_panels for lines that are each dense. The width is a multiple of kLanes.
template <int Width, class F, class T>
void pack_panels_along(const T* source, Index stride, Index lines, Index depth, F* panels) {
  static_assert(Width % kLanes == 0);
  constexpr int kStride = kLanes * kDepthPerStep<F>;
  const Index steps = steps_for<F>(depth);
  for (Index line = 0; line < round_up(lines, Width); line += kLanes) {
    F* target = panels + line / Width * Width * steps + line % Width;
    Index k = 0;
    for (; line + kLanes <= lines && k + kStride <= depth; k += kStride, target += kLanes * Width) {
      Vec square[kLanes];
      const T* from = source + line * stride + k;
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i, from += stride) {
        __builtin_prefetch(from + kLanes * stride, 0, 2);
        square[i] = load_along<F>(from, kStride);
      }
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) write_bytes(target + i * Width, square[i]);
    }
    for (; k < depth; k += kStride, target += kLanes * Width) {
      Vec square[kLanes];
      for (int i = 0; i < kLanes; ++i) {
        square[i] = line + i < lines ? load_along<F>(source + (line + i) * stride + k, depth - k) : Vec{};
      }
      transpose(square);
      for (int i = 0; i < std::min<Index>(kLanes, steps_for<F>(depth - k)); ++i)
        write_bytes(target + i * Width, square[i]);
    }
  }
}

// panels[line / Width][step][line % Width] = source[line · line_stride + k · depth_stride], and zeros up to a whole
// panel; each takes panel_size<Width>(steps_for<F>(depth)) factors. One of the strides is 1, or its axis has one
// element.
template <int Width, class F, class T>
void pack_panels(const T* source, Index line_stride, Index depth_stride, Index lines, Index depth, F* panels) {
  if (line_stride != 1 && lines > 1) return pack_panels_along<Width>(source, line_stride, lines, depth, panels);
  pack_panels_across<Width>([=](Index k) { return source + k * depth_stride; }, lines, depth, panels);
}

}  // namespace tw::TW_ISA
