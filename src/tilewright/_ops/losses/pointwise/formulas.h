// Each pointwise loss: its value, and its derivative in each operand. A pass computes only the part that it uses.
#pragma once

#include <array>

#include "_ops/losses/functions.h"

namespace tw::TW_ISA::losses::pointwise {

using Constants = std::array<float, 3>;

template <int kCount> struct Term {
  static constexpr int kOperands = kCount;
  Vec value;
  std::array<Vec, kCount> derivatives;
};

// For a function of x[0] - x[1].
TW_INLINE Term<2> of_error(Vec value, Vec derivative) { return {value, {derivative, -derivative}}; }

TW_INLINE Term<2> squared(const Vec* x, Constants constants) {
  const Vec error = x[0] - x[1], scaled = error * constants[0];
  return of_error(error * scaled, scaled + scaled);
}

TW_INLINE Term<2> absolute(const Vec* x, Constants) {
  const Vec error = x[0] - x[1];
  return of_error(abs(error), abs(error) > 0.f ? copy_sign(splat(1.f), error) : error);
}

TW_INLINE Term<2> log_cosh(const Vec* x, Constants) {
  const Vec error = x[0] - x[1], size = abs(error), square = error * error;
  const Vec series =
      polynomial(square, -0.000301434021f, 0.00179858837f, -0.00657219606f, 0.0221867609f, -0.0833309332f, 0.5f);
  const Vec far = size - kLog2 + log1p_unit(exp_bounded(-2.f * size));
  return of_error(size < 1.f ? square * series : far, tanh(error));
}

TW_INLINE Term<2> huber(const Vec* x, Constants constants) {
  const auto [delta, factor, _] = constants;
  const Vec error = x[0] - x[1], clamped = min(splat(delta), max(splat(-delta), error)), derivative = clamped * factor;
  return of_error(derivative * fma(clamped, splat(-0.5f), error), derivative);
}

TW_INLINE Term<2> binary(const Vec* x, Constants constants) {
  const auto [pos_weight, neg_weight, _] = constants;
  const Vec z = x[0], positive = pos_weight * x[1], negative = neg_weight * (1.f - x[1]);
  const auto [above, below, tail] = logistic(z);
  return {fma(positive + negative, tail, weighted(z < 0.f ? positive : negative, abs(z))),
          {negative * above - positive * below, pos_weight * (relu(-z) + tail) - neg_weight * (relu(z) + tail)}};
}

TW_INLINE Term<1> identity(const Vec* x, Constants) { return {x[0], {splat(1.f)}}; }

TW_INLINE Term<2> difference(const Vec* x, Constants) { return of_error(x[0] - x[1], splat(1.f)); }

// coef (exp(gap) - gap - 1), by its series near 0, where training keeps it.
TW_INLINE Term<1> kl_penalty(Vec gap, float coef) {
  if (coef == 0.f) return {Vec{}, {Vec{}}};
  const Vec series =
      gap * gap * polynomial(gap, 1 / 40320.f, 1 / 5040.f, 1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 0.5f);
  const Vec far = exp(gap) - 1.f;
  const Ints near = abs(gap) < 0.5f;
  return {coef * (near ? series : far - gap), {coef * (near ? series + gap : far)}};
}

// x: logp_new, logp_old, advantage, ref_logp, entropy.
TW_INLINE Term<5> ppo(const Vec* x, Constants constants) {
  const auto [epsilon, kl_coef, entropy_coef] = constants;
  const Vec ratio = exp(x[0] - x[1]), advantage = x[2];
  const Vec clipped_ratio = advantage < 0.f ? max(splat(1 - epsilon), ratio) : min(splat(1 + epsilon), ratio);
  const Vec surrogate = clipped_ratio * advantage, dsurrogate = abs(clipped_ratio - ratio) > 0.f ? Vec{} : surrogate;
  const Term<1> kl = kl_penalty(x[3] - x[0], kl_coef);
  return {kl.value - surrogate - entropy_coef * x[4],
          {-dsurrogate - kl.derivatives[0], dsurrogate, -clipped_ratio, kl.derivatives[0], splat(-entropy_coef)}};
}

// x: logp_new, logp_old, advantage, ref_logp.
TW_INLINE Term<4> cispo(const Vec* x, Constants constants) {
  const auto [cap, kl_coef, _] = constants;
  const Vec weight = min(splat(cap), exp(x[0] - x[1])), weighted_advantage = weight * x[2];
  const Term<1> kl = kl_penalty(x[3] - x[0], kl_coef);
  return {kl.value - weighted_advantage * x[0],
          {-weighted_advantage - kl.derivatives[0], Vec{}, -weight * x[0], kl.derivatives[0]}};
}

// Applies the template `Pass` to each formula, in the order of primitives.FORMULAS.
template <template <auto> class Pass>
constexpr std::array kFormulas{Pass<squared>::run,    Pass<absolute>::run, Pass<log_cosh>::run,
                               Pass<huber>::run,      Pass<binary>::run,   Pass<identity>::run,
                               Pass<difference>::run, Pass<ppo>::run,      Pass<cispo>::run};

}  // namespace tw::TW_ISA::losses::pointwise
