// CTC; __init__.py explains the table. The recurrence runs across a target's states, one pair in each lane.
#include "_ops/losses/functions.h"
#include "_ops/losses/staging.h"

namespace tw::TW_ISA::losses {
namespace {

TW_INLINE Vec log_add_exp(Vec a, Vec b) { return max(a, b) + log1p_unit(exp_bounded(a == b ? Vec{} : -abs(a - b))); }

struct Batch {
  const Tensor &log_probs, &targets, &input_lengths, &target_lengths, &table;
  Index blank;
  Index samples = log_probs.size(1), classes = log_probs.size(2), pitch = table.size(4);

  Index frames(Index n) const { return input_lengths.as<int64_t>()[n]; }
  Index length(Index n) const { return target_lengths.as<int64_t>()[n]; }
  const int64_t* labels(Index n) const { return targets.as<int64_t>() + n * targets.size(1); }
  // The blank states of one step; its label states follow at `pitch`.
  float* states(Index n, Index direction, Index step) const {
    return table.as<float>() + ((n * table.size(1) + direction) * table.size(2) + step) * 2 * pitch;
  }
  float log_likelihood(Index n) const { return states(n, 0, frames(n))[length(n)]; }

  void check() const {
    const auto within = [](const char* name, long long value, long long most) {
      if (value < 0 || value > most) fail_index("ctc_loss: %s must be between 0 and %lld; got %lld", name, most, value);
    };
    for (Index n = 0; n < samples; ++n) {
      within("input_lengths", frames(n), log_probs.size(0));
      within("target_lengths", length(n), targets.size(1));
      for (Index i = 0; i < length(n); ++i) {
        within("targets", labels(n)[i], classes - 1);
        if (labels(n)[i] == blank)
          fail_index("ctc_loss: targets must not hold the blank; got %lld", static_cast<long long>(blank));
      }
    }
  }
};

template <class T> void scan(const Batch& batch, Index n, Index direction) {
  const Index frames = batch.frames(n), length = batch.length(n), pitch = batch.pitch,
              used = round_up(length + 1, kLanes);
  Buffer<Index> columns(used);  // of log_probs: the labels in this direction's order, then the blank
  Buffer<float> may_skip(used), blanks(used), padded_labels(kLanes + used);
  Buffer<T> emitted(used);
  float* labels = padded_labels.data() + kLanes;  // with an impossible state before the first
  for (Index i = 0; i < used; ++i) {
    columns[i] = i < length ? batch.labels(n)[direction ? length - 1 - i : i] : batch.blank;
    may_skip[i] = i > 0 && columns[i] != columns[i - 1];
    blanks[i] = i ? -kInfinity : 0.f;
  }
  std::fill_n(padded_labels.data(), kLanes + used, -kInfinity);

  for (Index step = 0;; ++step) {
    float* states = batch.states(n, direction, step);
    for (Index i = 0; i < used; i += kLanes) {
      const Vec blank = load(&blanks[i]), into_blank = log_add_exp(blank, load(labels + i - 1));
      store(states + i, into_blank);
      store(states + pitch + i, log_add_exp(load(labels + i), load(&may_skip[i]) != 0.f ? into_blank : blank));
    }
    for (Index i = used; i < pitch; i += kLanes) store(states + i, Vec{}), store(states + pitch + i, Vec{});
    if (step == frames) break;

    const T* frame = batch.log_probs.row<T>((direction ? frames - 1 - step : step) * batch.samples + n);
    for (Index i = 0; i < used; ++i) emitted[i] = frame[columns[i]];
    const float blank_emission = load(&emitted[used - kLanes])[kLanes - 1];
    for (Index i = 0; i < used; i += kLanes) {
      store(&blanks[i], load(states + i) + blank_emission);
      const Partial real{static_cast<int>(std::min<Index>(length - i, kLanes))};
      store(labels + i, pad(load(states + pitch + i) + load(&emitted[i]), real, -kInfinity));
    }
  }
  std::fill(batch.states(n, direction, frames + 1), batch.states(n, direction + 1, 0), 0.f);
}

void ctc_loss_forward(Tensor log_probs, Tensor targets, Tensor input_lengths, Tensor target_lengths, Tensor table,
                      Tensor loss, Index blank, bool zero_infinity, int reduction) {
  const Batch batch{log_probs, targets, input_lengths, target_lengths, table, blank};
  batch.check();
  advise_huge_pages(table);
  const Index directions = table.size(1);
  with_float_type(log_probs.dtype, [&]<class T>(T) {
    parallel_tasks(batch.samples * directions,
                   [&](Index task) { scan<T>(batch, task / directions, task % directions); });
  });
  Buffer<double> losses(batch.samples);
  for (Index n = 0; n < batch.samples; ++n) {
    const float log_likelihood = batch.log_likelihood(n);
    losses[n] = zero_infinity && log_likelihood == -kInfinity ? 0.f : 0.f - log_likelihood;
    if (reduction == kNone) loss.as<float>()[n] = losses[n];
    if (reduction == kMean) losses[n] /= std::max<Index>(batch.length(n), 1);
  }
  if (reduction != kNone) *loss.as<float>() = reduce_parts(losses.data(), batch.samples, reduction, batch.samples);
}

// Turns one frame's log-probabilities into their gradient: each probability, less that of the paths through it.
class FrameGradient {
 public:
  explicit FrameGradient(const Batch& batch) : batch_(batch), paths_(2 * batch.pitch) {}

  void apply(Index n, Index t, float* row, float scale) {
    const Index length = batch_.length(n), pitch = batch_.pitch;
    const float *alpha = batch_.states(n, 0, t), *beta = batch_.states(n, 1, batch_.frames(n) - 1 - t);
    const int64_t* labels = batch_.labels(n);
    float* paths = paths_.data();  // through each label, and then through each blank
    for (Index i = 0; i < length; ++i) paths[i] = beta[pitch + length - 1 - i] + row[labels[i]] + alpha[pitch + i];
    for (Index i = 0; i <= length; ++i) paths[length + i] = beta[length - i] + row[batch_.blank] + alpha[i];
    const Index count = 2 * length + 1, padded = round_up(count, kLanes);
    std::fill(paths + count, paths + padded, -kInfinity);

    // The paths of a frame add up to 1. Making them do so takes out most of the recurrence's rounding error.
    const float log_likelihood = batch_.log_likelihood(n);
    const float normalizer = scale / sum_vectors(padded, [=](Vec sum, Index i, auto) TW_LAMBDA {
                               const Vec probability = exp(load(paths + i) - log_likelihood);
                               store(paths + i, probability);
                               return sum + probability;
                             });
    const float poison = normalizer * 0.f;  // NaN where no path exists, as in PyTorch
    for (Index i = 0; i < batch_.classes; i += kLanes)
      store(row + i, fma(exp(load(row + i)), splat(scale), splat(poison)));
    for (Index i = 0; i < length; ++i) row[labels[i]] -= normalizer * paths[i];
    const auto add_blanks = [=](Vec sum, Index i, auto lanes)
                                TW_LAMBDA { return sum + load(paths + length + i, lanes); };
    row[batch_.blank] -= normalizer * sum_vectors(length + 1, add_blanks);
  }

 private:
  const Batch& batch_;
  Buffer<float> paths_;
};

void ctc_loss_backward(Tensor log_probs, Tensor targets, Tensor input_lengths, Tensor target_lengths, Tensor table,
                       Tensor grad, Tensor result, Index blank, bool zero_infinity, int reduction) {
  const Batch batch{log_probs, targets, input_lengths, target_lengths, table, blank};
  batch.check();
  const bool streaming = prepare_output(result);
  const Index frames = log_probs.size(0);
  parallel_for(batch.samples * frames, batch.classes + 4 * batch.pitch, [&](Index begin, Index end) {
    WideRow row(batch.classes);
    FrameGradient gradient(batch);
    for (Index index = begin; index < end; ++index) {
      const Index n = index / frames, t = index % frames;
      if (t >= batch.frames(n) || (zero_infinity && batch.log_likelihood(n) == -kInfinity)) {
        std::fill_n(row.values(), round_up(batch.classes, kLanes), 0.f);
      } else {
        const double count = reduction == kMean ? batch.samples * std::max<Index>(batch.length(n), 1) : 1;
        row.read(log_probs, t * batch.samples + n);
        gradient.apply(n, t, row.values(), grad.as<float>()[reduction == kNone ? n : 0] / count);
      }
      row.write(result, t * batch.samples + n, streaming);
    }
    finish_streaming();
  });
}

TW_EXPORT(ctc_loss_forward);
TW_EXPORT(ctc_loss_backward);

}  // namespace
}  // namespace tw::TW_ISA::losses
