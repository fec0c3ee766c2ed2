// InfoNCE. A query stays in L1 while its negatives stream past in runs, each of which is read again from the cache.
#include <cmath>

#include "_ops/losses/staging.h"

namespace tw::TW_ISA::losses {
namespace {

constexpr Index kRun = 64;

// What a run of negatives adds up to, relative to exp(peak).
struct Run {
  float peak, sum;
};

TW_INLINE float dot(const float* a, const float* b, Index padded) {
  return sum_vectors(padded, [=](Vec sum, Index i, auto) TW_LAMBDA { return fma(load(a + i), load(b + i), sum); });
}

TW_INLINE void add_scaled(float* sums, const float* values, float factor, Index padded) {
  for (Index i = 0; i < padded; i += kLanes) store(sums + i, fma(splat(factor), load(values + i), load(sums + i)));
}

// exp(scores - peak), and their sum.
float exponentiate(const float* scores, Index count, float peak, float* shares) {
  Vec sum{};
  for_each_vector(count, [=, &sum](Index i, auto lanes) TW_LAMBDA {
    const Vec share = pad(exp(load(scores + i, lanes) - peak), lanes, 0.f);
    store(shares + i, share), sum += share;
  });
  return reduce_sum(sum);
}

void info_nce_forward(Tensor query, Tensor positive, Tensor negatives, Tensor losses, Tensor scores, Tensor summary,
                      Tensor pull, float scale) {
  const Index batch = query.size(0), count = scores.size(1), width = query.size(1), padded = round_up(width, kLanes);
  const Index runs = ceil_div(count, kRun);
  Buffer<Run> parts(batch * runs);
  Buffer<float> pulls(pull ? batch * runs * padded : 0);
  parallel_for(batch * runs, kRun * (width + 16), [&](Index begin, Index end) {
    WideRow query_row(width);
    Buffer<float> keys(kRun * padded);
    const auto key = [&](Index k) { return keys.data() + k * padded; };
    for (Index task = begin; task < end; ++task) {
      const Index b = task / runs, first = b * count + task % runs * kRun,
                  length = std::min(kRun, (b + 1) * count - first);
      float *own = scores.as<float>() + first, peak = std::numeric_limits<float>::lowest(), shares[kRun];
      query_row.read(query, b);
      with_float_type(negatives.dtype, [&]<class T>(T) TW_LAMBDA {
        for (Index k = 0; k < length; ++k) {
          const T* source = negatives.as<T>() + b * negatives.stride(0) + (first - b * count + k) * negatives.stride(1);
          float* wide = key(k);
          for_each_vector(width, [=](Index i, auto lanes) TW_LAMBDA {
            prefetch_ahead(source + i), store(wide + i, load(source + i, lanes));
          });
          own[k] = dot(query_row.values(), wide, padded) * scale, peak = std::max(peak, own[k]);
        }
      });
      parts[task] = {peak, exponentiate(own, length, peak, shares)};
      if (!pull) continue;
      float* sums = pulls.data() + task * padded;
      std::fill_n(sums, padded, 0.f);
      for (Index k = 0; k < length; ++k) add_scaled(sums, key(k), shares[k], padded);
    }
  });

  parallel_for(batch, (runs + 2) * (width + 16), [&](Index begin, Index end) {
    WideRow query_row(width), positive_row(width), pull_row(width);
    for (Index b = begin; b < end; ++b) {
      query_row.read(query, b), positive_row.read(positive, b);
      const Run* own_parts = parts.data() + b * runs;
      const float own = dot(query_row.values(), positive_row.values(), padded) * scale;
      double peak = own, others = 0;
      for (Index run = 0; run < runs; ++run) peak = std::max<double>(peak, own_parts[run].peak);
      for (Index run = 0; run < runs; ++run) others += own_parts[run].sum * std::exp(own_parts[run].peak - peak);
      const double total = others + std::exp(own - peak);
      losses.as<float>()[b] = static_cast<float>(peak - own + std::log(total));
      float* kept = summary.row<float>(b);
      kept[0] = static_cast<float>(peak), kept[1] = static_cast<float>(1 / total),
      kept[2] = static_cast<float>(others / total);
      if (!pull) continue;
      std::fill_n(pull_row.values(), padded, 0.f);
      for (Index run = 0; run < runs; ++run) {
        const auto share = static_cast<float>(std::exp(own_parts[run].peak - peak) / total);
        add_scaled(pull_row.values(), pulls.data() + (b * runs + run) * padded, share, padded);
      }
      add_scaled(pull_row.values(), positive_row.values(), -kept[2], padded);
      pull_row.write(pull, b);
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

void info_nce_backward(Tensor grad, Tensor query, Tensor scores, Tensor summary, Tensor pull, Tensor dquery,
                       Tensor dpositive, Tensor dnegatives, float scale) {
  const Index count = dnegatives ? scores.size(1) : 0, width = query.size(1),
              runs = std::max<Index>(1, ceil_div(count, kRun));
  const bool streaming = prepare_output(dnegatives);
  parallel_for(query.size(0) * runs, (std::min(count, kRun) + 2) * width, [&](Index begin, Index end) {
    WideRow query_row(width), pull_row(width);
    for (Index task = begin; task < end; ++task) {
      const Index b = task / runs, first = task % runs * kRun, length = std::min(kRun, count - first);
      const float slope = grad.as<float>()[b] * scale, *kept = summary.row<float>(b), *q = query_row.values();
      float shares[kRun];
      query_row.read(query, b);
      exponentiate(scores.row<float>(b) + first, length, kept[0], shares);
      for (Index k = 0; k < length; ++k)
        write_scaled(dnegatives, b * count + first + k, q, shares[k] * kept[1] * slope, streaming);
      if (first) continue;
      write_scaled(dpositive, b, q, -kept[2] * slope);
      if (pull) pull_row.read(pull, b), write_scaled(dquery, b, pull_row.values(), slope);
    }
    finish_streaming();
  });
}

TW_EXPORT(info_nce_forward);
TW_EXPORT(info_nce_backward);

}  // namespace
}  // namespace tw::TW_ISA::losses
