// InfoNCE. A query stays in L1 while its negatives stream past in runs, each of which is read again from the cache.
#include <cmath>

#include "_ops/losses/staging.h"

namespace tw::TW_ISA::losses {
namespace {

constexpr Index kRun = 64;

// What a run of negatives adds up to, relative to exp(max_score).
struct RunSum {
  float max_score, sum;
};

// A query's row of `summary`.
struct QuerySummary {
  float max_score, inverse_total, negatives_probability;
};

QuerySummary* summaries(const Tensor& summary) { return reinterpret_cast<QuerySummary*>(summary.as<float>()); }

TW_INLINE float dot(const float* a, const float* b, Index padded) {
  return sum_vectors(padded, [=](Vec sum, Index i, auto) TW_LAMBDA { return fma(load(a + i), load(b + i), sum); });
}

TW_INLINE void add_scaled(float* sums, const float* values, float factor, Index padded) {
  for (Index i = 0; i < padded; i += kLanes) store(sums + i, fma(splat(factor), load(values + i), load(sums + i)));
}

// exp(scores - max_score), and their sum.
float exponentiate(const float* scores, Index count, float max_score, float* exps) {
  Vec sum{};
  for_each_vector(count, [=, &sum](Index i, auto lanes) TW_LAMBDA {
    const Vec value = pad(exp(load(scores + i, lanes) - max_score), lanes, 0.f);
    store(exps + i, value), sum += value;
  });
  return reduce_sum(sum);
}

void info_nce_forward(Tensor query, Tensor positive, Tensor negatives, Tensor losses, Tensor scores, Tensor summary,
                      Tensor unscaled_dquery, float scale) {
  const Index batch = query.size(0), count = scores.size(1), width = query.size(1), padded = round_up(width, kLanes);
  const Index runs = ceil_div(count, kRun);
  Buffer<RunSum> run_sums(batch * runs);
  Buffer<float> key_sums(unscaled_dquery ? batch * runs * padded : 0);
  parallel_for(batch * runs, kRun * (width + 16), [&](Index begin, Index end) {
    WideRow query_row(width);
    Buffer<float> keys(kRun * padded);
    const auto key = [&](Index k) { return keys.data() + k * padded; };
    for (Index task = begin; task < end; ++task) {
      const Index b = task / runs, first = b * count + task % runs * kRun,
                  length = std::min(kRun, (b + 1) * count - first);
      float *run_scores = scores.as<float>() + first, max_score = std::numeric_limits<float>::lowest(), exps[kRun];
      query_row.read(query, b);
      with_float_type(negatives.dtype, [&]<class T>(T) TW_LAMBDA {
        for (Index k = 0; k < length; ++k) {
          const T* source = negatives.as<T>() + b * negatives.stride(0) + (first - b * count + k) * negatives.stride(1);
          float* wide = key(k);
          for_each_vector(width, [=](Index i, auto lanes) TW_LAMBDA {
            prefetch_ahead(source + i), store(wide + i, load(source + i, lanes));
          });
          run_scores[k] = dot(query_row.values(), wide, padded) * scale, max_score = std::max(max_score, run_scores[k]);
        }
      });
      run_sums[task] = {max_score, exponentiate(run_scores, length, max_score, exps)};
      if (!unscaled_dquery) continue;
      float* sums = key_sums.data() + task * padded;
      std::fill_n(sums, padded, 0.f);
      for (Index k = 0; k < length; ++k) add_scaled(sums, key(k), exps[k], padded);
    }
  });

  parallel_for(batch, (runs + 2) * (width + 16), [&](Index begin, Index end) {
    WideRow query_row(width), positive_row(width), dquery_row(width);
    for (Index b = begin; b < end; ++b) {
      query_row.read(query, b), positive_row.read(positive, b);
      const RunSum* query_runs = run_sums.data() + b * runs;
      const float positive_score = dot(query_row.values(), positive_row.values(), padded) * scale;
      double max_score = positive_score, others = 0;
      for (Index run = 0; run < runs; ++run) max_score = std::max<double>(max_score, query_runs[run].max_score);
      for (Index run = 0; run < runs; ++run)
        others += query_runs[run].sum * std::exp(query_runs[run].max_score - max_score);
      const double total = others + std::exp(positive_score - max_score);
      losses.as<float>()[b] = static_cast<float>(max_score - positive_score + std::log(total));
      const auto negatives_probability = static_cast<float>(others / total);
      summaries(summary)[b] = {static_cast<float>(max_score), static_cast<float>(1 / total), negatives_probability};
      if (!unscaled_dquery) continue;
      std::fill_n(dquery_row.values(), padded, 0.f);
      for (Index run = 0; run < runs; ++run) {
        const auto weight = static_cast<float>(std::exp(query_runs[run].max_score - max_score) / total);
        add_scaled(dquery_row.values(), key_sums.data() + (b * runs + run) * padded, weight, padded);
      }
      add_scaled(dquery_row.values(), positive_row.values(), -negatives_probability, padded);
      dquery_row.write(unscaled_dquery, b);
    }
  });
}

void write_scaled(const Tensor& target, Index row, const float* values, float factor, bool streaming = false) {
  with_float_type(target.dtype, [&]<class T>(T) TW_LAMBDA {
    T* out = target.as<T>() + row * target.size(-1);
    for_each_vector(target.size(-1), streaming,
                    [=](Index i, auto lanes) TW_LAMBDA { store(out + i, load(values + i) * factor, lanes); });
  });
}

void info_nce_backward(Tensor grad, Tensor query, Tensor scores, Tensor summary, Tensor unscaled_dquery, Tensor dquery,
                       Tensor dpositive, Tensor dnegatives, float scale) {
  const Index count = dnegatives ? scores.size(1) : 0, width = query.size(1),
              runs = std::max<Index>(1, ceil_div(count, kRun));
  const bool streaming = prepare_output(dnegatives);
  parallel_for(query.size(0) * runs, (std::min(count, kRun) + 2) * width, [&](Index begin, Index end) {
    WideRow query_row(width), dquery_row(width);
    for (Index task = begin; task < end; ++task) {
      const Index b = task / runs, first = task % runs * kRun, length = std::min(kRun, count - first);
      const float factor = grad.as<float>()[b] * scale, *q = query_row.values();
      const auto [max_score, inverse_total, negatives_probability] = summaries(summary)[b];
      float exps[kRun];
      query_row.read(query, b);
      exponentiate(scores.row<float>(b) + first, length, max_score, exps);
      for (Index k = 0; k < length; ++k)
        write_scaled(dnegatives, b * count + first + k, q, exps[k] * inverse_total * factor, streaming);
      if (first) continue;
      write_scaled(dpositive, b, q, -negatives_probability * factor);
      if (unscaled_dquery) dquery_row.read(unscaled_dquery, b), write_scaled(dquery, b, dquery_row.values(), factor);
    }
    finish_streaming();
  });
}

TW_EXPORT(info_nce_forward);
TW_EXPORT(info_nce_backward);

}  // namespace
}  // namespace tw::TW_ISA::losses
