// GroupNorm on dense (N, C, positions) and (N, positions, C) tensors.
#include "_kernels/norms/shared.h"

namespace tw::TW_ISA {
namespace {

using namespace norms;

struct Problem {
  Index samples, channels, positions, groups, group_channels;
  float *mean, *rstd;
  Affine affine;
  bool streaming;

  Problem(const Tensor& output, const Tensor& means, const Tensor& rstds, const Tensor& weight, const Tensor& bias,
          bool channels_last)
      : samples(output.size(0)),
        channels(output.size(1)),
        positions(output.numel() / (samples * channels)),
        groups(means.size(1)),
        group_channels(channels / groups),
        mean(means.as<float>()),
        rstd(rstds.as<float>()),
        affine(weight, bias, channels),
        streaming(prepare_runs(output, channels_last ? channels : positions)) {}

  Index group_size() const { return group_channels * positions; }

  // dx = scale · g + slope · (x - mean) + intercept, where scale is rstd · weight and these two belong to the group.
  struct Correction {
    float slope, intercept;
  };

  // From the partial sums of g and g · normalised x, in `spans` rows for each sample.
  Correction correction(Index unit, const ParameterPartials& partials, Index spans) const {
    const Index first = unit % groups * group_channels;
    Sums total;
    for (Index part = unit / groups * spans, end = part + spans; part < end; ++part) {
      for (Index channel = first; channel < first + group_channels; ++channel) {
        const double weight = affine.weights[channel];
        total += {weight * partials.dbias(part)[channel], weight * partials.dweight(part)[channel]};
      }
    }
    const double factor = -static_cast<double>(rstd[unit]) / group_size();
    return {static_cast<float>(total.weighted * factor * rstd[unit]), static_cast<float>(total.plain * factor)};
  }
};

// The gradient before the activation, whose input is centred · scale + bias.
TW_INLINE Vec gradient(Vec incoming, Vec centred, Vec scale, Vec bias, bool silu) {
  return silu ? through_silu(incoming, fma(centred, scale, bias)) : incoming;
}

// Channels first: a group is one run of memory, and each channel a plane within it.

template <class X, bool kSilu> void planes_forward(const Problem& p, const X* x, X* y, float eps) {
  const Index size = p.group_size(), ahead = size <= 4 * kSegment ? size : 0;  // the next group loads under the writes
  const auto start = [=](Index unit) { return x + unit * size; };
  normalize_runs(p.samples * p.groups, size, p.mean, p.rstd, eps, start,
                 [&](Index unit, Statistics found, Index begin, Index end) {
                   for (Index plane = begin / p.positions, channel = unit % p.groups * p.group_channels + plane;
                        begin < end; ++plane, ++channel) {
                     const Index stop = std::min(end, (plane + 1) * p.positions);
                     const float weight = p.affine.weights[channel];
                     const Vec scale = splat(found.rstd * weight),
                               bias = splat(p.affine.biases[channel] + found.mean_error * weight);
                     const auto normalize = [=](Vec value) TW_LAMBDA {
                       return activated(fma(value - found.mean, scale, bias), kSilu);
                     };
                     map_run(y + unit * size + begin, stop - begin, p.streaming, ahead, normalize, start(unit) + begin);
                     begin = stop;
                   }
                 });
}

template <class X, bool kSilu>
void planes_backward(const Problem& p, const X* dy, const X* x, X* dx, Tensor dweight, Tensor dbias) {
  const Index units = p.samples * p.groups, size = p.group_size(), spans = ceil_div(p.positions, kSegment);
  const ParameterPartials partials(p.samples * spans, p.channels);
  Buffer<Problem::Correction> corrections(units);

  // A piece is one span of one plane.
  struct Piece {
    Index part, channel, at, count;
    float mean;
    Vec scale, bias;
  };
  const auto locate = [&](Index unit, Index piece) TW_LAMBDA {
    const Index plane = spans == 1 ? piece : piece / spans, span = piece - plane * spans;
    const Index sample = unit / p.groups, channel = (unit - sample * p.groups) * p.group_channels + plane;
    return Piece{sample * spans + span,
                 channel,
                 unit * size + plane * p.positions + span * kSegment,
                 std::min(kSegment, p.positions - span * kSegment),
                 p.mean[unit],
                 splat(p.rstd[unit] * p.affine.weights[channel]),
                 splat(p.affine.biases[channel])};
  };
  const auto measure = [&](Index unit, Index index) {
    const Piece piece = locate(unit, index);
    const auto term = [=](Vec value, Vec incoming) TW_LAMBDA {
      return Pair{gradient(incoming, value - piece.mean, piece.scale, piece.bias, kSilu), value - piece.mean};
    };
    const Sums sums = sum_run(piece.count, term, x + piece.at, dy + piece.at);
    partials.dbias(piece.part)[piece.channel] = static_cast<float>(sums.plain);
    partials.dweight(piece.part)[piece.channel] = static_cast<float>(sums.weighted * p.rstd[unit]);
  };
  const auto write = [&](Index unit, Index begin, Index end) {
    const Vec slope = splat(corrections[unit].slope), intercept = splat(corrections[unit].intercept);
    const Index ahead = size <= 2 * kSegment ? size : 0;
    for (Index index = begin; index < end; ++index) {
      const Piece piece = locate(unit, index);
      const auto result = [=](Vec value, Vec incoming) TW_LAMBDA {
        const Vec centred = value - piece.mean;
        return fma(gradient(incoming, centred, piece.scale, piece.bias, kSilu), piece.scale,
                   fma(centred, slope, intercept));
      };
      map_run(dx + piece.at, piece.count, p.streaming, ahead, result, x + piece.at, dy + piece.at);
    }
  };
  const auto merge = [&](Index unit) { corrections[unit] = p.correction(unit, partials, spans); };
  in_two_passes(units, p.group_channels * spans, size, measure, merge, write);
  if (dweight || dbias) partials.sum_into(dweight, dbias);
}

// Channels last: vectors run across channels, and a sample is cut into spans of positions.

constexpr Index kSpan = 256, kBand = 8;

template <class X> TW_INLINE void prefetch_band(const X* source) {
#pragma GCC unroll 8
  for (Index i = 0; i < kBand * kLanes; i += 64 / sizeof(X)) __builtin_prefetch(beyond(source, i));
}

// Adds a and a · b down `rows` rows into per-channel sums; term(offset, channel, lanes) gives {a, b}.
template <class Term, class... X>
TW_INLINE void sum_columns(Index rows, Index channels, float* plain, float* weighted, Term term, const X*... sources) {
  for (Index first = 0; first < rows; first += kBand) {
    const Index begin = first * channels, band = std::min(rows - first, kBand);
    for_each_vector(channels, [=](Index channel, auto lanes) TW_LAMBDA {
      // The next band is fetched in the order of its addresses, which the hardware's own prefetcher then follows.
      (prefetch_band(beyond(sources, begin + kBand * (channels + channel))), ...);
      Pair sums{};
      for (Index row = 0; row < band; ++row) accumulate(sums, term(begin + row * channels + channel, channel, lanes));
      store(plain + channel, load(plain + channel, lanes) + sums.plain, lanes);
      store(weighted + channel, load(weighted + channel, lanes) + sums.weighted, lanes);
    });
  }
}

// One sample's statistics spread over its channels, with room for `extra` more vectors.
struct ChannelTerms {
  Buffer<float> memory;
  float *mean, *scale, *extra;

  ChannelTerms(const Problem& p, Index sample, Index extras = 0)
      : memory((2 + extras) * p.channels), mean(memory.data()), scale(mean + p.channels), extra(scale + p.channels) {
    for (Index unit = sample * p.groups, channel = 0; channel < p.channels; ++unit) {
      for (const Index end = channel + p.group_channels; channel < end; ++channel) {
        mean[channel] = p.mean[unit];
        scale[channel] = p.rstd[unit] * p.affine.weights[channel];
      }
    }
  }
};

template <class X> void span_moments(const Problem& p, const X* x, Index rows, Moments* moments) {
  const Index channels = p.channels, sampled = std::min(rows, kBand);
  Buffer<float> memory(3 * channels);
  float *pivots = memory.data(), *offsets = pivots + channels, *squares = offsets + channels;
  std::fill_n(offsets, 2 * channels, 0.f);
  // Sums about the mean of the first few rows cannot cancel by more than kSpan / kBand.
  for_each_vector(channels, [=](Index channel, auto lanes) TW_LAMBDA {
    Vec sum{};
    for (Index row = 0; row < sampled; ++row) sum += load(x + row * channels + channel, lanes);
    store(pivots + channel, sum / static_cast<float>(sampled), lanes);
  });
  const auto term = [=](Index at, Index channel, auto lanes) TW_LAMBDA {
    const Vec offset = load(x + at, lanes) - load(pivots + channel, lanes);
    return Pair{offset, offset};
  };
  sum_columns(rows, channels, offsets, squares, term, x);
  const double count = static_cast<double>(rows * p.group_channels);
  for (Index group = 0, channel = 0; group < p.groups; ++group) {
    const double base = pivots[channel];
    Sums about_base;
    for (const Index end = channel + p.group_channels; channel < end; ++channel) {
      const double gap = pivots[channel] - base, offset = offsets[channel];
      about_base += {offset + rows * gap, squares[channel] + gap * (2 * offset + rows * gap)};
    }
    const double shift = about_base.plain / count;
    moments[group] = {count, base + shift, about_base.weighted - about_base.plain * shift};
  }
}

template <class X, bool kSilu> void channels_last_forward(const Problem& p, const X* x, X* y, float eps) {
  const Index spans = ceil_div(p.positions, kSpan), channels = p.channels;
  Buffer<Moments> parts(p.samples * spans * p.groups);
  const auto measure = [&](Index sample, Index span) {
    const X* source = x + (sample * p.positions + span * kSpan) * channels;
    span_moments(p, source, std::min(kSpan, p.positions - span * kSpan), &parts[(sample * spans + span) * p.groups]);
  };
  const auto merge = [&](Index sample) {
    Moments* totals = &parts[sample * spans * p.groups];
    for (Index span = 1; span < spans; ++span) {
      for (Index group = 0; group < p.groups; ++group) totals[group] += totals[span * p.groups + group];
    }
    for (Index group = 0; group < p.groups; ++group) {
      const Statistics found = totals[group].statistics(eps);
      p.mean[sample * p.groups + group] = found.mean, p.rstd[sample * p.groups + group] = found.rstd;
    }
  };
  const auto write = [&](Index sample, Index begin, Index end) {
    const ChannelTerms terms(p, sample);
    const float *mean = terms.mean, *scale = terms.scale, *bias = p.affine.biases.data();
    for (Index position = begin * kSpan; position < std::min(p.positions, end * kSpan); ++position) {
      const Index at = (sample * p.positions + position) * channels;
      for_each_vector(channels, p.streaming, [=, source = x + at, target = y + at](Index i, auto lanes) TW_LAMBDA {
        prefetch_ahead(source + i);
        const Vec centred = load(source + i, lanes) - load(mean + i, lanes);
        store(target + i, activated(fma(centred, load(scale + i, lanes), load(bias + i, lanes)), kSilu), lanes);
      });
    }
  };
  in_two_passes(p.samples, spans, p.positions * channels, measure, merge, write);
}

template <class X, bool kSilu>
void channels_last_backward(const Problem& p, const X* dy, const X* x, X* dx, Tensor dweight, Tensor dbias) {
  const Index spans = ceil_div(p.positions, kSpan), channels = p.channels;
  const ParameterPartials partials(p.samples * spans, channels);
  Buffer<Problem::Correction> corrections(p.samples * p.groups);
  // The gradient before the activation, and the centred x.
  const auto reader = [&](const ChannelTerms& terms, Index start) TW_LAMBDA {
    const float *mean = terms.mean, *scale = terms.scale, *bias = p.affine.biases.data();
    return [=, source = x + start, incoming = dy + start](Index at, Index channel, auto lanes) TW_LAMBDA {
      const Vec centred = load(source + at, lanes) - load(mean + channel, lanes), grad = load(incoming + at, lanes);
      if (!kSilu) return Pair{grad, centred};
      return Pair{through_silu(grad, fma(centred, load(scale + channel, lanes), load(bias + channel, lanes))), centred};
    };
  };
  const auto measure = [&](Index sample, Index span) {
    const ChannelTerms terms(p, sample);
    const Index part = sample * spans + span, rows = std::min(kSpan, p.positions - span * kSpan);
    partials.clear(part);
    float* weighted = partials.dweight(part);
    const Index at = (sample * p.positions + span * kSpan) * channels;
    sum_columns(rows, channels, partials.dbias(part), weighted, reader(terms, at), x + at, dy + at);
    for (Index unit = sample * p.groups, channel = 0; channel < channels; ++unit) {
      for (const Index end = channel + p.group_channels; channel < end; ++channel) weighted[channel] *= p.rstd[unit];
    }
  };
  const auto merge = [&](Index sample) {
    for (Index unit = sample * p.groups; unit < (sample + 1) * p.groups; ++unit)
      corrections[unit] = p.correction(unit, partials, spans);
  };
  const auto write = [&](Index sample, Index begin, Index end) {
    const ChannelTerms terms(p, sample, 2);
    float *slope = terms.extra, *intercept = slope + channels;
    for (Index group = 0; group < p.groups; ++group) {
      std::fill_n(slope + group * p.group_channels, p.group_channels, corrections[sample * p.groups + group].slope);
      std::fill_n(intercept + group * p.group_channels, p.group_channels,
                  corrections[sample * p.groups + group].intercept);
    }
    for (Index position = begin * kSpan; position < std::min(p.positions, end * kSpan); ++position) {
      const Index at = (sample * p.positions + position) * channels;
      const auto read = reader(terms, at);
      for_each_vector(channels, p.streaming, [=, scale = terms.scale, target = dx + at](Index i, auto lanes) TW_LAMBDA {
        prefetch_ahead(x + at + i), prefetch_ahead(dy + at + i);
        const auto [grad, centred] = read(i, i, lanes);
        const Vec correction = fma(centred, load(slope + i, lanes), load(intercept + i, lanes));
        store(target + i, fma(grad, load(scale + i, lanes), correction), lanes);
      });
    }
  };
  in_two_passes(p.samples, spans, p.positions * channels, measure, merge, write);
  if (dweight || dbias) partials.sum_into(dweight, dbias);
}

void group_norm_forward(Tensor x, Tensor weight, Tensor bias, Tensor y, Tensor mean, Tensor rstd, bool channels_last,
                        float eps, bool silu) {
  const Problem problem(y, mean, rstd, weight, bias, channels_last);
  with_float_type(x.dtype, [&]<class X>(X) {
    with_constant(silu, [&](auto fused) {
      (channels_last ? channels_last_forward<X, fused()> : planes_forward<X, fused()>)(problem, x.as<X>(), y.as<X>(),
                                                                                       eps);
    });
  });
}

void group_norm_backward(Tensor dy, Tensor x, Tensor mean, Tensor rstd, Tensor weight, Tensor bias, Tensor dx,
                         Tensor dweight, Tensor dbias, bool channels_last, bool silu) {
  if (dy.dtype != x.dtype) fail_value("group_norm_backward: the gradient must have x's dtype");
  const Problem problem(dx, mean, rstd, weight, bias, channels_last);
  with_float_type(x.dtype, [&]<class X>(X) {
    with_constant(silu, [&](auto fused) {
      const auto run = channels_last ? channels_last_backward<X, fused()> : planes_backward<X, fused()>;
      run(problem, dy.as<X>(), x.as<X>(), dx.as<X>(), dweight, dbias);
    });
  });
}

TW_EXPORT(group_norm_forward);
TW_EXPORT(group_norm_backward);

}  // namespace
}  // namespace tw::TW_ISA
