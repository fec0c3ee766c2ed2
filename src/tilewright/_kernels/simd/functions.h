// Elementary functions on vectors. The polynomials are minimax fits; NaN in gives NaN out.
#pragma once

#include <limits>

#include "vec.h"

namespace tw::TW_ISA {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

// Coefficients from the highest power down.
template <class... Rest> TW_INLINE Vec polynomial(Vec x, float leading, Rest... rest) {
  Vec sum = splat(leading);
  ((sum = fma(sum, x, splat(rest))), ...);
  return sum;
}

// exp(x) for x <= 88.7, within 2 ulp. Exactly 0 below -87.7, which spares slow subnormal results.
TW_INLINE Vec exp_bounded(Vec x) {
  x = max(splat(-88.f), x);
  // Adding 1.5 * 2^23 rounds to an integer, which lands in the low bits with the exponent's bias already on it.
  constexpr float kRounder = 0x1.8p23f + 127;
  const Vec biased = fma(x, splat(1.44269504f), splat(kRounder)), power = biased - kRounder;
  const Vec rest = fma(power, splat(2.12194440e-4f), fma(power, splat(-0.693359375f), x));
  return polynomial(rest, 0.0082902927f, 0.0418981202f, 0.166676372f, 0.499991477f, 0.999999702f, 1.f) *
         (Vec)((Bits)biased << 23);
}

// Infinite above 88.37.
TW_INLINE Vec exp(Vec x) { return exp_bounded(min(splat(88.7f), x)); }

TW_INLINE Vec log(Vec x) {
  const Ints tiny = x < 0x1p-126f;
  const Ints shifted = (Ints)((Bits)(tiny ? x * 0x1p23f : x) - 0x3f3504f3);  // puts the mantissa in [√½, √2)
  const Vec power = __builtin_convertvector((shifted >> 23) - (tiny & 23), Vec);
  const Vec f = (Vec)((shifted & 0x7fffff) + 0x3f3504f3) - 1.f;
  const Vec series = polynomial(f, -0.0763455853f, 0.127616793f, -0.131602079f, 0.142017469f, -0.16623354f,
                                0.200012267f, -0.250008225f, 0.333333313f, -0.5f);
  const Vec result = fma(power, splat(0.693147181f), fma(series, f * f, f));
  const Vec special = x == 0.f ? splat(-kInfinity) : x < 0.f ? splat(kNaN) : x;
  return ((x > 0.f) & (x < kInfinity)) ? result : special;
}

TW_INLINE Vec sigmoid(Vec x) { return 1.f / (1.f + exp(-x)); }

TW_INLINE Vec tanh(Vec x) {
  const Vec square = x * x;
  const Vec near_zero = fma(
      x * square, polynomial(square, -0.00571699115f, 0.0206505414f, -0.0537434854f, 0.133314908f, -0.333332837f), x);
  return abs(x) < 0.625f ? near_zero : copy_sign(1.f - 2.f / (exp(2.f * abs(x)) + 1.f), x);
}

struct Normal {
  Vec cdf, density;
};

// The standard normal distribution. The lower tail is computed directly, so it does not cancel.
TW_INLINE Normal standard_normal(Vec x) {
  const Vec gaussian = exp_bounded(x * x * -0.5f), t = 1.f / fma(abs(x), splat(0.28f), splat(1.f));
  const Vec tail = gaussian * t *
                   polynomial(t, -0.000401602505f, -0.104681425f, 0.389409006f, -0.238585249f, 0.271209359f,
                              0.0663084164f, 0.116741464f);
  return {x < 0.f ? tail : 1.f - tail, gaussian * 0.398942280f};
}

}  // namespace tw::TW_ISA
