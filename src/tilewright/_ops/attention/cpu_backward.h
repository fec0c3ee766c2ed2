// The backward pass. A task with a whole unit needs five products. To occupy more threads a unit is cut into tasks for
// dq alone and tasks for dk and dv alone, at seven products. Both ways add in the same order and give the same bits.
#pragma once

#include <cmath>

#include "cpu_scores.h"

namespace tw::TW_ISA::attention {

struct Gradients {
  Tensor dout, dlse, out, lse, residue, dq, dk, dv, dscores, dslopes;
  float* sink_shares;  // each row's share of its sink's gradient, or null
};

constexpr Index kBackwardRows = 128;
constexpr Index kShort = 64;  // _SHORT in gpu_portable_backward.py

// `rows` starts at a multiple of kBackwardRows, and `keys` at one of kKeys.
struct BackwardTask {
  Index sequence, kv_head;
  Range rows, keys;
  bool for_queries, for_keys;
};

// A row's sums for its ALiBi slope's gradient. The scores' gradients and the sink's should add up to the LSE's; what
// they miss by is the rounding of the saved output, which long distances would magnify, so it is taken out again.
struct SlopeSums {
  Vec dscore_distance, dscore, weight_distance;
  float gradient(int lane, float dsink, float dlse) const {
    return (dscore[lane] + dsink - dlse) * weight_distance[lane] - dscore_distance[lane];
  }
};

template <class F> struct Backward {
  static constexpr Index kRows = kBackwardRows;
  const Problem& problem;
  const Gradients& grads;
  Index most_keys;
  Index head_dim = problem.head_dim, v_head_dim = problem.v_head_dim, dim_steps = steps_for<F>(head_dim),
        v_dim_steps = steps_for<F>(v_head_dim);
  Matrix<F> q_rows{kRows, dim_steps}, q_columns{dim_steps, kRows}, dout_rows{kRows, v_dim_steps},
      dout_columns{v_dim_steps, kRows};
  Matrix<F> k_rows{kKeys, dim_steps}, v_rows{kKeys, v_dim_steps};
  PairedRows<F> q_paired{kRows, head_dim}, dout_paired{kRows, v_head_dim};
  LeftFromRows<F> k_columns{kKeys, head_dim};
  Matrix<F> weights{kKeys, steps_for<F>(kRows)}, dproducts{kKeys, steps_for<F>(kRows)};
  Matrix<float> dq_columns{head_dim, kRows}, dq_rows{kRows, head_dim}, dk{most_keys, head_dim},
      dv{most_keys, v_head_dim};
  Buffer<float> scores{kKeys * kPanel}, dweights{kKeys * kPanel}, derivatives{kKeys * kPanel};
  Buffer<F> dproduct_columns{kKeys * kPanel};
  Buffer<float> offsets{kRows}, residues{kRows}, deltas{kRows};
  Buffer<SlopeSums> slope_sums{kRows / kLanes};
  Scorer<kRows> scorer{problem};
  AmxScope amx{};

  // Each row's LSE, and its delta: the weighted mean of its weights' gradient.
  void load_statistics(const WorkUnit& unit, Range rows) {
    for (const Buffer<float>* buffer : {&offsets, &residues, &deltas}) std::fill_n(buffer->data(), kRows, 0.f);
    std::fill_n(slope_sums.data(), kRows / kLanes, SlopeSums{});
    with_float_type(grads.out.dtype, [&]<class T>(T) {
      for (Index i = 0; i < rows.size(); ++i) {
        const Index row = rows.begin + i, at = unit.statistic(row);
        if (grads.lse.as<float>()[at] == -kInfinity) continue;
        const T* out = reinterpret_cast<T*>(unit.query_row(grads.out, row));
        const T* dout = reinterpret_cast<T*>(unit.query_row(grads.dout, row));
        Vec sum{};
        for_each_vector(v_head_dim, [=, &sum](Index j, auto lanes)
                                        TW_LAMBDA { sum = fma(load(out + j, lanes), load(dout + j, lanes), sum); });
        deltas[i] = reduce_sum(sum) - (grads.dlse ? grads.dlse.as<float>()[at] : 0.f);
        offsets[i] = grads.lse.as<float>()[at];
        if (grads.residue) residues[i] = grads.residue.as<float>()[at];
      }
    });
  }

  // Those deltas again, from the weights themselves. The saved output is rounded to 16 bits, and with few queries or
  // keys that error neither averages out nor is small beside the gradients.
  void refine_deltas(const WorkUnit& unit, Range rows) {
    const Range seen = unit.keys_of(rows);
    for (Index i = 0; i < rows.size(); ++i)
      deltas[i] = grads.dlse ? -grads.dlse.as<float>()[unit.statistic(rows.begin + i)] : 0.f;
    for (Index start = seen.begin / kKeys * kKeys; start < seen.end; start += kKeys) {
      const Range block{start, std::min(start + kKeys, seen.end)};
      pack_keys(unit, block, seen.end - block.end);
      for (Index first = 0; first < rows.size(); first += kPanel) {
        const Range panel = rows.part(first, kPanel), keys = aligned_cover<F>(unit.keys_of(panel), block);
        if (!scorer.prepare_mask(unit, panel, keys)) continue;
        multiply_panel(first, panel.size(), keys.begin - block.begin, keys.size());
        for (Index lane = first; lane < first + panel.size(); lane += kLanes) add_to_deltas(unit, lane, keys);
      }
    }
    for (Index i = 0; i < rows.size(); ++i) {
      if (grads.lse.as<float>()[unit.statistic(rows.begin + i)] == -kInfinity) deltas[i] = 0;
    }
    std::fill(deltas.data() + rows.size(), deltas.data() + kRows, 0.f);
  }

  void add_to_deltas(const WorkUnit& unit, Index lane, Range keys) {
    float* score = scores.data() + lane % kPanel;
    const float *dweight = dweights.data() + lane % kPanel,
                factor = scorer.score(unit.sequence, lane, keys, score, nullptr);
    Vec sum{};
    for (Index i = 0; i < keys.size(); ++i) {
      const Vec weight = exp_bounded(load(score + i * kPanel) * factor - load(&offsets[lane]) - load(&residues[lane]));
      const Vec gain = problem.seed ? scorer.gains(unit.sequence, lane, keys.begin + i) : splat(1.f);
      sum = fma(weight * gain, load(dweight + i * kPanel), sum);
    }
    store(&deltas[lane], load(&deltas[lane]) + sum);
  }

  void pack_keys(const WorkUnit& unit, Range block, Index ahead) {
    pack_rows(problem.k.dtype, unit.key_rows(problem.k), block, head_dim, k_rows, ahead);
    pack_rows(problem.v.dtype, unit.key_rows(problem.v), block, v_head_dim, v_rows, ahead);
  }

  // Fills `scores` and `dweights` for the panel at row `first`, and `count` of the packed keys after `skipped`.
  void multiply_panel(Index first, Index rows, Index skipped, Index count) {
    multiply_heads<F>(problem, {k_rows[skipped], k_rows.pitch, 1}, {q_columns[0] + first, q_columns.pitch}, count, rows,
                      dim_steps, scores.data());
    multiply_heads<F>(problem, {v_rows[skipped], v_rows.pitch, 1}, {dout_columns[0] + first, dout_columns.pitch}, count,
                      rows, v_dim_steps, dweights.data());
  }

  // The weights of one vector of rows, and the gradient of their products. `skipped` keys of the block come first.
  template <bool kPlain>
  void differentiate(const WorkUnit& unit, Range rows, Index lane, Range keys, Index skipped, bool for_queries) {
    const Index column = lane % kPanel, pitch = weights.pitch;
    const float *score = scores.data() + column, *dweight = dweights.data() + column;
    const Vec factor =
        splat(scorer.score(unit.sequence, lane, keys, scores.data() + column, derivatives.data() + column));
    const Vec offset = load(&offsets[lane]), residue = load(&residues[lane]), delta = load(&deltas[lane]);
    F *weight_rows = weights[skipped], *dproduct_rows = dproducts[skipped];
    float* dscore_rows[kLanes];
    const Index stored = !kPlain && grads.dscores && for_queries ? std::min<Index>(kLanes, rows.size() - lane) : 0;
    for (Index i = 0; i < stored; ++i) {
      dscore_rows[i] =
          grads.dscores.as<float>() + unit.statistic(rows.begin + lane + i) * problem.k.size(2) + keys.begin;
    }
    SlopeSums& sums = slope_sums[lane / kLanes];
    store_column(dproduct_columns.data() + column, keys.size(), [&, factor, offset, delta](Index i) TW_LAMBDA {
      const Vec exponent = load(score + i * kPanel) * factor - offset,
                weight = exp_bounded(kPlain ? exponent : exponent - residue);
      const Vec gain = !kPlain && problem.seed ? scorer.gains(unit.sequence, lane, keys.begin + i) : splat(1.f);
      Vec dscore = weight * (load(dweight + i * kPanel) * gain - delta);
      if constexpr (!kPlain) {
        for (Index row = 0; row < stored; ++row) dscore_rows[row][i] = dscore[row];
        if (grads.dslopes) {
          const Vec distance = scorer.distance(unit.sequence, lane, keys.begin + i);
          sums = {fma(dscore, distance, sums.dscore_distance), sums.dscore + dscore,
                  fma(weight, distance, sums.weight_distance)};
        }
        if (problem.params.softcap != 0) dscore *= load(&derivatives[column + i * kPanel]);
      }
      store_in_row(weight_rows + i * pitch, lane, weight * gain);
      store_in_row(dproduct_rows + i * pitch, lane, dscore);
      return dscore;
    });
  }

  // Fills `weights` and `dproducts` for a block of keys, and adds to dq. False if the rows see none of the block.
  bool visit_panels(const WorkUnit& unit, Range rows, Range block, bool for_queries) {
    const bool plain = !problem.seed && !grads.residue && !grads.dslopes && problem.params.softcap == 0;
    LeftOperand<F> k_steps{};
    for (Index first = 0; first < rows.size(); first += kPanel) {
      const Range panel = rows.part(first, kPanel), keys = aligned_cover<F>(unit.keys_of(panel), block);
      const bool visible = scorer.prepare_mask(unit, panel, keys);
      const Index skipped = visible ? keys.begin - block.begin : 0, count = visible ? keys.size() : 0;
      for (const Range hidden : {Range{0, skipped}, Range{skipped + count, block.size()}}) {
        for (Index key = hidden.begin; key < hidden.end; ++key) {
          for (Index lane = first; lane < first + kPanel; lane += kLanes) {
            store_in_row(weights[key], lane, Vec{});
            store_in_row(dproducts[key], lane, Vec{});
          }
        }
      }
      if (!visible) continue;
      if (!k_steps.data) {
        pack_keys(unit, block, unit.keys_of(rows).end - block.end);
        k_steps = k_columns.of(k_rows, block.size(), head_dim);
      }
      multiply_panel(first, panel.size(), skipped, count);
      for (Index lane = first; lane < first + panel.size(); lane += kLanes) {
        if (plain) differentiate<true>(unit, rows, lane, keys, skipped, for_queries);
        else differentiate<false>(unit, rows, lane, keys, skipped, for_queries);
      }
      if (!for_queries) continue;
      multiply<F>(k_steps.after(steps_for<F>(skipped)), {dproduct_columns.data(), kPanel}, head_dim, panel.size(),
                  steps_for<F>(count), {dq_columns[0] + first, dq_columns.pitch}, true);
    }
    return k_steps.data;
  }

  // sums[key] += Σ left[key][row] · right[row], where each run of keys takes only the rows that see it.
  void add_to_keys(const WorkUnit& unit, Range rows, Range block, const Matrix<F>& left, const Matrix<F>& right,
                   Index columns, MatrixView<float> sums) const {
    const bool whole = unit.rows_of({block.end - 1, block.end}).begin <= rows.begin &&
                       unit.rows_of({block.begin, block.begin + 1}).end >= rows.end;
    const Index keys_at_once = whole ? kKeys : kKeys / 2;
    for (Index first = 0; first < block.size(); first += keys_at_once) {
      const Range keys = block.part(first, keys_at_once), seeing = aligned_cover<F>(unit.rows_of(keys), rows);
      if (seeing.size() == 0) continue;
      const Index step = (seeing.begin - rows.begin) / kDepthPerStep<F>,
                  steps = steps_for<F>(seeing.end - rows.begin) - step;
      multiply<F>({left[first] + step, left.pitch, 1}, {right[step], right.pitch}, keys.size(), columns, steps,
                  {sums.data + first * sums.pitch, sums.pitch}, true);
    }
  }

  void visit_rows(const WorkUnit& unit, const BackwardTask& task, Range rows) {
    const Range seen = unit.keys_of(rows).within(task.keys);
    if (seen.size() == 0 && !task.for_queries) return;
    pack_rows(problem.q.dtype, unit.query_rows(problem.q), rows, head_dim, q_rows);
    pack_rows(problem.q.dtype, unit.query_rows(grads.dout), rows, v_head_dim, dout_rows);
    transpose_into(q_rows, rows.size(), dim_steps, q_columns);
    transpose_into(dout_rows, rows.size(), v_dim_steps, dout_columns);
    const Matrix<F>& q_steps = q_paired.of(q_rows, rows.size(), head_dim);
    const Matrix<F>& dout_steps = dout_paired.of(dout_rows, rows.size(), v_head_dim);
    load_statistics(unit, rows);
    scorer.start(unit, rows);
    if (problem.q.dtype != DType::f32 && std::min(unit.sequence.q_length, unit.sequence.k_length) <= kShort)
      refine_deltas(unit, rows);
    if (task.for_queries) std::memset(dq_columns[0], 0, head_dim * dq_columns.pitch * sizeof(float));

    for (Index first = seen.begin / kKeys * kKeys; first < seen.end; first += kKeys) {
      const Range block{first, std::min(first + kKeys, seen.end)};
      if (!visit_panels(unit, rows, block, task.for_queries) || !task.for_keys) continue;
      add_to_keys(unit, rows, block, weights, dout_steps, v_head_dim, {dv[first - task.keys.begin], dv.pitch});
      add_to_keys(unit, rows, block, dproducts, q_steps, head_dim, {dk[first - task.keys.begin], dk.pitch});
    }

    if (!task.for_queries) return;
    transpose_into(dq_columns, head_dim, rows.size(), dq_rows);
    unpack_rows(dq_rows, problem.params.scale, grads.dq.dtype, unit.query_rows(grads.dq), rows, head_dim);
    for (Index i = 0; (grads.dslopes || grads.sink_shares) && i < rows.size(); ++i) {
      const Index at = unit.statistic(rows.begin + i);
      const float sink = problem.sink(unit.head(rows.begin + i));
      const float dsink = problem.sinks ? -std::exp(sink - offsets[i] - residues[i]) * deltas[i] : 0.f;
      if (grads.sink_shares) grads.sink_shares[at] = dsink;
      if (!grads.dslopes) continue;
      grads.dslopes.as<float>()[at] =
          slope_sums[i / kLanes].gradient(i % kLanes, dsink, grads.dlse ? grads.dlse.as<float>()[at] : 0.f);
    }
  }

  void run(const BackwardTask& task) {
    const WorkUnit unit{problem, problem.sequences[task.sequence], task.kv_head};
    const Range keys = task.for_keys ? task.keys : Range{0, 0};
    std::fill_n(dk[0], keys.size() * dk.pitch, 0.f);
    std::fill_n(dv[0], keys.size() * dv.pitch, 0.f);
    for (Index first = task.rows.begin; first < task.rows.end; first += kRows)
      visit_rows(unit, task, task.rows.within({first, first + kRows}));
    unpack_rows(dk, problem.params.scale, grads.dk.dtype, unit.key_rows(grads.dk), keys, head_dim);
    unpack_rows(dv, 1.f, grads.dv.dtype, unit.key_rows(grads.dv), keys, v_head_dim);
  }
};

}  // namespace tw::TW_ISA::attention
