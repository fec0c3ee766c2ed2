// Cross-entropy over rows of logits z. With a_c the weight that the target puts on class c, and A their sum:
//   loss = Σ a_c (logsumexp - z_c) + z_loss · logsumexp²      d loss / d z_c = softmax_c (A + 2 z_loss logsumexp) - a_c
#include <cmath>

#include "_kernels/simd/kernel.h"

namespace tw::TW_ISA {
namespace {

struct Statistics {
  float largest, log_sum, softmax_factor, row_weight;
};

struct Metrics {
  float log_sum_sq_probs, mean_logit, is_top1;
};

struct Formula {
  Index ignore_index;
  float smoothing, z_loss, softcap, logit_scale;
};

// The a_c of one row at a time: `hard_weight` at class `index`, plus `soft_weights` on every class if that is not null.
class Target {
 public:
  Target(const Tensor& indices, const Tensor& probabilities, const Tensor& weight, Index classes,
         const Formula& formula)
      : indices_(indices),
        probabilities_(probabilities),
        weights_(weight.as<float>()),
        classes_(classes),
        formula_(formula),
        buffer_(probabilities || formula.smoothing ? classes : 0),
        soft_weights(buffer_.data()) {
    if (soft_weights && !probabilities) fill([](Index, auto) TW_LAMBDA { return Vec{}; });
  }

  // False for an ignored row.
  bool move_to(Index row) {
    if (probabilities_) {
      with_float_type(probabilities_.dtype, [&]<class P>(P) {
        fill([source = probabilities_.row<P>(row)](Index i, auto lanes) TW_LAMBDA { return load(source + i, lanes); });
      });
      return true;
    }
    index = indices_.as<Index>()[row];
    if (index == formula_.ignore_index) return false;
    if (index < 0 || index >= classes_)
      fail_index("cross_entropy: target %ld is out of range", static_cast<long>(index));
    row_weight = weights_ ? weights_[index] : 1.f;
    hard_weight = row_weight * (1 - formula_.smoothing);
    return true;
  }

 private:
  void fill(auto probability) {
    const float kept = 1 - formula_.smoothing, even = formula_.smoothing / classes_;
    soft_mass = sum_vectors(classes_, [=, this](Vec sum, Index i, auto lanes) TW_LAMBDA {
      Vec target_weight = pad(probability(i, lanes) * kept + even, lanes, 0.f);
      if (weights_) target_weight *= load(weights_ + i, lanes);
      store(soft_weights + i, target_weight, lanes);
      return sum + target_weight;
    });
  }

  const Tensor &indices_, &probabilities_;
  const float* weights_;
  Index classes_;
  Formula formula_;
  Buffer<float> buffer_;

 public:
  float* soft_weights;
  double soft_mass = 0;
  Index index = -1;
  float hard_weight = 0, row_weight = 1;
};

// A row of logits as the loss sees them: scaled, and capped if kCapped.
template <class T, bool kCapped> struct Logits {
  const T* data;
  float scale, softcap;

  struct Point {
    Vec z, slope;
  };
  TW_INLINE Point at(Index i, auto lanes) const {
    if constexpr (!kCapped) return {load(data + i, lanes) * scale, splat(scale)};
    const Vec squashed = tanh(load(data + i, lanes) * (scale / softcap));
    return {squashed * softcap, (1.f - squashed * squashed) * scale};
  }

  // The map to z rises, so the largest z is that of the largest stored value.
  float largest(Index classes) const {
    const float stored = reduce_max(fold_vectors(
        0, classes, splat(-kInfinity),
        [this](Vec top, Index i, auto lanes) TW_LAMBDA {
          prefetch_ahead(data + i);
          return max(top, pad(load(data + i, lanes), lanes, -kInfinity));
        },
        [](Vec a, Vec b) { return max(a, b); }));
    return Logits<float, kCapped>{&stored, scale, softcap}.at(0, Partial{1}).z[0];
  }
};

// With gap = z - largest: the sums of exp(gap), of gap exp(gap), of exp(gap)² and of z.
struct Moments {
  double sum = 0, gaps = 0, squares = 0, logits = 0;
};

// `sum` has the bits that sum_vectors gives it, so asking for an entropy does not change the loss.
template <class Row> Moments moments_of(Row row, Row next, Index classes, float largest) {
  constexpr Index kRun = 128 * kLanes;
  Moments total;
  for (Index begin = 0; begin < classes; begin += kRun) {
    Vec gaps{}, squares{}, logits{};
    total.sum += sum_vectors(std::min(kRun, classes - begin), [&](Vec sum, Index i, auto lanes) TW_LAMBDA {
      __builtin_prefetch(next.data + begin + i, 0, 2);
      const Vec z = row.at(begin + i, lanes).z;
      const Vec gap = max(splat(-1e30f), pad(z - largest, lanes, 0.f));  // so that 0 log 0 is 0
      const Vec term = pad(exp_bounded(gap), lanes, 0.f);
      gaps = fma(term, gap, gaps);
      squares = fma(term, term, squares);
      logits += pad(z, lanes, 0.f);
      return sum + term;
    });
    total.gaps += reduce_sum(gaps);
    total.squares += reduce_sum(squares);
    total.logits += reduce_sum(logits);
  }
  return total;
}

template <class Row>
Statistics measure(Row row, Row next, Index classes, const Target& target, float z_loss, float* loss, float* entropy,
                   Metrics* metrics) {
  const float largest = row.largest(classes);
  const auto below = [=](Index i, auto lanes) TW_LAMBDA { return row.at(i, lanes).z - largest; };
  const auto add_term = [=](Vec total, Index i, auto lanes) TW_LAMBDA {
    __builtin_prefetch(next.data + i, 0, 2);  // this pass computes; let memory work meanwhile
    return total + pad(exp_bounded(below(i, lanes)), lanes, 0.f);
  };
  const Moments moments = entropy ? moments_of(row, next, classes, largest) : Moments{sum_vectors(classes, add_term)};
  const double log_sum = std::log(moments.sum), log_sum_exp = largest + log_sum,
               mass = target.hard_weight + target.soft_mass;

  double total = mass * log_sum + z_loss * log_sum_exp * log_sum_exp;
  if (target.index >= 0) total -= target.hard_weight * below(target.index, Partial{1})[0];
  if (target.soft_weights) {
    total -= sum_vectors(classes, [=, soft_weights = target.soft_weights](Vec total, Index i, auto lanes) TW_LAMBDA {
      return fma(load(soft_weights + i, lanes), pad(below(i, lanes), lanes, 0.f), total);
    });
  }
  *loss = static_cast<float>(total);
  if (entropy) *entropy = static_cast<float>(log_sum - moments.gaps / moments.sum);
  if (metrics) {
    const bool is_top1 = target.index >= 0 && below(target.index, Partial{1})[0] == 0 &&
                         (target.index == 0 || row.largest(target.index) < largest);
    *metrics = {static_cast<float>(std::log(moments.squares) - 2 * log_sum),
                static_cast<float>(moments.logits / classes), static_cast<float>(is_top1)};
  }
  return {largest, static_cast<float>(log_sum), static_cast<float>(mass + 2 * z_loss * log_sum_exp), target.row_weight};
}

struct Incoming {
  float loss, entropy = 0, entropy_value = 0;
};

// `dlogits` may be the row itself.
template <class T, bool kCapped>
void write_gradient(Logits<T, kCapped> row, Index classes, const Target& target, Statistics known, Incoming incoming,
                    T* dlogits, bool streaming) {
  const auto gradient = [=, soft_weights = target.soft_weights](Index i, auto lanes, float hard_weight) TW_LAMBDA {
    const auto point = row.at(i, lanes);
    const Vec log_prob = point.z - known.largest - known.log_sum;
    Vec factor = splat(incoming.loss * known.softmax_factor);
    if (incoming.entropy != 0) factor -= (max(splat(-1e30f), log_prob) + incoming.entropy_value) * incoming.entropy;
    const Vec target_weight = soft_weights ? load(soft_weights + i, lanes) + hard_weight : splat(hard_weight);
    return fma(exp_bounded(log_prob), factor, target_weight * -incoming.loss) * point.slope;
  };
  const float at_target = target.index < 0 ? 0.f : gradient(target.index, Partial{1}, target.hard_weight)[0];
  for_each_vector(classes, streaming, [=](Index i, auto lanes) TW_LAMBDA {
    prefetch_ahead(row.data + i);
    store(dlogits + i, gradient(i, lanes, 0.f), lanes);
  });
  finish_streaming();
  if (target.index >= 0) store_one(dlogits + target.index, at_target);
}

template <class Body> void with_logits(const Tensor& logits, const Formula& formula, Body body) {
  with_float_type(logits.dtype, [&]<class T>(T) {
    parallel_for(logits.rows(), 4 * logits.size(-1), [&](Index begin, Index end) {
      const auto row_reader = [&](auto capped) {
        return [&](Index row) {
          return Logits<T, decltype(capped)::value>{logits.row<T>(row), formula.logit_scale, formula.softcap};
        };
      };
      if (formula.softcap) body(T{}, row_reader(std::true_type{}), begin, end);
      else body(T{}, row_reader(std::false_type{}), begin, end);
    });
  });
}

// With `dlogits`, which may be `logits`, each row's gradient times `factor` is written while the row is still cached.
void cross_entropy_forward(Tensor logits, Tensor indices, Tensor probabilities, Tensor weight, Tensor statistics,
                           Tensor losses, Tensor entropy, Tensor metrics, Tensor factor, Tensor dlogits,
                           Index ignore_index, float smoothing, float z_loss, float softcap, float logit_scale) {
  const Formula formula{ignore_index, smoothing, z_loss, softcap, logit_scale};
  const Index classes = logits.size(-1);
  with_logits(logits, formula, [&]<class T>(T, auto row_of, Index begin, Index end) {
    Target target(indices, probabilities, weight, classes, formula);
    for (Index row = begin; row < end; ++row) {
      Statistics& known = statistics.as<Statistics>()[row];
      if (!target.move_to(row)) {
        known = {};
        losses.as<float>()[row] = 0;
        if (entropy) entropy.as<float>()[row] = 0;
        if (metrics) metrics.as<Metrics>()[row] = {};
        if (dlogits) std::fill_n(dlogits.row<T>(row), classes, T{});
        continue;
      }
      known =
          measure(row_of(row), row_of(std::min(row + 1, end - 1)), classes, target, z_loss, losses.as<float>() + row,
                  entropy ? entropy.as<float>() + row : nullptr, metrics ? metrics.as<Metrics>() + row : nullptr);
      if (dlogits)
        write_gradient(row_of(row), classes, target, known, {factor ? *factor.as<float>() : 1.f}, dlogits.row<T>(row),
                       false);
    }
  });
}

void cross_entropy_backward(Tensor logits, Tensor indices, Tensor probabilities, Tensor weight, Tensor statistics,
                            Tensor dlosses, Tensor entropy, Tensor dentropy, Tensor factor, Tensor dlogits,
                            Tensor dprobabilities, Index ignore_index, float smoothing, float z_loss, float softcap,
                            float logit_scale) {
  const Formula formula{ignore_index, smoothing, z_loss, softcap, logit_scale};
  const Index classes = logits.size(-1);
  const float multiplier = factor ? *factor.as<float>() : 1.f, *weights = weight.as<float>();
  const bool streaming = dlogits.data != logits.data && prepare_output(dlogits);
  with_logits(logits, formula, [&]<class T>(T, auto row_of, Index begin, Index end) {
    Target target(indices, probabilities, weight, classes, formula);
    for (Index row = begin; row < end; ++row) {
      if (!target.move_to(row)) {
        std::fill_n(dlogits.row<T>(row), classes, T{});
        continue;
      }
      const Statistics known = statistics.as<Statistics>()[row];
      Incoming incoming{dlosses.as<float>()[row * dlosses.stride(0)] * multiplier};
      if (dentropy) incoming = {incoming.loss, dentropy.as<float>()[row] * multiplier, entropy.as<float>()[row]};
      if (dprobabilities) {
        with_float_type(dprobabilities.dtype, [&, source = row_of(row)]<class P>(P) {
          for_each_vector(classes, [=, out = dprobabilities.row<P>(row)](Index i, auto lanes) TW_LAMBDA {
            const Vec grad =
                (known.largest - source.at(i, lanes).z + known.log_sum) * (incoming.loss * (1 - smoothing));
            store(out + i, weights ? grad * load(weights + i, lanes) : grad, lanes);
          });
        });
      }
      write_gradient(row_of(row), classes, target, known, incoming, dlogits.row<T>(row), streaming);
    }
  });
}

void cross_entropy_reduce(Tensor losses, Tensor statistics, Tensor loss, Tensor factor, bool mean) {
  double total = 0, count = 0;
  for (Index row = 0; row < statistics.size(0); ++row) {
    total += losses.as<float>()[row];
    count += statistics.as<Statistics>()[row].row_weight;
  }
  const double scale = !mean ? 1 : count == 0 ? 0 : 1 / count;
  *factor.as<float>() = static_cast<float>(scale);
  *loss.as<float>() = static_cast<float>(total * scale);
}

TW_EXPORT(cross_entropy_forward);
TW_EXPORT(cross_entropy_backward);
TW_EXPORT(cross_entropy_reduce);

}  // namespace
}  // namespace tw::TW_ISA
