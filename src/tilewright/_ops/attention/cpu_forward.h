// The forward pass: a block of rows walks over its keys, with a running maximum and sum for each row.
#pragma once

#include <cmath>

#include "cpu_scores.h"

namespace tw::TW_ISA::attention {

struct Results {
  Tensor out, lse, residue;

  // Stores a row's LSE, and returns the factor that normalises its weighted sum.
  float finish(const Unit& unit, Index row, float peak, float total) const {
    if (total == 0 && sees_any_key(unit, row)) total = NAN;  // every score is -inf
    const float logarithm = total == 0 ? 0.f : std::log(total), rounded = peak + logarithm;
    lse.as<float>()[unit.statistic(row)] = rounded;
    if (residue) residue.as<float>()[unit.statistic(row)] = total == 0 ? 0.f : (peak - rounded) + logarithm;
    return total == 0 ? 0.f : 1 / total;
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
  Index depth = steps_for<F>(problem.width);
  Matrix<F> q_rows{most_rows, depth}, q_columns{depth, most_rows};
  Matrix<F> k_rows{kKeys, depth}, v_rows{kKeys, steps_for<F>(problem.v_width)};
  Columns<F> v_columns{kKeys, problem.v_width};
  Matrix<float> out_columns{problem.v_width, most_rows}, out_rows{most_rows, problem.v_width};
  Buffer<float> scores{kKeys * kPanel}, peaks{kForwardRows}, totals{kForwardRows};
  Buffer<F> weights{kKeys * kPanel};
  Scorer<kForwardRows> scorer{problem};
  AmxScope amx{};

  // Turns the products of one vector of rows into weights, and rescales what those rows have summed so far.
  void weigh(const Sequence& sequence, Index lane, Range keys) {
    float* column = scores.data() + lane % kPanel;
    const Vec factor = splat(scorer.score(sequence, lane, keys, column, nullptr)), old_peak = load(&peaks[lane]);
    const Index count = keys.size();
    Vec even = load(column), odd = load(column + (count - 1) * kPanel);
    for (Index i = 1; i + 1 < count; i += 2) {
      odd = max(odd, load(column + i * kPanel));
      even = max(even, load(column + (i + 1) * kPanel));
    }
    const Vec peak = max(old_peak, max(even, odd) * factor), base = finite_or_zero(peak);

    Vec total{};
    const auto weight = [=, &total](Index i) TW_LAMBDA {
      const Vec result = exp_bounded(load(column + i * kPanel) * factor - base);
      total += result;
      return result;
    };
    F* target = weights.data() + lane % kPanel;
    if (problem.seed) {
      store_down(target, count,
                 [&](Index i) TW_LAMBDA { return weight(i) * scorer.gains(sequence, lane, keys.begin + i); });
    } else {
      store_down(target, count, weight);
    }

    const Vec decay = exp_bounded(old_peak - base);
    store(&totals[lane], fma(load(&totals[lane]), decay, total));
    store(&peaks[lane], peak);
    if (reduce_sum(1.f - decay) != 0) scale_column(lane, decay);
  }

  void scale_column(Index lane, Vec factor) const {
    float* at = out_columns[0] + lane;
    for (Index left = problem.v_width, pitch = out_columns.pitch; left > 0; --left, at += pitch)
      store(at, load(at) * factor);
  }

  void attend(const Unit& unit, Range rows, Range block, Index ahead) {
    Left<F> values{};
    for (Index first = 0; first < rows.size(); first += kPanel) {
      const Range panel = rows.part(first, kPanel), keys = widened<F>(unit.keys_of(panel), block);
      if (!scorer.reveals(unit, panel, keys)) continue;
      if (!values.data) {
        pack_rows(problem.k.dtype, unit.key_rows(problem.k), block, problem.width, k_rows, ahead);
        pack_rows(problem.v.dtype, unit.key_rows(problem.v), block, problem.v_width, v_rows, ahead);
        values = v_columns.of(v_rows, block.size(), problem.v_width);
      }
      const Index skipped = keys.begin - block.begin;
      multiply<F>({k_rows[skipped], k_rows.pitch, 1}, {q_columns[0] + first, q_columns.pitch}, keys.size(),
                  panel.size(), depth, {scores.data(), kPanel}, false);
      for (Index lane = first; lane < first + panel.size(); lane += kLanes) weigh(unit.sequence, lane, keys);
      multiply<F>(values.after(steps_for<F>(skipped)), {weights.data(), kPanel}, problem.v_width, panel.size(),
                  steps_for<F>(keys.size()), {out_columns[0] + first, out_columns.pitch}, true);
    }
  }

  void run(const ForwardTask& task) {
    const Unit unit{problem, problem.sequences[task.sequence], task.kv_head};
    const Range rows = task.rows, seen = unit.keys_of(rows);
    const Index lanes = round_up(rows.size(), kLanes);
    pack_rows(problem.q.dtype, unit.query_rows(problem.q), rows, problem.width, q_rows);
    transpose_into(q_rows, rows.size(), depth, q_columns);
    scorer.start(unit, rows);
    std::fill_n(peaks.data(), lanes, -kInfinity);
    std::fill_n(totals.data(), lanes, 0.f);
    std::memset(out_columns[0], 0, problem.v_width * out_columns.pitch * sizeof(float));

    // Blocks lie at multiples of kKeys, so a row's sums do not depend on how the rows were divided.
    for (Index first = seen.begin / kKeys * kKeys; first < seen.end; first += kKeys) {
      const Range block = widened<F>({first, seen.end}, {first, std::min(first + kKeys, unit.sequence.k_length)});
      attend(unit, rows, block, seen.end - block.end);
    }

    for (Index i = 0; i < rows.size(); ++i) totals[i] = results.finish(unit, rows.begin + i, peaks[i], totals[i]);
    for (Index lane = 0; lane < lanes; lane += kLanes) scale_column(lane, load(&totals[lane]));
    transpose_into(out_columns, problem.v_width, rows.size(), out_rows);
    unpack_rows(out_rows, 1.f, results.out.dtype, unit.query_rows(results.out), rows, problem.v_width);
  }
};

}  // namespace tw::TW_ISA::attention
