// NT-Xent's two passes over the rows' products.
#include <cmath>

#include "_ops/losses/staging.h"

namespace tw::TW_ISA::losses {
namespace {

struct Pairs {
  const float *gram, *inverse_lengths;
  Index count;
  float scale;
  Buffer<float> classes;  // each row's label, renumbered so that a float holds it

  Pairs(const Tensor& products, const Tensor& lengths, const Tensor& labels, float scale)
      : gram(products.as<float>()),
        inverse_lengths(lengths.as<float>()),
        count(labels.numel()),
        scale(scale),
        classes(count) {
    const int64_t* given = labels.as<int64_t>();
    Buffer<int64_t> sorted(count);
    int64_t *first = sorted.data(), *end = std::copy_n(given, count, first);
    std::sort(first, end);
    for (Index i = 0; i < count; ++i) classes[i] = static_cast<float>(std::lower_bound(first, end, given[i]) - first);
  }

  // One row's logits, with -inf on the diagonal and up to a whole vector.
  void read(Index row, float* logits) const {
    const float *products = gram + row * count, *others = inverse_lengths, own = inverse_lengths[row], factor = scale;
    for_each_vector(count, [=](Index i, auto lanes) TW_LAMBDA {
      prefetch_ahead(products + i);
      store(logits + i, pad(load(products + i, lanes) * (load(others + i, lanes) * own) * factor, lanes, -kInfinity));
    });
    logits[row] = -kInfinity;
  }
};

void nt_xent_rows(Tensor gram, Tensor inverse_lengths, Tensor labels, Tensor losses, Tensor summary, float scale) {
  const Pairs pairs(gram, inverse_lengths, labels, scale);
  const Index count = pairs.count, padded = round_up(count, kLanes);
  const float* classes = pairs.classes.data();
  parallel_for(count, count, [&](Index begin, Index end) {
    Buffer<float> scratch(padded);
    float* logits = scratch.data();
    for (Index row = begin; row < end; ++row) {
      pairs.read(row, logits);
      const float own = classes[row];
      Vec most = splat(std::numeric_limits<float>::lowest()), picked{}, partners{};
      for_each_vector(count, [=, &most, &picked, &partners](Index i, auto lanes) TW_LAMBDA {
        const Vec logit = load(logits + i);
        const Ints same = (load(classes + i, lanes) == own) & (logit != -kInfinity);
        most = max(logit, most), picked += same ? logit : Vec{}, partners += same ? splat(1.f) : Vec{};
      });
      const float peak = reduce_max(most), number = reduce_sum(partners);
      const auto add = [=](Vec sum, Index i, auto) TW_LAMBDA { return sum + exp_bounded(load(logits + i) - peak); };
      const double total = sum_vectors(padded, add);
      float* kept = summary.as<float>() + row;
      losses.as<float>()[row] =
          number ? static_cast<float>(peak - double{reduce_sum(picked)} / number + std::log(total)) : 0.f;
      kept[0] = peak, kept[count] = number ? static_cast<float>(1 / total) : 0.f,
      kept[2 * count] = number ? 1 / number : 0.f;
    }
  });
}

void nt_xent_slopes(Tensor grad, Tensor gram, Tensor inverse_lengths, Tensor labels, Tensor summary, Tensor slopes,
                    float scale, float factor) {
  const Pairs pairs(gram, inverse_lengths, labels, scale);
  const Index count = pairs.count;
  Buffer<float> weights(2 * count);
  const float *classes = pairs.classes.data(), *peaks = summary.as<float>(), *pushes = weights.data(),
              *pulls = pushes + count;
  for (Index i = 0; i < 2 * count; ++i) weights[i] = peaks[count + i] * grad.as<float>()[i % count] * factor;
  const bool streaming = prepare_output(slopes);
  parallel_for(count, count, [&](Index begin, Index end) {
    Buffer<float> scratch(round_up(count, kLanes));
    float* logits = scratch.data();
    for (Index row = begin; row < end; ++row) {
      pairs.read(row, logits);
      const float own = classes[row], peak = peaks[row], push = pushes[row], pull = pulls[row];
      float* target = slopes.row<float>(row);
      for_each_vector(count, streaming, [=](Index i, auto lanes) TW_LAMBDA {
        const Vec logit = load(logits + i);
        const Ints same = (load(classes + i, lanes) == own) & (logit != -kInfinity);
        const Vec apart = fma(exp(logit - load(peaks + i, lanes)), load(pushes + i, lanes), exp(logit - peak) * push);
        store(target + i, same ? apart - (load(pulls + i, lanes) + pull) : apart, lanes);
      });
    }
    finish_streaming();
  });
}

TW_EXPORT(nt_xent_rows);
TW_EXPORT(nt_xent_slopes);

}  // namespace
}  // namespace tw::TW_ISA::losses
