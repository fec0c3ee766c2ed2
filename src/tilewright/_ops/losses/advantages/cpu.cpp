// Group advantages. A group is widened once, and the passes over it stay in cache.
#include <cmath>

#include "_ops/losses/staging.h"

namespace tw::TW_ISA::losses {
namespace {

// With `grad`, the result is the gradient of the rewards.
void group_advantages(Tensor rewards, Tensor mask, Tensor grad, Tensor result, float eps) {
  const Index width = rewards.size(-1), padded = round_up(width, kLanes);
  if (width == 0) return;
  parallel_for(rewards.rows(), 4 * padded, [&](Index begin, Index end) {
    WideRow group(width), weights(width), incoming(width);
    float *x = group.values(), *kept = weights.values(), *dy = incoming.values();
    for (Index i = 0; i < padded; ++i) kept[i] = i < width;
    const auto only_kept = [=](Index i, Vec value) TW_LAMBDA { return load(kept + i) != 0.f ? value : Vec{}; };
    const auto sum = [=](auto term) TW_LAMBDA {
      return sum_vectors(padded, [=](Vec total, Index i, auto) TW_LAMBDA { return total + only_kept(i, term(i)); });
    };
    const auto assign = [=](auto value) TW_LAMBDA {
      for (Index i = 0; i < padded; i += kLanes) store(x + i, only_kept(i, value(i)));
    };

    for (Index row = begin; row < end; ++row) {
      group.read(rewards, row);
      if (mask) weights.read(mask, row);
      const double count = std::max(sum([](Index) { return splat(1.f); }), 1.0);
      for (int turn = 0; turn < 2; ++turn) {  // the second takes out the rounding error of the first mean
        const float mean = sum([=](Index i) { return load(x + i); }) / count;
        assign([=](Index i) { return load(x + i) - mean; });
      }
      const float factor = 1 / std::sqrt(sum([=](Index i) { return load(x + i) * load(x + i); }) / count + eps);
      assign([=](Index i) { return load(x + i) * factor; });
      if (grad) {
        incoming.read(grad, row);
        const float mean_dy = sum([=](Index i) { return load(dy + i); }) / count;
        const float mean_dy_x = sum([=](Index i) { return load(dy + i) * load(x + i); }) / count;
        assign([=](Index i) { return (load(dy + i) - mean_dy - mean_dy_x * load(x + i)) * factor; });
      }
      group.write(result, row);
    }
  });
}

TW_EXPORT(group_advantages);

}  // namespace
}  // namespace tw::TW_ISA::losses
