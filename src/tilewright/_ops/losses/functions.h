// Functions that keep the losses accurate at both ends. gpu_functions.py and _kernels/gpu/math.py have them
// in Triton.
#pragma once

#include "_kernels/simd/kernel.h"

namespace tw::TW_ISA::losses {

constexpr float kLargest = std::numeric_limits<float>::max();
constexpr float kLog2 = 0.693147181f;

// log(1 + u) for u in [0, 1].
TW_INLINE Vec log1p_unit(Vec u) {
  return u * polynomial(u, 0.00536480831f, -0.030065731f, 0.0792044408f, -0.137537947f, 0.191536516f, -0.248571629f,
                        0.333213225f, -0.49999648f, 1.f);
}

TW_INLINE Vec relu(Vec x) { return max(Vec{}, x); }

// `weight * x`, and 0 for a weight of 0 whatever x is.
TW_INLINE Vec weighted(Vec weight, Vec x) { return weight == 0.f ? Vec{} : weight * x; }

// Otherwise 0.
TW_INLINE Vec nan_unless_finite(Vec x) { return x * 0.f; }

// sigmoid(x), sigmoid(-x), and softplus(±x) - relu(±x). None of them cancels.
struct Logistic {
  Vec above, below, tail;
};

TW_INLINE Logistic logistic(Vec x) {
  const Vec odds = exp_bounded(-abs(x)), larger = 1.f / (1.f + odds), smaller = odds * larger;
  return {x < 0.f ? smaller : larger, x < 0.f ? larger : smaller, log1p_unit(odds)};
}

}  // namespace tw::TW_ISA::losses
