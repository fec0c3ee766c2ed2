// Loops over runs whose elements are all treated alike, so that they may be taken in any order.
#pragma once

#include "_kernels/simd/kernel.h"

namespace tw::TW_ISA::norms {

// Two sums over the same terms. Moments use them for d and d², and backward for g and g · normalised x.
struct Pair {
  Vec plain, weighted;
};
struct Sums {
  double plain = 0, weighted = 0;
  TW_INLINE void operator+=(const Sums& other) { plain += other.plain, weighted += other.weighted; }
};

// Adds a and a · b for the term {a, b}.
TW_INLINE void accumulate(Pair& sums, Pair term) {
  sums = {sums.plain + term.plain, fma(term.plain, term.weighted, sums.weighted)};
}

// An address `elements` further on, to prefetch; it may lie past the tensor's end.
template <class T> TW_INLINE const T* beyond(const T* position, Index elements) {
  return reinterpret_cast<const T*>(reinterpret_cast<uintptr_t>(position) + elements * sizeof(T));
}

// 2 · kLanes elements as two vectors.
template <class T> TW_INLINE Vec load_half(const T* source, int half) { return load(source + half * kLanes); }
template <class T> TW_INLINE void store_halves(T* target, Vec first, Vec second, auto whole) {
  store(target, first, whole), store(target + kLanes, second, whole);
}

#ifndef TW_ISA_avx512bf16
// Taken as the even and the odd ones, bfloat16 elements widen and narrow with no shuffle.
TW_INLINE Vec load_half(const BFloat16* source, int half) {
  return (Vec)(half ? read_bytes<Bits>(source) & 0xffff0000 : read_bytes<Bits>(source) << 16);
}
TW_INLINE void store_halves(BFloat16* target, Vec first, Vec second, auto whole) {
  const Bits packed = round_to_bfloat16(first) >> 16 | (round_to_bfloat16(second) & 0xffff0000);
  store(reinterpret_cast<float*>(target), (Vec)packed, whole);
}
#endif

// Sums term(a vector from each source) over `count` elements. Short float32 runs add up in double.
template <class Term, class... X> TW_INLINE Sums sum_run(Index count, Term term, const X*... sources) {
  Sums total;
  for (Index i = 0; i < count;) {
    const Index stop = std::min(count, i + 128 * kLanes);
    Pair first{}, second{};
    for (; i + 2 * kLanes <= stop; i += 2 * kLanes) {
      (prefetch_ahead(sources + i), ...);
      accumulate(first, term(load_half(sources + i, 0)...)), accumulate(second, term(load_half(sources + i, 1)...));
    }
    for (; i < stop; i += kLanes) {
      // A last vector is loaded whole where the run allows, and the lanes that are not its own are dropped.
      const Index from = std::max<Index>(std::min(i, count - kLanes), 0);
      const auto [a, b] =
          term((count < kLanes ? load(sources, Partial{static_cast<int>(count)}) : load(sources + from))...);
      const Ints own =
          (lane_numbers() >= static_cast<int>(i - from)) & (lane_numbers() < static_cast<int>(stop - from));
      accumulate(first, {own ? a : Vec{}, own ? b : Vec{}});
    }
    total += {reduce_sum(first.plain + second.plain), reduce_sum(first.weighted + second.weighted)};
  }
  return total;
}

// target = map(a vector from each source), while prefetching `ahead` elements on. The target is none of the sources.
template <class Y, class Map, class... X>
TW_INLINE void map_run(Y* target, Index count, [[maybe_unused]] bool streaming, Index ahead, Map map,
                       const X*... sources) {
  if (count < kLanes) {
    const Partial lanes{static_cast<int>(count)};
    return store(target, map(load(sources, lanes)...), lanes);
  }
  Index i = 0;
  const auto sweep = [&](auto whole) TW_LAMBDA {
    for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
      (prefetch_ahead(beyond(sources + i, ahead)), ...);
      store_halves(target + i, map(load_half(sources + i, 0)...), map(load_half(sources + i, 1)...), whole);
    }
  };
#if defined(TW_ISA_avx2) || defined(TW_MASKED_ACCESS)
  if (streaming) sweep(Streamed{});
#endif
  sweep(Full{});
  for (; i < count; i += kLanes) {
    const Index from = std::min(i, count - kLanes);
    store(target + from, map(load(sources + from)...));
  }
}

}  // namespace tw::TW_ISA::norms
