// All that a gated delta net does between its projections, as one parallel loop over the rows' value heads.
#pragma once

#include "_kernels/delta/token.h"
#include "cpu_rows.h"

namespace tw::TW_ISA::decoding {

template <class T> class DeltaPass {
 public:
  DeltaPass(const DeltaNet& net, std::span<const Row> rows, const Values& projected, const Values& out)
      : net_(net), rows_(rows), projected_(projected), out_(out) {}

  void run() const {
    const Index count = rows_.size() * net_.value_heads, runs = std::min<Index>(count, 8 * thread_count());
    parallel_tasks(runs, [&](Index run) {
      for (Index task = count * run / runs; task < count * (run + 1) / runs; ++task)
        advance(task / net_.value_heads, task % net_.value_heads);
    });
  }

 private:
  // y = silu(convolution) of `count` channels from `first`, whose new inputs are `x`.
  void convolve(const Row& row, const float* x, Index first, Index count, bool appends, float* y) const {
    const Index width = net_.recent.size(1), channels = net_.recent.size(2), newest = row.length % width;
    T* ring = net_.recent.as<T>() + row.slot * width * channels + first;
    const float *taps = net_.taps.as<float>() + first, *bias = net_.bias ? net_.bias.as<float>() + first : nullptr;
    for_each_vector(count, [=](Index i, auto lanes) TW_LAMBDA {
      Vec sum = bias ? load(bias + i, lanes) : Vec{};
      for (Index tap = 0, place = newest; tap < width - 1; ++tap) {
        if (++place == width) place = 0;
        sum = fma(load(taps + tap * channels + i, lanes), load(ring + place * channels + i, lanes), sum);
      }
      const Vec own = load(x + i, lanes);
      store(y + i, Silu::at(fma(load(taps + (width - 1) * channels + i, lanes), own, sum)).value, lanes);
      if (appends) store(ring + newest * channels + i, own, lanes);
    });
  }

  void advance(Index number, Index head) const {
    const Row& row = rows_[number];
    const Index size_k = net_.key_dim, size_v = net_.value_dim, key_head = head / group_, member = head % group_;
    const auto part = [&](const Columns& columns, Index size = 0) {
      return projected_.floats(number) + columns.start + key_head * columns.stride + member * size;
    };
    alignas(64) float q[kMostHeadDim], k[kMostHeadDim], v[kMostHeadDim];
    convolve(row, part(net_.q), key_head * size_k, size_k, member == 0, q);
    convolve(row, part(net_.k), (net_.key_heads + key_head) * size_k, size_k, member == 0, k);
    convolve(row, part(net_.v, size_v), 2 * net_.key_heads * size_k + head * size_v, size_v, true, v);
    delta::normalize(q, size_k);
    delta::normalize(k, size_k);

    const float a = *part(net_.a, 1) + net_.dt_bias.as<float>()[head];
    const float softplus = std::max(a, 0.f) + std::log1p(std::exp(-std::abs(a)));
    const float decay = std::exp(-std::exp(net_.a_log.as<float>()[head]) * softplus);
    const float beta = sigmoid(splat(*part(net_.b, 1)))[0], scale = 1 / std::sqrt(static_cast<float>(size_k));
    float* state = net_.state.as<float>() + (row.slot * net_.value_heads + head) * size_k * size_v;
    delta::update({q, k, v, decay, beta, scale}, {state, state, size_k, size_v, size_v}, v);

    take(net_.norm, v, size_v, v, DType::f32);
    T* target = static_cast<T*>(out_.at(number, head * size_v));
    for_each_vector(size_v, [target, y = +v, z = part(net_.z, size_v)](Index i, auto lanes) TW_LAMBDA {
      store(target + i, load(y + i, lanes) * Silu::at(load(z + i, lanes)).value, lanes);
    });
  }

  const DeltaNet& net_;
  const std::span<const Row> rows_;
  const Values projected_, out_;
  const Index group_ = net_.value_heads / net_.key_heads;
};

// projected: float32 rows of the inputs' joined outputs.
inline void recur(const DeltaNet& net, std::span<const Row> rows, const Values& projected, const Values& out) {
  with_float_type(out.dtype, [&]<class T>(T) { DeltaPass<T>(net, rows, projected, out).run(); });
}

}  // namespace tw::TW_ISA::decoding
