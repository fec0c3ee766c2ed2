// InfoNCE's scores. A query stays in L1 while its keys stream past: first the positive, then the negatives.
#include "_ops/losses/staging.h"

namespace tw::TW_ISA::losses {
namespace {

// Key k of query b, in a pair of tensors shaped like the positives and the negatives.
struct Key {
  const Tensor& tensor;
  Index row;

  Key(const Tensor& positive, const Tensor& negatives, Index keys, Index b, Index k)
      : tensor(k ? negatives : positive), row(k ? b * (keys - 1) + k - 1 : b) {}
};

void info_nce_scores(Tensor query, Tensor positive, Tensor negatives, Tensor scores, float scale) {
  const Index keys = scores.size(1), width = query.size(1);
  parallel_for(scores.numel(), width + 16, [&](Index begin, Index end) {
    WideRow query_row(width), key_row(width);
    const float *q = query_row.values(), *x = key_row.values();
    for (Index index = begin, b = begin / keys, k = begin % keys; index < end; ++index) {
      if (k == 0 || index == begin) query_row.read(query, b);
      const Key key(positive, negatives, keys, b, k);
      key_row.read(key.tensor, key.row);
      const auto step = [=](Vec sum, Index i, auto) TW_LAMBDA { return fma(load(q + i), load(x + i), sum); };
      scores.as<float>()[index] = sum_vectors(round_up(width, kLanes), step) * scale;
      if (++k == keys) k = 0, ++b;
    }
  });
}

void info_nce_scores_backward(Tensor grad, Tensor query, Tensor positive, Tensor negatives, Tensor dquery, Tensor dpositive,
                              Tensor dnegatives, float scale) {
  constexpr Index kRun = 64;  // keys added up apart from the total, which keeps a long sum accurate
  const Index keys = grad.size(1), width = query.size(1), padded = round_up(width, kLanes);
  const bool streaming = prepare_output(dnegatives);
  parallel_for(query.size(0), keys * width, [&](Index begin, Index end) {
    WideRow query_row(width), key_row(width), run_row(width), total_row(width);
    float *q = query_row.values(), *x = key_row.values(), *run = run_row.values(), *total = total_row.values();
    for (Index b = begin; b < end; ++b) {
      query_row.read(query, b);
      std::fill_n(total, padded, 0.f);
      for (Index first = 0; first < keys; first += kRun) {
        std::fill_n(run, padded, 0.f);
        for (Index k = first; k < std::min(keys, first + kRun); ++k) {
          const Key key(positive, negatives, keys, b, k), result(dpositive, dnegatives, keys, b, k);
          const Vec slope = splat(grad.as<float>()[b * keys + k] * scale);
          key_row.read(key.tensor, key.row);
          for (Index i = 0; i < padded; i += kLanes) {
            store(run + i, fma(slope, load(x + i), load(run + i)));
            store(x + i, slope * load(q + i));
          }
          if (result.tensor) key_row.write(result.tensor, result.row, streaming && k);
        }
        for (Index i = 0; i < padded; i += kLanes) store(total + i, load(total + i) + load(run + i));
      }
      total_row.write(dquery, b);
    }
    finish_streaming();
  });
}

TW_EXPORT(info_nce_scores);
TW_EXPORT(info_nce_scores_backward);

}  // namespace
}  // namespace tw::TW_ISA::losses
