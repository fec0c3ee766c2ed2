// The forward pass for a few rows, too few to fill the lanes. Here the lanes are keys, and threads share the keys.
#pragma once

#include "cpu_forward.h"

namespace tw::TW_ISA::attention {

constexpr Index kDecodeRows = 8;
constexpr Index kDecodeKeys = 32;  // widened at a time, into the first-level cache
constexpr Index kSplitKeys = 256;  // keys a task. It is fixed, so that no sum depends on the thread count.

// A split's result has, for each row, the weighted sum and then the maximum and the sum of the weights.
struct DecodeTask {
  Index sequence;
  Range kv_heads, keys;
  Index split, splits;
  Index results;  // where the sequence's results start: by head, then split, then row

  Index result(Index kv_head, Index size) const { return results + (kv_head * splits + split) * size; }
};

inline Index partial_pitch(const Problem& problem) { return round_up(problem.v_head_dim, kLanes) + kLanes; }

struct Decode {
  const Problem& problem;
  float* partials;
  Index pitch = partial_pitch(problem);
  Matrix<float> q_rows{kDecodeRows * problem.kv_heads, problem.head_dim};
  Matrix<float> k_rows{kDecodeKeys, problem.head_dim}, v_rows{kDecodeKeys, problem.v_head_dim};
  Matrix<float> weights{kDecodeRows, kDecodeKeys}, terms{1, kDecodeKeys};
  struct {
    const char *k[kDecodeKeys], *v[kDecodeKeys];
  } next{};
  Index prefetched = 0;

  void find_next(const WorkUnit& unit, Range keys) {
    for (Index i = 0; i < keys.size(); ++i) {
      next.k[i] = unit.key_row(problem.k, keys.begin + i);
      next.v[i] = unit.key_row(problem.v, keys.begin + i);
    }
    prefetched = 0;
  }

  // A few keys at a time, between the products: a burst would stall on the few misses that a core keeps in flight.
  TW_INLINE void prefetch_next(Index keys) {
    const Index size = item_size(problem.k.dtype), k_bytes = problem.head_dim * size,
                v_bytes = problem.v_head_dim * size;
    for (const Index end = std::min(prefetched + keys, kDecodeKeys); prefetched < end; ++prefetched) {
      for (Index byte = 0; byte < k_bytes; byte += 64) __builtin_prefetch(next.k[prefetched] + byte, 0, 2);
      for (Index byte = 0; byte < v_bytes; byte += 64) __builtin_prefetch(next.v[prefetched] + byte, 0, 2);
    }
  }

  // One row's products with a vector of keys.
  Vec products(const float* q, const float* k) const {
    const Index k_pitch = k_rows.pitch;
    Vec sums[kLanes] = {};
    for (Index i = 0; i < problem.head_dim; i += kLanes) {
      const Vec q_part = load(q + i);
#pragma GCC unroll 16
      for (int key = 0; key < kLanes; ++key) sums[key] = fma(q_part, load(k + key * k_pitch + i), sums[key]);
    }
    transpose(sums);
#pragma GCC unroll 16
    for (int i = kLanes - 1; i > 0; --i) sums[(i - 1) / 2] += sums[i];
    return sums[0];
  }

  void online_softmax(const WorkUnit& unit, Index row, Range keys, float* sums) {
    const float scale = problem.params.scale, cap = problem.params.softcap, slope = slope_of(unit, row);
    const Range seen = unit.keys_of({row, row + 1}).within(keys);
    const int32_t position = static_cast<int32_t>(unit.query(row) + unit.sequence.shift);
    if (problem.mask) load_mask(unit, row, keys, terms[0]);
    float *scores = weights[row], &row_max = sums[pitch - 2], &row_sum = sums[pitch - 1];
    const Index share = ceil_div(kLanes, unit.rows());
    Vec highest = splat(row_max), added{};
    for (Index i = 0; i < keys.size(); i += kLanes) {
      const Ints key = lane_numbers() + static_cast<int32_t>(keys.begin + i);
      prefetch_next(share);
      const Vec product = products(q_rows[unit.kv_head * kDecodeRows + row], k_rows[i]);
      const Vec term = problem.mask ? load(terms[0] + i) : Vec{};
      Vec score = cap != 0 ? tanh(product * (scale / cap)) * cap : product * scale;
      score = fma(splat(-slope), abs(to_floats(key - position)), score) + term;
      const Ints visible =
          (key >= static_cast<int32_t>(seen.begin)) & (key < static_cast<int32_t>(seen.end)) & (term != -kInfinity);
      score = visible ? score : splat(-kInfinity);
      store(scores + i, score);
      highest = max(score, highest);
    }
    const float new_max = reduce_max(highest);
    const Vec base = finite_or_zero(splat(new_max));
    for (Index i = 0; i < keys.size(); i += kLanes) {
      const Vec weight = exp_bounded(load(scores + i) - base);
      store(scores + i, weight);
      added += weight;
    }
    if (new_max != row_max) {
      const Vec rescale = exp_bounded(row_max - base);
      for (Index i = 0; i < problem.v_head_dim; i += kLanes) store(sums + i, load(sums + i) * rescale);
      row_sum *= rescale[0];
      row_max = new_max;
    }
    row_sum += reduce_sum(added);
  }

  // The heads of one block of keys come one after another, because a cache usually keeps them side by side.
  void run(const DecodeTask& task) {
    const auto unit_of = [&](Index head) { return WorkUnit{problem, problem.sequences[task.sequence], head}; };
    const auto block_at = [&](Index first) { return task.keys.within({first, first + kDecodeKeys}); };
    const Index rows = unit_of(0).rows();
    for (Index head = task.kv_heads.begin; head < task.kv_heads.end; ++head) {
      float* sums = partials + task.result(head, rows * pitch);
      std::fill_n(sums, rows * pitch, 0.f);
      for (Index row = 0; row < rows; ++row) {
        sums[row * pitch + pitch - 2] = -kInfinity;
        const char* q = unit_of(head).query_row(problem.q, row);
        with_float_type(problem.q.dtype, [&]<class T>(T) {
          pack_row(reinterpret_cast<const T*>(q), problem.head_dim, q_rows[head * kDecodeRows + row]);
        });
      }
    }
    find_next(unit_of(task.kv_heads.begin), block_at(task.keys.begin));
    for (Index first = task.keys.begin; first < task.keys.end; first += kDecodeKeys) {
      const Range keys = block_at(first);
      for (Index head = task.kv_heads.begin; head < task.kv_heads.end; ++head) {
        pack_rows(problem.k.dtype, [&](Index i) { return next.k[i]; }, {0, keys.size()}, problem.head_dim, k_rows);
        pack_rows(problem.v.dtype, [&](Index i) { return next.v[i]; }, {0, keys.size()}, problem.v_head_dim, v_rows);
        std::memset(k_rows[keys.size()], 0,
                    (round_up(keys.size(), kLanes) - keys.size()) * k_rows.pitch * sizeof(float));
        if (head + 1 < task.kv_heads.end) find_next(unit_of(head + 1), keys);
        else find_next(unit_of(task.kv_heads.begin), block_at(keys.end));
        float* sums = partials + task.result(head, rows * pitch);
        for (Index row = 0; row < rows; ++row) online_softmax(unit_of(head), row, keys, sums + row * pitch);
        multiply<float>({weights[0], weights.pitch, 1}, {v_rows[0], v_rows.pitch}, rows, problem.v_head_dim,
                        keys.size(), {sums, pitch}, true);
      }
    }
  }
};

// Combines a unit's splits, in order, when given its first.
struct Combine {
  const Problem& problem;
  const Results& results;
  const float* partials;
  Matrix<float> joined{1, problem.v_head_dim};

  void run(const DecodeTask& task) {
    if (task.split != 0) return;
    for (Index head = task.kv_heads.begin; head < task.kv_heads.end; ++head)
      join({problem, problem.sequences[task.sequence], head}, task);
  }

  void join(const WorkUnit& unit, const DecodeTask& task) const {
    const Index pitch = partial_pitch(problem), stride = unit.rows() * pitch;
    for (Index row = 0; row < unit.rows(); ++row) {
      const float *first = partials + task.result(unit.kv_head, stride) + row * pitch,
                  *end = first + task.splits * stride;
      float row_max = -kInfinity, row_sum = 0;
      for (const float* part = first; part < end; part += stride) row_max = std::max(row_max, part[pitch - 2]);
      std::fill_n(joined[0], joined.pitch, 0.f);
      for (const float* part = first; part < end; part += stride) {
        const Vec share = exp_bounded(part[pitch - 2] - finite_or_zero(splat(row_max)));
        for (Index i = 0; i < problem.v_head_dim; i += kLanes)
          store(joined[0] + i, fma(load(part + i), share, load(joined[0] + i)));
        row_sum += part[pitch - 1] * share[0];
      }
      unpack_rows(
          joined, results.finish(unit, row, row_max, row_sum), results.out.dtype,
          [&](Index) { return unit.query_row(results.out, row); }, {0, 1}, problem.v_head_dim);
    }
  }
};

}  // namespace tw::TW_ISA::attention
