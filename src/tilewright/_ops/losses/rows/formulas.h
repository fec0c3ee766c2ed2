// The row losses; primitives.py explains the three parts. `terms` and `derivatives` run along a row, and `summary`
// across rows, one in each lane.
#pragma once

#include <array>

#include "_ops/losses/functions.h"

namespace tw::TW_ISA::losses::rows {

using Three = std::array<Vec, 3>;

struct RowSums {
  Three sums;
  Vec side;
  Vec row_max, label_logit;  // softmax: the largest logit but the label's, and the label's
  float constant;
};

struct RowSummary {
  Vec loss, side_derivative;
  Three saved;
};

template <int kOperandCount, int kSumCount, bool kIsSoftmax = false> struct RowLossFormula {
  static constexpr int kOperands = kOperandCount, kSums = kSumCount;
  static constexpr bool kSoftmax = kIsSoftmax;
  static constexpr bool kLight = !kIsSoftmax;  // so little arithmetic that staging would be much of the time
};

// 1 / x, and 0 for 0: the derivative of a norm at the origin.
TW_INLINE Vec inverse_or_zero(Vec x) { return x == 0.f ? Vec{} : 1.f / x; }

struct Z : RowLossFormula<1, 1, true> {
  static TW_INLINE Three terms(Three x, Vec, Vec row_max) { return {exp(x[0] - row_max)}; }
  static TW_INLINE RowSummary summary(const RowSums& row) {
    const Vec lse = row.row_max + log(row.sums[0]);
    return {lse * lse, Vec{}, {row.row_max, 2.f * lse / row.sums[0]}};
  }
  static TW_INLINE Three derivatives(Three x, Three saved, Ints) { return {exp(x[0] - saved[0]) * saved[1]}; }
};

// side: alpha. constant: gamma.
// In the log-odds against the target, nothing cancels and no power of 0 is divided by.
struct Focal : Z {
  static TW_INLINE RowSummary summary(const RowSums& row) {
    const Vec odds = row.row_max - row.label_logit + log(row.sums[0]), gamma = splat(row.constant);
    const auto [p_others, p_label, tail] = logistic(odds);
    const Vec nll = relu(odds) + tail, modulation = exp_bounded(-weighted(gamma, relu(-odds) + tail));
    // The log-odds have a limit for an infinite logit at the target, which would hide the overflow.
    const Vec derivative =
        row.side * modulation * (gamma * weighted(p_label, nll) + p_others) + nan_unless_finite(row.label_logit);
    const Vec loss = modulation * nll + nan_unless_finite(relu(row.label_logit));
    return {row.side * loss, loss, {row.row_max, derivative * inverse_or_zero(row.sums[0]), -derivative}};
  }
  static TW_INLINE Three derivatives(Three x, Three saved, Ints is_label) {
    return {is_label ? saved[2] : Z::derivatives(x, saved, is_label)[0]};
  }
};

struct PlainSum : RowLossFormula<2, 1> {
  static constexpr bool kLight = false;
  static TW_INLINE RowSummary summary(const RowSums& row) { return {row.sums[0], Vec{}, Three{}}; }
};

// x: log p, q.
struct KL : PlainSum {
  static constexpr float kFloor = 1e-12f;
  // Finite for a p of 0, so that 0 log 0 is 0 while a q that is not finite still shows.
  static TW_INLINE Vec log_ratio(Three x) { return max(splat(-kLargest), x[0]) - log(max(splat(kFloor), x[1])); }
  static TW_INLINE Three terms(Three x, Vec, Vec) { return {exp(x[0]) * log_ratio(x)}; }
  static TW_INLINE Three derivatives(Three x, Three, Ints) {
    const Vec p = exp(x[0]);
    return {p * (log_ratio(x) + 1.f), x[1] < kFloor ? Vec{} : -p / x[1]};
  }
};

// x: p, q.
struct JS : PlainSum {
  // Half of log(p / m) and of log(q / m). The larger ratio is 2 minus the smaller, so its logarithm is cheap.
  static TW_INLINE Three half_logs(Three x) {
    const Ints p_smaller = x[0] < x[1];
    const Vec smaller = p_smaller ? x[0] : x[1], ratio = smaller == 0.f ? Vec{} : (smaller + smaller) / (x[0] + x[1]);
    const Vec low = ratio == 0.f ? Vec{} : 0.5f * log(ratio), high = 0.5f * log1p_unit(1.f - ratio);
    return {x[0] == 0.f ? Vec{} : p_smaller ? low : high, p_smaller ? high : low};
  }
  static TW_INLINE Three terms(Three x, Vec, Vec) {
    const Three logs = half_logs(x);
    return {fma(x[0], logs[0], x[1] * logs[1])};
  }
  static TW_INLINE Three derivatives(Three x, Three, Ints) {
    const Three logs = half_logs(x);
    const Vec overflow = nan_unless_finite(x[0] + x[1]);
    return {logs[0] + overflow, logs[1] + overflow};
  }
};

// x: x1, x2. side: the target. constant: the margin.
struct Cosine : RowLossFormula<2, 3> {
  static TW_INLINE Three terms(Three x, Vec, Vec) { return {x[0] * x[1], x[0] * x[0], x[1] * x[1]}; }
  static TW_INLINE RowSummary summary(const RowSums& row) {
    const Vec first = row.sums[1] + 1e-12f, second = row.sums[2] + 1e-12f;
    const Vec inverse = 1.f / (sqrt(first) * sqrt(second)), cosine = row.sums[0] * inverse,
              excess = cosine - row.constant;
    const Vec sign = row.side == 1.f ? splat(-1.f) : ((row.side == -1.f) & ~(excess < 0.f)) ? splat(1.f) : Vec{};
    const Vec loss = sign < 0.f ? 1.f - cosine : weighted(sign, excess);
    return {loss, Vec{}, {sign * inverse, -sign * cosine / first, -sign * cosine / second}};
  }
  static TW_INLINE Three derivatives(Three x, Three saved, Ints) {
    return {fma(saved[0], x[1], saved[1] * x[0]), fma(saved[0], x[0], saved[2] * x[1])};
  }
};

// x: x1, x2. side: the target. constant: the margin.
struct Contrastive : RowLossFormula<2, 1> {
  static TW_INLINE Three terms(Three x, Vec, Vec) { return {(x[0] - x[1]) * (x[0] - x[1])}; }
  static TW_INLINE RowSummary summary(const RowSums& row) {
    const Vec square = row.sums[0], distance = sqrt(square), gap = relu(row.constant - distance),
              unlike = 1.f - row.side;
    const Vec derivative = 2.f * (row.side - unlike * gap * inverse_or_zero(distance));
    return {row.side * square + unlike * gap * gap, square - gap * gap, {derivative}};
  }
  static TW_INLINE Three derivatives(Three x, Three saved, Ints) {
    return {saved[0] * (x[0] - x[1]), saved[0] * (x[1] - x[0])};
  }
};

// x: anchor, positive, negative. constant: the margin.
struct Triplet : RowLossFormula<3, 2> {
  static TW_INLINE Three terms(Three x, Vec, Vec) {
    return {(x[0] - x[1]) * (x[0] - x[1]), (x[0] - x[2]) * (x[0] - x[2])};
  }
  static TW_INLINE RowSummary summary(const RowSums& row) {
    const Vec near = sqrt(row.sums[0]), far = sqrt(row.sums[1]), excess = near - far + row.constant;
    return {relu(excess),
            Vec{},
            {excess < 0.f ? Vec{} : inverse_or_zero(near), excess < 0.f ? Vec{} : inverse_or_zero(far)}};
  }
  static TW_INLINE Three derivatives(Three x, Three saved, Ints) {
    const Vec dnear = saved[0] * (x[0] - x[1]), dfar = saved[1] * (x[0] - x[2]);
    return {dnear - dfar, -dnear, dfar};
  }
};

// x: the score. side: the divergence.
struct Implicit : RowLossFormula<1, 1> {
  static TW_INLINE Three terms(Three x, Vec, Vec) { return {x[0] * x[0]}; }
  static TW_INLINE RowSummary summary(const RowSums& row) {
    return {0.5f * row.sums[0] + row.side, splat(1.f), Three{}};
  }
  static TW_INLINE Three derivatives(Three x, Three, Ints) { return {x[0]}; }
};

// x: score, clean, noisy. side: sigma.
struct Denoising : RowLossFormula<3, 2> {
  static TW_INLINE Three terms(Three x, Vec sigma, Vec) {
    const Vec shift = (x[2] - x[1]) / (sigma * sigma), error = x[0] + shift;
    return {error * error, error * shift};
  }
  static TW_INLINE RowSummary summary(const RowSums& row) {
    return {0.5f * row.sums[0], -2.f * row.sums[1] / row.side, {1.f / (row.side * row.side)}};
  }
  static TW_INLINE Three derivatives(Three x, Three saved, Ints) {
    const Vec error = fma(x[2] - x[1], saved[0], x[0]);
    return {error, -error * saved[0], error * saved[0]};
  }
};

// Applies the template `Pass` to each formula, in the order of primitives.FORMULAS.
template <template <class> class Pass>
constexpr std::array kFormulas{Pass<Z>::run,       Pass<Focal>::run,    Pass<KL>::run,
                               Pass<JS>::run,      Pass<Cosine>::run,   Pass<Contrastive>::run,
                               Pass<Triplet>::run, Pass<Implicit>::run, Pass<Denoising>::run};

}  // namespace tw::TW_ISA::losses::rows
