// Activations, each with its derivative.
#pragma once

#include "kernel.h"

namespace tw::TW_ISA {

struct Activated {
  Vec value, slope;
};

struct Silu {
  static TW_INLINE Activated at(Vec x) {
    const Vec s = sigmoid(x), value = x * s;
    return {value, fma(value, 1.f - s, s)};
  }
};

struct Gelu {
  static TW_INLINE Activated at(Vec x) {
    const Normal normal = standard_normal(x);
    return {x * normal.cdf, fma(x, normal.density, normal.cdf)};
  }
};

// ½(1 + tanh u) is sigmoid(2u), which cannot overflow.
struct GeluTanh {
  static TW_INLINE Activated at(Vec x) {
    constexpr float kLinear = 1.5957691216f, kCubic = kLinear * 0.044715f;
    const Vec square = x * x, s = sigmoid(x * fma(square, splat(kCubic), splat(kLinear))), value = x * s;
    return {value, fma(value * (1.f - s), fma(square, splat(3 * kCubic), splat(kLinear)), s)};
  }
};

}  // namespace tw::TW_ISA
