// The load-balancing loss. Each run of tokens has its own sums and counts, whatever the thread count.
#include "_ops/losses/staging.h"

namespace tw::TW_ISA::losses {
namespace {

constexpr Index kRun = 128;

// The first of the largest. A NaN makes the loss NaN through its sum, so any index will do for one.
Index most_probable(const float* probs, Index experts) {
  Vec best = splat(-kInfinity), where{};
  for (Index i = 0; i < experts; i += kLanes) {
    const Vec value = pad(load(probs + i), Partial{static_cast<int>(std::min<Index>(experts - i, kLanes))}, -kInfinity);
    where = value > best ? (Vec)(lane_numbers() + static_cast<int>(i)) : where;
    best = value > best ? value : best;
  }
  const Ints index = (Ints)where, first = best == reduce_max(best) ? index : Ints{} + static_cast<int>(experts - 1);
  int least = first[0];
  for (int lane = 1; lane < kLanes; ++lane) least = std::min(least, first[lane]);
  return least;
}

void load_balance_loss(Tensor probs, Tensor assignment, Tensor losses, Tensor dprobs) {
  const Index batch = losses.numel(), tokens = probs.size(-2), experts = probs.size(-1);
  const Index runs = ceil_div(tokens, kRun), pitch = round_up(experts, kLanes);
  const int64_t* chosen = assignment.as<int64_t>();
  for (Index token = 0; assignment && token < batch * tokens; ++token) {
    const long long expert = chosen[token], last = experts - 1;
    if (expert < 0 || expert > last)
      fail_index("load_balance_loss: assignment must be between 0 and %lld; got %lld", last, expert);
  }
  Buffer<float> partials(batch * runs * 2 * pitch);
  parallel_for(batch * runs, kRun * pitch, [&](Index begin, Index end) {
    WideRow row(experts);
    for (Index run = begin; run < end; ++run) {
      float *sums = &partials[run * 2 * pitch], *counts = sums + pitch;
      std::fill_n(sums, 2 * pitch, 0.f);
      const Index first = run % runs * kRun, offset = run / runs * tokens;
      for (Index token = offset + first; token < offset + std::min(tokens, first + kRun); ++token) {
        row.read_at(probs, token * experts);
        const float* values = row.values();
        for (Index i = 0; i < pitch; i += kLanes) store(sums + i, load(sums + i) + load(values + i));
        counts[assignment ? chosen[token] : most_probable(values, experts)] += 1;
      }
    }
  });

  const double scale = experts / std::max(1.0, static_cast<double>(tokens) * tokens);
  Buffer<double> totals(2 * pitch);
  for (Index b = 0; b < batch; ++b) {
    std::fill_n(totals.data(), 2 * pitch, 0.0);
    for (Index run = b * runs; run < (b + 1) * runs; ++run) {
      for (Index i = 0; i < 2 * pitch; ++i) totals[i] += partials[run * 2 * pitch + i];
    }
    double loss = 0;
    for (Index expert = 0; expert < experts; ++expert) {
      const double dprob = scale * totals[pitch + expert];
      dprobs.as<float>()[b * experts + expert] = dprob;
      loss += dprob * totals[expert];
    }
    losses.as<float>()[b] = loss;
  }
}

TW_EXPORT(load_balance_loss);

}  // namespace
}  // namespace tw::TW_ISA::losses
