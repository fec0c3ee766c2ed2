// The forward pass: a block of rows loops over its keys, with an online softmax for each row.
#pragma once

#include <cmath>

#include "cpu_scores.h"

namespace tw::TW_ISA::attention {

struct Results {
  Tensor out, lse, residue;

  // Adds a row's sink, stores its LSE, and returns the factor that normalises its weighted sum.
  float finish(const WorkUnit& unit, Index row, float row_max, float row_sum) const {
    float rescale = 1;
    if (const float sink = unit.problem.sink(unit.head(row)); sink != -kInfinity) {
      const float highest = std::max(row_max, sink);
      rescale = std::exp(row_max - highest);
      row_sum = row_sum * rescale + std::exp(sink - highest);
      row_max = highest;
    }
    if (row_sum == 0 && sees_any_key(unit, row)) row_sum = NAN;  // every score is -inf
    const float logarithm = row_sum == 0 ? 0.f : std::log(row_sum), rounded = row_max + logarithm;
    lse.as<float>()[unit.statistic(row)] = rounded;
    if (residue) residue.as<float>()[unit.statistic(row)] = row_sum == 0 ? 0.f : (row_max - rounded) + logarithm;
    return row_sum == 0 ? 0.f : rescale / row_sum;
  }
};

constexpr Index kForwardRows = 256;

struct ForwardTask {
  Index sequence, kv_head;
  Range rows;
};

template <class F> struct Forward {
  const Problem& problem;
  const Results& results;
  Index most_rows;
  Index dim_steps = steps_for<F>(problem.head_dim);  // a head's size in factors
  Matrix<F> q_rows{most_rows, dim_steps}, q_columns{dim_steps, most_rows};
  Matrix<F> k_rows{kKeys, dim_steps}, v_rows{kKeys, steps_for<F>(problem.v_head_dim)};
  LeftFromRows<F> v_columns{kKeys, problem.v_head_dim};
  Matrix<float> out_columns{problem.v_head_dim, most_rows}, out_rows{most_rows, problem.v_head_dim};
  Buffer<float> scores{kKeys * kPanel}, row_maxes{kForwardRows}, row_sums{kForwardRows};
  Buffer<F> weights{kKeys * kPanel};
  Scorer<kForwardRows> scorer{problem};
  AmxScope amx{};

  // Turns the products of one vector of rows into weights, and rescales what those rows have summed so far.
  void online_softmax(const Sequence& sequence, Index lane, Range keys) {
    float* column = scores.data() + lane % kPanel;
    const Vec factor = splat(scorer.score(sequence, lane, keys, column, nullptr)), old_max = load(&row_maxes[lane]);
    const Index count = keys.size();
    Vec even = load(column), odd = load(column + (count - 1) * kPanel);
    for (Index i = 1; i + 1 < count; i += 2) {
      odd = max(odd, load(column + i * kPanel));
      even = max(even, load(column + (i + 1) * kPanel));
    }
    const Vec row_max = max(old_max, max(even, odd) * factor), base = finite_or_zero(row_max);

    Vec row_sum{};
    const auto weight = [=, &row_sum](Index i) TW_LAMBDA {
      const Vec result = exp_bounded(load(column + i * kPanel) * factor - base);
      row_sum += result;
      return result;
    };
    F* target = weights.data() + lane % kPanel;
    if (problem.seed) {
      store_column(target, count,
                   [&](Index i) TW_LAMBDA { return weight(i) * scorer.gains(sequence, lane, keys.begin + i); });
    } else {
      store_column(target, count, weight);
    }

    const Vec rescale = exp_bounded(old_max - base);
    store(&row_sums[lane], fma(load(&row_sums[lane]), rescale, row_sum));
    store(&row_maxes[lane], row_max);
    if (reduce_sum(1.f - rescale) != 0) scale_column(lane, rescale);
  }

  void scale_column(Index lane, Vec factor) const {
    float* at = out_columns[0] + lane;
    for (Index remaining = problem.v_head_dim, pitch = out_columns.pitch; remaining > 0; --remaining, at += pitch)
      store(at, load(at) * factor);
  }

  void attend(const WorkUnit& unit, Range rows, Range block, Index ahead) {
    LeftOperand<F> values{};
    for (Index first = 0; first < rows.size(); first += kPanel) {
      const Range panel = rows.part(first, kPanel), keys = aligned_cover<F>(unit.keys_of(panel), block);
      if (!scorer.prepare_mask(unit, panel, keys)) continue;
      if (!values.data) {
        pack_rows(problem.k.dtype, unit.key_rows(problem.k), block, problem.head_dim, k_rows, ahead);
        pack_rows(problem.v.dtype, unit.key_rows(problem.v), block, problem.v_head_dim, v_rows, ahead);
        values = v_columns.of(v_rows, block.size(), problem.v_head_dim);
      }
      const Index skipped = keys.begin - block.begin;
      multiply_heads<F>(problem, {k_rows[skipped], k_rows.pitch, 1}, {q_columns[0] + first, q_columns.pitch},
                        keys.size(), panel.size(), dim_steps, scores.data());
      for (Index lane = first; lane < first + panel.size(); lane += kLanes) online_softmax(unit.sequence, lane, keys);
      multiply<F>(values.after(steps_for<F>(skipped)), {weights.data(), kPanel}, problem.v_head_dim, panel.size(),
                  steps_for<F>(keys.size()), {out_columns[0] + first, out_columns.pitch}, true);
    }
  }

  void run(const ForwardTask& task) {
    const WorkUnit unit{problem, problem.sequences[task.sequence], task.kv_head};
    const Range rows = task.rows, seen = unit.keys_of(rows);
    const Index lanes = round_up(rows.size(), kLanes);
    pack_rows(problem.q.dtype, unit.query_rows(problem.q), rows, problem.head_dim, q_rows);
    transpose_into(q_rows, rows.size(), dim_steps, q_columns);
    scorer.start(unit, rows);
    std::fill_n(row_maxes.data(), lanes, -kInfinity);
    std::fill_n(row_sums.data(), lanes, 0.f);
    std::memset(out_columns[0], 0, problem.v_head_dim * out_columns.pitch * sizeof(float));

    // Blocks lie at multiples of kKeys, so a row's sums do not depend on how the rows were divided.
    for (Index first = seen.begin / kKeys * kKeys; first < seen.end; first += kKeys) {
      const Range block = aligned_cover<F>({first, seen.end}, {first, std::min(first + kKeys, unit.sequence.k_length)});
      attend(unit, rows, block, seen.end - block.end);
    }

    for (Index i = 0; i < rows.size(); ++i)
      row_sums[i] = results.finish(unit, rows.begin + i, row_maxes[i], row_sums[i]);
    for (Index lane = 0; lane < lanes; lane += kLanes) scale_column(lane, load(&row_sums[lane]));
    transpose_into(out_columns, problem.v_head_dim, rows.size(), out_rows);
    unpack_rows(out_rows, 1.f, results.out.dtype, unit.query_rows(results.out), rows, problem.v_head_dim);
  }
};

}  // namespace tw::TW_ISA::attention
