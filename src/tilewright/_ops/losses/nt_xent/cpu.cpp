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

void nt_xent_forward(Tensor gram, Tensor inverse_lengths, Tensor labels, Tensor losses, Tensor summary, float scale) {
  const Pairs pairs(gram, inverse_lengths, labels, scale);
  const Index count = pairs.count, padded = round_up(count, kLanes);
  const float* classes = pairs.classes.data();
  parallel_for(count, count, [&](Index begin, Index end) {
    Buffer<float> scratch(padded);
    float* logits = scratch.data();
    for (Index row = begin; row < end; ++row) {
      pairs.read(row, logits);
      const float own = classes[row];
      Vec most = splat(std::numeric_limits<float>::lowest()), positive_logits{}, positives{};
      for_each_vector(count, [=, &most, &positive_logits, &positives](Index i, auto lanes) TW_LAMBDA {
        const Vec logit = load(logits + i);
        const Ints same = (load(classes + i, lanes) == own) & (logit != -kInfinity);
        most = max(logit, most), positive_logits += same ? logit : Vec{}, positives += same ? splat(1.f) : Vec{};
      });
      const float row_max = reduce_max(most), positive_count = reduce_sum(positives);
      const auto add = [=](Vec sum, Index i, auto) TW_LAMBDA { return sum + exp_bounded(load(logits + i) - row_max); };
      const double total = sum_vectors(padded, add);
      float* kept = summary.as<float>() + row;
      losses.as<float>()[row] =
          positive_count
              ? static_cast<float>(row_max - double{reduce_sum(positive_logits)} / positive_count + std::log(total))
              : 0.f;
      kept[0] = row_max, kept[count] = positive_count ? static_cast<float>(1 / total) : 0.f,
      kept[2 * count] = positive_count ? 1 / positive_count : 0.f;
    }
  });
}

void nt_xent_backward(Tensor grad, Tensor gram, Tensor inverse_lengths, Tensor labels, Tensor summary, Tensor dgram,
                      float scale, float factor) {
  const Pairs pairs(gram, inverse_lengths, labels, scale);
  const Index count = pairs.count;
  Buffer<float> weights(2 * count);
  const float *classes = pairs.classes.data(), *row_maxes = summary.as<float>(), *softmax_weights = weights.data(),
              *positive_weights = softmax_weights + count;
  for (Index i = 0; i < 2 * count; ++i) weights[i] = row_maxes[count + i] * grad.as<float>()[i % count] * factor;
  const bool streaming = prepare_output(dgram);
  parallel_for(count, count, [&](Index begin, Index end) {
    Buffer<float> scratch(round_up(count, kLanes));
    float* logits = scratch.data();
    for (Index row = begin; row < end; ++row) {
      pairs.read(row, logits);
      const float own = classes[row], row_max = row_maxes[row], softmax_weight = softmax_weights[row],
                  positive_weight = positive_weights[row];
      float* target = dgram.row<float>(row);
      for_each_vector(count, streaming, [=](Index i, auto lanes) TW_LAMBDA {
        const Vec logit = load(logits + i);
        const Ints same = (load(classes + i, lanes) == own) & (logit != -kInfinity);
        const Vec softmax_part = fma(exp(logit - load(row_maxes + i, lanes)), load(softmax_weights + i, lanes),
                                     exp(logit - row_max) * softmax_weight);
        store(target + i, same ? softmax_part - (load(positive_weights + i, lanes) + positive_weight) : softmax_part,
              lanes);
      });
    }
    finish_streaming();
  });
}

TW_EXPORT(nt_xent_forward);
TW_EXPORT(nt_xent_backward);

}  // namespace
}  // namespace tw::TW_ISA::losses
