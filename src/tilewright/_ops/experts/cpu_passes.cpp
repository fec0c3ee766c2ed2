// The passes around the grouped products that make a mixture of experts. cpu.py has checked sizes and ids.
#include <algorithm>
#include <numeric>
#include <vector>

#include "_kernels/simd/activations.h"
#include "_kernels/simd/shuffles.h"

namespace tw::TW_ISA {
namespace {

template <class Body> void for_each_row(const Tensor& matrix, Body body) {
  with_float_type(matrix.dtype, [&]<class T>(T) {
    parallel_for(matrix.size(0), matrix.size(1), [&](Index begin, Index end) {
      for (Index row = begin; row < end; ++row) body(row, matrix.row<T>(row));
    });
  });
}

struct Groups {
  std::vector<Index> ends;
  explicit Groups(const Tensor& sizes) : ends(sizes.numel()) {
    std::inclusive_scan(sizes.as<Index>(), sizes.as<Index>() + sizes.numel(), ends.begin());
  }
  Index expert_of(Index row) const { return std::upper_bound(ends.begin(), ends.end(), row) - ends.begin(); }
};

struct Pairs {
  Vec gate, up;
};

// As in gating.py. Its comparisons let NaN through.
struct Gating {
  static constexpr std::string_view kLetters = "iirrir";
  Index activation;
  bool interleaved;
  float alpha, limit;
  bool limit_activated;
  float up_offset;

  explicit Gating(const Argument* given)
      : activation(given[0].integer),
        interleaved(given[1].integer),
        alpha(static_cast<float>(given[2].real)),
        limit(static_cast<float>(given[3].real)),
        limit_activated(given[4].integer),
        up_offset(static_cast<float>(given[5].real)) {}

  template <class T> TW_INLINE Pairs read(const T* row, Index width, Index i, auto lanes) const {
    if (!interleaved) return {load(row + i, lanes), load(row + width + i, lanes)};
    const auto [gate, up] = load_pairs(row + 2 * i, lanes);
    return {gate, up};
  }

  template <class T> TW_INLINE void write(T* row, Index width, Index i, Pairs pairs, auto lanes) const {
    if (interleaved) return store_pairs(row + 2 * i, pairs.gate, pairs.up, lanes);
    store(row + i, pairs.gate, lanes);
    store(row + width + i, pairs.up, lanes);
  }

  TW_INLINE Activated of_gate(Vec gate) const {
    const Vec scaled = alpha * (limit_activated ? gate : gate > limit ? splat(limit) : gate);
    const Activated plain = activation == 0   ? Silu::at(scaled)
                            : activation == 1 ? Gelu::at(scaled)
                                              : GeluTanh::at(scaled);
    const Vec value = plain.value * (1.f / alpha);
    const Ints over = (limit_activated ? value : gate) > limit;
    return {limit_activated ? (over ? splat(limit) : value) : value, over ? Vec{} : plain.slope};
  }

  TW_INLINE Vec of_up(Vec up) const { return (abs(up) > limit ? copy_sign(splat(limit), up) : up) + up_offset; }
};

void experts_activate(const Tensor& gate_up, const Tensor& hidden, const Gating& gating) {
  const Index width = hidden.size(1);
  for_each_row(hidden, [&]<class T>(Index row, T* target) {
    const T* source = gate_up.row<T>(row);
    for_each_vector(width, [=](Index i, auto lanes) TW_LAMBDA {
      const Pairs pairs = gating.read(source, width, i, lanes);
      store(target + i, gating.of_gate(pairs.gate).value * gating.of_up(pairs.up), lanes);
    });
  });
}

// `dhidden` lacks the routing weight. `hidden` gets that weight, for the down projection's gradient.
void experts_activate_backward(const Tensor& dhidden, const Tensor& gate_up, const Tensor& scales,
                               const Tensor& dgate_up, const Tensor& hidden, const Tensor& dscales,
                               const Gating& gating) {
  const Index width = hidden.size(1);
  const bool wide = dhidden.dtype != hidden.dtype;
  for_each_row(hidden, [&]<class T>(Index row, T* scaled_hidden) {
    const float scale = scales ? scales.as<float>()[row] : 1.f;
    const void* grads = wide ? static_cast<void*>(dhidden.row<float>(row)) : dhidden.row<T>(row);
    const T* source = gate_up.row<T>(row);
    T* target = dgate_up.row<T>(row);
    const double dscale = sum_vectors(width, [=](Vec sum, Index i, auto lanes) TW_LAMBDA {
      const Vec grad =
          wide ? load(static_cast<const float*>(grads) + i, lanes) : load(static_cast<const T*>(grads) + i, lanes);
      const Pairs pairs = gating.read(source, width, i, lanes);
      const Activated gate = gating.of_gate(pairs.gate);
      const Vec factor = gating.of_up(pairs.up), scaled = grad * scale;
      const Vec dup = abs(pairs.up) > gating.limit ? Vec{} : scaled * gate.value;
      gating.write(target, width, i, {scaled * factor * gate.slope, dup}, lanes);
      store(scaled_hidden + i, gate.value * factor * scale, lanes);
      return fma(grad, gate.value * factor, sum);
    });
    if (dscales) dscales.as<float>()[row] = static_cast<float>(dscale);
  });
}

void experts_add_bias(const Tensor& sizes, const Tensor& rows, const Tensor& bias) {
  const Groups groups(sizes);
  for_each_row(rows, [&]<class T>(Index row, T* target) {
    const T* own = bias.row<T>(groups.expert_of(row));
    for_each_vector(rows.size(1), [=](Index i, auto lanes) TW_LAMBDA {
      store(target + i, load(target + i, lanes) + load(own + i, lanes), lanes);
    });
  });
}

// The bias's share of the routing weights' gradient: dscales[row] += dy[its token] · bias[its expert].
void experts_add_bias_dots(const Tensor& sizes, const Tensor& dy, const Tensor& tokens, const Tensor& bias,
                           const Tensor& dscales) {
  const Groups groups(sizes);
  with_float_type(dy.dtype, [&]<class T>(T) {
    parallel_for(tokens.numel(), dy.size(1), [&](Index begin, Index end) {
      for (Index row = begin; row < end; ++row) {
        const T *grads = dy.row<T>(tokens.as<int32_t>()[row]), *own = bias.row<T>(groups.expert_of(row));
        dscales.as<float>()[row] +=
            static_cast<float>(sum_vectors(dy.size(1), [=](Vec sum, Index i, auto lanes) TW_LAMBDA {
              return fma(load(grads + i, lanes), load(own + i, lanes), sum);
            }));
      }
    });
  });
}

// out[expert] = the sum of its rows of dy; or, with `tokens`, of its rows' tokens times their `scales`.
void experts_bias_gradient(const Tensor& sizes, const Tensor& dy, const Tensor& tokens, const Tensor& scales,
                           const Tensor& out) {
  constexpr Index kColumns = 256, kRun = 64;  // rows add up in runs, so that a large group costs little accuracy
  const Groups groups(sizes);
  const Index experts = out.size(0), width = out.size(1), pieces = ceil_div(width, kColumns);
  with_float_type(dy.dtype, [&]<class T>(T) {
    parallel_for(experts * pieces, kColumns * ceil_div(groups.ends.back() + 1, experts), [&](Index begin, Index end) {
      for (Index piece = begin; piece < end; ++piece) {
        const Index expert = piece / pieces, column = piece % pieces * kColumns, last = groups.ends[expert];
        const Index count = std::min(kColumns, width - column);
        Vec totals[kColumns / kLanes]{};
        for (Index first = last - sizes.as<Index>()[expert]; first < last; first += kRun) {
          Vec sums[kColumns / kLanes]{};
          for (Index row = first; row < std::min(last, first + kRun); ++row) {
            const T* source = dy.row<T>(tokens ? tokens.as<int32_t>()[row] : row) + column;
            const Vec scale = splat(scales ? scales.as<float>()[row] : 1.f);
            for_each_vector(count, [&](Index i, auto lanes) TW_LAMBDA {
              sums[i / kLanes] = fma(load(source + i, lanes), scale, sums[i / kLanes]);
            });
          }
          for (Index i = 0; i < kColumns / kLanes; ++i) totals[i] += sums[i];
        }
        T* target = out.row<T>(expert) + column;
        for_each_vector(count, [&](Index i, auto lanes) TW_LAMBDA { store(target + i, totals[i / kLanes], lanes); });
      }
    });
  });
}

// out[token] = the sum of its choices' rows, each times its scale if there are any.
void experts_combine(const Tensor& rows, const Tensor& positions, const Tensor& scales, const Tensor& out) {
  const Index width = out.size(1), top_k = positions.size(1);
  const float* scale = scales.as<float>();
  for_each_row(out, [&]<class T>(Index token, T* target) {
    const int32_t* chosen = positions.row<int32_t>(token);
    const T* source = rows.as<T>();
    for_each_vector(width, [=](Index i, auto lanes) TW_LAMBDA {
      Vec sum{};
      for (Index j = 0; j < top_k; ++j) {
        sum = fma(load(source + chosen[j] * width + i, lanes), splat(scale ? scale[chosen[j]] : 1.f), sum);
      }
      store(target + i, sum, lanes);
    });
  });
}

TW_EXPORT(experts_activate);
TW_EXPORT(experts_activate_backward);
TW_EXPORT(experts_add_bias);
TW_EXPORT(experts_add_bias_dots);
TW_EXPORT(experts_bias_gradient);
TW_EXPORT(experts_combine);

}  // namespace
}  // namespace tw::TW_ISA
