// A mixture of experts, in the step. Each expert that was chosen is read once, for all of its rows.
#pragma once

#include <numeric>

#include "cpu_projections.h"

namespace tw::TW_ISA::decoding {

class Experts {
 public:
  void run(const Mixture& mixture, const Values& x, const Values& out, Products& products) {
    const Index experts = mixture.experts, top_k = mixture.top_k, count = x.rows * top_k;
    const std::optional<SharedExpert>& shared = mixture.shared;
    const Values projected = projected_.floats(x.rows, mixture.inputs.outputs());
    const auto logits = [&](Index row) { return projected.floats(row) + (shared ? 2 * shared->hidden : 0); };
    products.project(x, mixture.inputs, projected);
    if (shared) {
      const Values hidden = narrow_.values(x.dtype, x.rows, shared->hidden);
      gate(shared->activation, projected, hidden);
      products.project(hidden, shared->output, out);
    }
    choices_.resize(count);
    for_each_row(projected, [&](Index row) { choose(mixture, logits(row), experts, &choices_[row * top_k]); });
    sort(experts, top_k);

    const auto multiply = [&](const Values& inputs, bool gathers, const Matrix& stack) {
      const Values outputs = wide_.floats(count, stack.outputs);
      for (Index expert = 0; expert < experts; ++expert) {
        const Index first = starts_[expert], rows = starts_[expert + 1] - first;
        if (!rows) continue;
        products.add(gathers ? inputs : inputs.some(first, rows), gathers ? &tokens_[first] : nullptr, stack, expert,
                     outputs.some(first, rows), 0);
      }
      products.run();
      return outputs;
    };
    const Values hidden = narrow_.values(x.dtype, count, mixture.down.inputs);
    gate(kSilu, multiply(x, true, mixture.gate_up), hidden);
    const Values results = multiply(hidden, false, mixture.down);
    for_each_row(out, [&](Index row) {
      const Choice* own = &choices_[row * top_k];
      const Vec share = shared && shared->gated ? sigmoid(splat(logits(row)[experts])) : splat(1.f);
      for_each_vector(out.width,
                      [=, adds = shared.has_value(), target = out.floats(row)](Index i, auto lanes) TW_LAMBDA {
                        Vec sum = adds ? load(target + i, lanes) * share : Vec{};
                        for (Index j = 0; j < top_k; ++j)
                          sum = fma(load(results.floats(own[j].row) + i, lanes), splat(own[j].weight), sum);
                        store(target + i, sum, lanes);
                      });
    });
  }

 private:
  struct Choice {
    int32_t expert, row;  // its row among all the choices, once they are sorted by expert
    float weight;
  };

  // Of equals the first is chosen. A NaN makes every weight NaN, and the choices are still experts that exist.
  static void choose(const Mixture& mixture, const float* logits, Index experts, Choice* chosen) {
    const Index top_k = mixture.top_k;
    for (int32_t expert = 0; expert < experts; ++expert) {
      Index place = std::min<Index>(expert, top_k);
      for (; place > 0 && logits[expert] > chosen[place - 1].weight; --place) {
        if (place < top_k) chosen[place] = chosen[place - 1];
      }
      if (place < top_k) chosen[place] = {.expert = expert, .weight = logits[expert]};
    }
    const float largest = chosen[0].weight;
    const float all = sum_vectors(experts, [=](Vec sum, Index i, auto lanes) TW_LAMBDA {
      return sum + pad(exp(load(logits + i, lanes) - largest), lanes, 0.f);
    });
    float kept = 0;
    for (Index j = 0; j < top_k; ++j) kept += chosen[j].weight = exp(splat(chosen[j].weight - largest))[0] / all;
    for (Index j = 0; j < top_k && mixture.normalizes; ++j) chosen[j].weight /= kept;
  }

  void sort(Index experts, Index top_k) {
    starts_.assign(experts + 1, 0);
    for (const Choice& choice : choices_) ++starts_[choice.expert];
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    tokens_.resize(choices_.size());
    for (Index i = choices_.size(); i-- > 0;) tokens_[choices_[i].row = --starts_[choices_[i].expert]] = i / top_k;
  }

  std::vector<Choice> choices_;
  std::vector<int32_t> starts_, tokens_;  // each expert's first row; each row's token
  Room projected_, wide_, narrow_;
};

}  // namespace tw::TW_ISA::decoding
