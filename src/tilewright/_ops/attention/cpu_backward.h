// The backward pass. A task with a whole unit needs five products. To occupy more threads a unit is cut into tasks for
// dq alone and tasks for dk and dv alone, at seven products. Both ways add in the same order and give the same bits.
#pragma once

#include "cpu_scores.h"

namespace tw::TW_ISA::attention {

struct Gradients {
  Tensor dout, dlse, out, lse, residue, dq, dk, dv, dscores, dslopes;
};

constexpr Index kBackwardRows = 128;
constexpr Index kShort = 64;  // _SHORT in gpu.py

// `rows` starts at a multiple of kBackwardRows, and `keys` at one of kKeys.
struct BackwardTask {
  Index sequence, kv_head;
  Range rows, keys;
  bool for_queries, for_keys;
};

// A row's sums for its ALiBi slope's gradient. The scores' gradients should add up to the LSE's; what they miss by is
// the rounding of the saved output, which long distances would magnify, so it is taken out again.
struct SlopeSums {
  Vec dscore_distance, dscore, weight_distance;
  float gradient(int lane, float dlse) const {
    return (dscore[lane] - dlse) * weight_distance[lane] - dscore_distance[lane];
  }
};

template <class F> struct Backward {
  static constexpr Index kRows = kBackwardRows;
  const Problem& problem;
  const Gradients& grads;
  Index most_keys;
  Index width = problem.width, v_width = problem.v_width, depth = steps_for<F>(width), v_depth = steps_for<F>(v_width);
  Matrix<F> q_rows{kRows, depth}, q_columns{depth, kRows}, dout_rows{kRows, v_depth}, dout_columns{v_depth, kRows};
  Matrix<F> k_rows{kKeys, depth}, v_rows{kKeys, v_depth};
  Across<F> q_across{kRows, width}, dout_across{kRows, v_width};
  Columns<F> k_columns{kKeys, width};
  Matrix<F> weights{kKeys, steps_for<F>(kRows)}, dproducts{kKeys, steps_for<F>(kRows)};
  Matrix<float> dq_columns{width, kRows}, dq_rows{kRows, width}, dk{most_keys, width}, dv{most_keys, v_width};
  Buffer<float> scores{kKeys * kPanel}, dweights{kKeys * kPanel}, derivatives{kKeys * kPanel};
  Buffer<F> dproducts_down{kKeys * kPanel};
  Buffer<float> offsets{kRows}, residues{kRows}, means{kRows};
  Buffer<SlopeSums> slope_sums{kRows / kLanes};
  Scorer<kRows> scorer{problem};
  AmxScope amx{};

  // Each row's LSE, and the weighted mean of its weights' gradient.
  void load_statistics(const Unit& unit, Range rows) {
    for (const Buffer<float>* buffer : {&offsets, &residues, &means}) std::fill_n(buffer->data(), kRows, 0.f);
    std::fill_n(slope_sums.data(), kRows / kLanes, SlopeSums{});
    with_float_type(grads.out.dtype, [&]<class T>(T) {
      for (Index i = 0; i < rows.size(); ++i) {
        const Index row = rows.begin + i, at = unit.statistic(row);
        if (grads.lse.as<float>()[at] == -kInfinity) continue;
        const T* out = reinterpret_cast<T*>(unit.query_row(grads.out, row));
        const T* dout = reinterpret_cast<T*>(unit.query_row(grads.dout, row));
        Vec sum{};
        for_each_vector(v_width, [=, &sum](Index j, auto lanes)
                                     TW_LAMBDA { sum = fma(load(out + j, lanes), load(dout + j, lanes), sum); });
        means[i] = reduce_sum(sum) - (grads.dlse ? grads.dlse.as<float>()[at] : 0.f);
        offsets[i] = grads.lse.as<float>()[at];
        if (grads.residue) residues[i] = grads.residue.as<float>()[at];
      }
    });
  }

  // Those means again, from the weights themselves. The saved output is rounded to 16 bits, and with few queries or
  // keys that error neither averages out nor is small beside the gradients.
  void refine_means(const Unit& unit, Range rows) {
    const Range seen = unit.keys_of(rows);
    for (Index i = 0; i < rows.size(); ++i)
      means[i] = grads.dlse ? -grads.dlse.as<float>()[unit.statistic(rows.begin + i)] : 0.f;
    for (Index start = seen.begin / kKeys * kKeys; start < seen.end; start += kKeys) {
      const Range block{start, std::min(start + kKeys, seen.end)};
      pack_keys(unit, block, seen.end - block.end);
      for (Index first = 0; first < rows.size(); first += kPanel) {
        const Range panel = rows.part(first, kPanel), keys = widened<F>(unit.keys_of(panel), block);
        if (!scorer.reveals(unit, panel, keys)) continue;
        multiply_panel(first, panel.size(), keys.begin - block.begin, keys.size());
        for (Index lane = first; lane < first + panel.size(); lane += kLanes) add_to_means(unit, lane, keys);
      }
    }
    for (Index i = 0; i < rows.size(); ++i) {
      if (grads.lse.as<float>()[unit.statistic(rows.begin + i)] == -kInfinity) means[i] = 0;
    }
    std::fill(means.data() + rows.size(), means.data() + kRows, 0.f);
  }

  void add_to_means(const Unit& unit, Index lane, Range keys) {
    float* score = scores.data() + lane % kPanel;
    const float *dweight = dweights.data() + lane % kPanel,
                factor = scorer.score(unit.sequence, lane, keys, score, nullptr);
    Vec sum{};
    for (Index i = 0; i < keys.size(); ++i) {
      const Vec weight = exp_bounded(load(score + i * kPanel) * factor - load(&offsets[lane]) - load(&residues[lane]));
      const Vec gain = problem.seed ? scorer.gains(unit.sequence, lane, keys.begin + i) : splat(1.f);
      sum = fma(weight * gain, load(dweight + i * kPanel), sum);
    }
    store(&means[lane], load(&means[lane]) + sum);
  }

  void pack_keys(const Unit& unit, Range block, Index ahead) {
    pack_rows(problem.k.dtype, unit.key_rows(problem.k), block, width, k_rows, ahead);
    pack_rows(problem.v.dtype, unit.key_rows(problem.v), block, v_width, v_rows, ahead);
  }

  // Fills `scores` and `dweights` for the panel at row `first`, and `count` of the packed keys after `skipped`.
  void multiply_panel(Index first, Index rows, Index skipped, Index count) {
    multiply<F>({k_rows[skipped], k_rows.pitch, 1}, {q_columns[0] + first, q_columns.pitch}, count, rows, depth,
                {scores.data(), kPanel}, false);
    multiply<F>({v_rows[skipped], v_rows.pitch, 1}, {dout_columns[0] + first, dout_columns.pitch}, count, rows, v_depth,
                {dweights.data(), kPanel}, false);
  }

  // The weights of one vector of rows, and the gradient of their products. `skipped` keys of the block come first.
  template <bool kPlain>
  void differentiate(const Unit& unit, Range rows, Index lane, Range keys, Index skipped, bool for_queries) {
    const Index column = lane % kPanel, pitch = weights.pitch;
    const float *score = scores.data() + column, *dweight = dweights.data() + column;
    const Vec factor =
        splat(scorer.score(unit.sequence, lane, keys, scores.data() + column, derivatives.data() + column));
    const Vec offset = load(&offsets[lane]), residue = load(&residues[lane]), mean = load(&means[lane]);
    F *weight_rows = weights[skipped], *dproduct_rows = dproducts[skipped];
    float* dscore_rows[kLanes];
    const Index stored = !kPlain && grads.dscores && for_queries ? std::min<Index>(kLanes, rows.size() - lane) : 0;
    for (Index i = 0; i < stored; ++i) {
      dscore_rows[i] =
          grads.dscores.as<float>() + unit.statistic(rows.begin + lane + i) * problem.k.size(2) + keys.begin;
    }
    SlopeSums& sums = slope_sums[lane / kLanes];
    store_down(dproducts_down.data() + column, keys.size(), [&, factor, offset, mean](Index i) TW_LAMBDA {
      const Vec exponent = load(score + i * kPanel) * factor - offset,
                weight = exp_bounded(kPlain ? exponent : exponent - residue);
      const Vec gain = !kPlain && problem.seed ? scorer.gains(unit.sequence, lane, keys.begin + i) : splat(1.f);
      Vec dscore = weight * (load(dweight + i * kPanel) * gain - mean);
      if constexpr (!kPlain) {
        for (Index row = 0; row < stored; ++row) dscore_rows[row][i] = dscore[row];
        if (grads.dslopes) {
          const Vec distance = scorer.distance(unit.sequence, lane, keys.begin + i);
          sums = {fma(dscore, distance, sums.dscore_distance), sums.dscore + dscore,
                  fma(weight, distance, sums.weight_distance)};
        }
        if (problem.rules.softcap != 0) dscore *= load(&derivatives[column + i * kPanel]);
      }
      store_along(weight_rows + i * pitch, lane, weight * gain);
      store_along(dproduct_rows + i * pitch, lane, dscore);
      return dscore;
    });
  }

  // Fills `weights` and `dproducts` for a block of keys, and adds to dq. False if the rows see none of the block.
  bool visit_panels(const Unit& unit, Range rows, Range block, bool for_queries) {
    const bool plain = !problem.seed && !grads.residue && !grads.dslopes && problem.rules.softcap == 0;
    Left<F> k_steps{};
    for (Index first = 0; first < rows.size(); first += kPanel) {
      const Range panel = rows.part(first, kPanel), keys = widened<F>(unit.keys_of(panel), block);
      const bool visible = scorer.reveals(unit, panel, keys);
      const Index skipped = visible ? keys.begin - block.begin : 0, count = visible ? keys.size() : 0;
      for (const Range hidden : {Range{0, skipped}, Range{skipped + count, block.size()}}) {
        for (Index key = hidden.begin; key < hidden.end; ++key) {
          for (Index lane = first; lane < first + kPanel; lane += kLanes) {
            store_along(weights[key], lane, Vec{});
            store_along(dproducts[key], lane, Vec{});
          }
        }
      }
      if (!visible) continue;
      if (!k_steps.data) {
        pack_keys(unit, block, unit.keys_of(rows).end - block.end);
        k_steps = k_columns.of(k_rows, block.size(), width);
      }
      multiply_panel(first, panel.size(), skipped, count);
      for (Index lane = first; lane < first + panel.size(); lane += kLanes) {
        if (plain) differentiate<true>(unit, rows, lane, keys, skipped, for_queries);
        else differentiate<false>(unit, rows, lane, keys, skipped, for_queries);
      }
      if (!for_queries) continue;
      multiply<F>(k_steps.after(steps_for<F>(skipped)), {dproducts_down.data(), kPanel}, width, panel.size(),
                  steps_for<F>(count), {dq_columns[0] + first, dq_columns.pitch}, true);
    }
    return k_steps.data;
  }

  // sums[key] += Σ left[key][row] · right[row], where each strip of keys takes only the rows that see it.
  void add_to_keys(const Unit& unit, Range rows, Range block, const Matrix<F>& left, const Matrix<F>& right,
                   Index columns, Block<float> sums) const {
    const bool whole = unit.rows_of({block.end - 1, block.end}).begin <= rows.begin &&
                       unit.rows_of({block.begin, block.begin + 1}).end >= rows.end;
    const Index strip = whole ? kKeys : kKeys / 2;
    for (Index first = 0; first < block.size(); first += strip) {
      const Range keys = block.part(first, strip), seeing = widened<F>(unit.rows_of(keys), rows);
      if (seeing.size() == 0) continue;
      const Index step = (seeing.begin - rows.begin) / kDepthPerStep<F>,
                  steps = steps_for<F>(seeing.end - rows.begin) - step;
      multiply<F>({left[first] + step, left.pitch, 1}, {right[step], right.pitch}, keys.size(), columns, steps,
                  {sums.data + first * sums.pitch, sums.pitch}, true);
    }
  }

  void visit_rows(const Unit& unit, const BackwardTask& task, Range rows) {
    const Range seen = unit.keys_of(rows).within(task.keys);
    if (seen.size() == 0 && !task.for_queries) return;
    pack_rows(problem.q.dtype, unit.query_rows(problem.q), rows, width, q_rows);
    pack_rows(problem.q.dtype, unit.query_rows(grads.dout), rows, v_width, dout_rows);
    transpose_into(q_rows, rows.size(), depth, q_columns);
    transpose_into(dout_rows, rows.size(), v_depth, dout_columns);
    const Matrix<F>& q_steps = q_across.of(q_rows, rows.size(), width);
    const Matrix<F>& dout_steps = dout_across.of(dout_rows, rows.size(), v_width);
    load_statistics(unit, rows);
    scorer.start(unit, rows);
    if (problem.q.dtype != DType::f32 && std::min(unit.sequence.q_length, unit.sequence.k_length) <= kShort)
      refine_means(unit, rows);
    if (task.for_queries) std::memset(dq_columns[0], 0, width * dq_columns.pitch * sizeof(float));

    for (Index first = seen.begin / kKeys * kKeys; first < seen.end; first += kKeys) {
      const Range block{first, std::min(first + kKeys, seen.end)};
      if (!visit_panels(unit, rows, block, task.for_queries) || !task.for_keys) continue;
      add_to_keys(unit, rows, block, weights, dout_steps, v_width, {dv[first - task.keys.begin], dv.pitch});
      add_to_keys(unit, rows, block, dproducts, q_steps, width, {dk[first - task.keys.begin], dk.pitch});
    }

    if (!task.for_queries) return;
    transpose_into(dq_columns, width, rows.size(), dq_rows);
    unpack_rows(dq_rows, problem.rules.scale, grads.dq.dtype, unit.query_rows(grads.dq), rows, width);
    for (Index i = 0; grads.dslopes && i < rows.size(); ++i) {
      const Index at = unit.statistic(rows.begin + i);
      grads.dslopes.as<float>()[at] =
          slope_sums[i / kLanes].gradient(i % kLanes, grads.dlse ? grads.dlse.as<float>()[at] : 0.f);
    }
  }

  void run(const BackwardTask& task) {
    const Unit unit{problem, problem.sequences[task.sequence], task.kv_head};
    const Range keys = task.for_keys ? task.keys : Range{0, 0};
    std::fill_n(dk[0], keys.size() * dk.pitch, 0.f);
    std::fill_n(dv[0], keys.size() * dv.pitch, 0.f);
    for (Index first = task.rows.begin; first < task.rows.end; first += kRows)
      visit_rows(unit, task, task.rows.within({first, first + kRows}));
    unpack_rows(dk, problem.rules.scale, grads.dk.dtype, unit.key_rows(grads.dk), keys, width);
    unpack_rows(dv, 1.f, grads.dv.dtype, unit.key_rows(grads.dv), keys, v_width);
  }
};

}  // namespace tw::TW_ISA::attention
