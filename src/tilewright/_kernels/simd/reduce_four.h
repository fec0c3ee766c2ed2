// The sums of four vectors' lanes, for little more than the price of one.
#pragma once

#include "shuffles.h"

namespace tw::TW_ISA {

typedef float FourSums __attribute__((vector_size(16)));

// Each vector's lanes are added in the same order, so no sum depends on its place among the four.
TW_INLINE FourSums reduce_four(const Vec (&vectors)[4]) {
  const auto merge = []<int Run>(Vec a, Vec b)
                         TW_LAMBDA { return interleave<Run, 4, false>(a, b) + interleave<Run, 4, true>(a, b); };
  const Vec first = merge.operator()<1>(vectors[0], vectors[1]), second = merge.operator()<1>(vectors[2], vectors[3]);
  const Vec all = merge.operator()<2>(first, second);
  return [&]<size_t... part>(std::index_sequence<part...>) TW_LAMBDA {
    return (__builtin_shufflevector(all, all, 4 * part, 4 * part + 1, 4 * part + 2, 4 * part + 3) + ...);
  }(std::make_index_sequence<kLanes / 4>{});
}

}  // namespace tw::TW_ISA
