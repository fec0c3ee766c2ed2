// The row skeleton. Rows are cut into pieces of a fixed length, so that a few wide ones still use every core and no
// sum depends on the thread count.
#include <cmath>

#include "_ops/losses/staging.h"
#include "formulas.h"

namespace tw::TW_ISA::losses::rows {
namespace {

constexpr Index kPiece = 16 * kBlock;

// What a run of a row adds up to. For a softmax, the first sum is relative to exp(row_max).
struct Totals {
  float row_max = -kLargest;
  std::array<float, 3> sums{};
};

struct Problem {
  TensorList operands;
  const int64_t* labels;  // may be null
  Index rows = operands[0].rows(), width = operands[0].size(-1), pieces = std::max<Index>(1, ceil_div(width, kPiece));

  Index label(Index row) const { return labels ? labels[row] : -1; }

  // Calls body(row, first column, end column) for every piece.
  template <class Body> void for_each_piece(Body body) const {
    parallel_for(rows * pieces, std::min(width, kPiece) + 32, [&](Index begin, Index end) {
      for (Index index = begin, row = begin / pieces, piece = begin % pieces; index < end; ++index) {
        body(row, piece * kPiece, std::min(width, (piece + 1) * kPiece));
        if (++piece == pieces) piece = 0, ++row;
      }
      finish_streaming();
    });
  }
};

struct Results {
  TensorList tensors;
  std::array<bool, 3> streaming;
};

// A block of one row of each operand and of its gradient, through float32 scratch.
template <int kOperands> struct StagedBlock {
  static constexpr Index kLength = kBlock;
  Scratch staged[kOperands];

  TW_INLINE void read(const Problem& problem, Index row, Index column, Index count) {
    for (int slot = 0; slot < kOperands; ++slot) {
      stage(problem.operands[slot], row_offset(problem.operands[slot], row) + column, count, staged[slot]);
    }
  }
  TW_INLINE Vec at(int slot, Index i, auto) const { return load(staged[slot].values + i); }

  TW_INLINE void set_targets(const Results&, Index) {}
  TW_INLINE void put(int slot, Index i, Vec value, auto) { store(staged[slot].values + i, value); }
  TW_INLINE void flush(const Results& results, Index offset, Index count) const {
    for (int slot = 0; slot < kOperands; ++slot) {
      if (results.tensors[slot]) unstage(results.tensors[slot], offset, count, staged[slot], results.streaming[slot]);
    }
  }
};

// The same in place, for operands that are all T.
template <int kOperands, class T> struct DirectBlock {
  static constexpr Index kLength = kPiece;
  const T* sources[kOperands];
  T* targets[kOperands];

  TW_INLINE void read(const Problem& problem, Index row, Index column, Index) {
#pragma GCC unroll 3
    for (int slot = 0; slot < kOperands; ++slot) sources[slot] = problem.operands[slot].row<T>(row) + column;
  }
  TW_INLINE Vec at(int slot, Index i, auto lanes) const {
    prefetch_ahead(sources[slot] + i);
    return load(sources[slot] + i, lanes);
  }

  TW_INLINE void set_targets(const Results& results, Index offset) {
#pragma GCC unroll 3
    for (int slot = 0; slot < kOperands; ++slot) {
      targets[slot] = results.tensors[slot] ? results.tensors[slot].as<T>() + offset : nullptr;
    }
  }
  TW_INLINE void put(int slot, Index i, Vec value, auto lanes) {
    if (targets[slot]) store(targets[slot] + i, value, lanes);
  }
  TW_INLINE void flush(const Results&, Index, Index) const {}
};

// Calls body(block) with the kind of block that suits the formula and the operands.
template <class F, class Body> TW_INLINE void with_block(const Problem& problem, Body body) {
  if constexpr (F::kLight) {
    const DType dtype = problem.operands[0].dtype;
    bool alike = true;
    for (int slot = 1; slot < F::kOperands; ++slot) alike &= problem.operands[slot].dtype == dtype;
    if (alike) {
      return with_float_type(dtype, [&]<class T>(T) TW_LAMBDA {
        DirectBlock<F::kOperands, T> block;
        body(block);
      });
    }
  }
  StagedBlock<F::kOperands> block;
  body(block);
}

template <class F> TW_INLINE Three operands_at(const auto& block, Index i, auto lanes) {
  Three x{};
#pragma GCC unroll 3
  for (int slot = 0; slot < F::kOperands; ++slot) x[slot] = block.at(slot, i, lanes);
  return x;
}

float exp_one(float x) { return exp_bounded(splat(x))[0]; }

// Hides the label's logit, and gives the largest of the others and `row_max`. It stays finite, so that x - row_max is
// no NaN.
float update_max(float* logits, Index count, Index label, float row_max) {
  if (label >= 0 && label < count) logits[label] = -kInfinity;
  const auto step = [=](Vec most, Index i, auto lanes)
                        TW_LAMBDA { return max(pad(load(logits + i), lanes, -kLargest), most); };
  const float most = reduce_max(fold_vectors(0, count, splat(row_max), step, [](Vec a, Vec b) { return max(a, b); }));
  return most > row_max ? std::min(most, kLargest) : row_max;
}

template <class F> struct SumTerms {
  static Totals run(const Problem& problem, Index row, Index begin, Index end, float side) {
    Totals totals;
    with_block<F>(problem, [&](auto& block) TW_LAMBDA { totals = over(block, problem, row, begin, end, side); });
    return totals;
  }

  static TW_INLINE Totals over(auto& block, const Problem& problem, Index row, Index begin, Index end, float side) {
    Totals totals;
    Three even{}, odd{};  // two chains of additions
    for (Index column = begin; column < end; column += block.kLength) {
      const Index count = std::min(block.kLength, end - column);
      block.read(problem, row, column, count);
      if constexpr (F::kSoftmax) {
        const float row_max = update_max(block.staged[0].values, count, problem.label(row) - column, totals.row_max);
        if (row_max > totals.row_max && column > begin) {
          const float rescale = exp_one(totals.row_max - row_max);
          even[0] *= rescale, odd[0] *= rescale;
        }
        totals.row_max = row_max;
      }
      const auto add = [&, row_max = splat(totals.row_max)](Three& sums, Index i, auto lanes) TW_LAMBDA {
        const Three terms = F::terms(operands_at<F>(block, i, lanes), splat(side), row_max);
#pragma GCC unroll 3
        for (int k = 0; k < F::kSums; ++k) sums[k] += pad(terms[k], lanes, 0.f);
      };
      Index i = 0;
      for (; i + 2 * kLanes <= count; i += 2 * kLanes) add(even, i, Full{}), add(odd, i + kLanes, Full{});
      for (; i < count; i += kLanes) add(even, i, Partial{static_cast<int>(std::min<Index>(count - i, kLanes))});
    }
#pragma GCC unroll 3
    for (int k = 0; k < F::kSums; ++k) totals.sums[k] = reduce_sum(even[k] + odd[k]);
    return totals;
  }
};

template <class F> struct Summarize {
  static RowSummary run(const RowSums& row) { return F::summary(row); }
};

Totals merge(const Totals* pieces, Index count) {
  if (count == 1) return pieces[0];
  float row_max = -kLargest;
  for (Index i = 0; i < count; ++i) row_max = std::max(row_max, pieces[i].row_max);
  double sums[3] = {};
  for (Index i = 0; i < count; ++i) {
    for (int k = 0; k < 3; ++k) sums[k] += double{pieces[i].sums[k]} * (k ? 1.f : exp_one(pieces[i].row_max - row_max));
  }
  return {row_max, {static_cast<float>(sums[0]), static_cast<float>(sums[1]), static_cast<float>(sums[2])}};
}

float load_label_logit(const Problem& problem, Index row) {
  const Tensor& logits = problem.operands[0];
  float label_logit = 0;
  with_float_type(logits.dtype, [&]<class T>(T) { label_logit = load_one(logits.row<T>(row) + problem.label(row)); });
  return label_logit;
}

void row_loss_forward(TensorList operands, Tensor side, Tensor labels, Tensor loss, Tensor saved, int formula,
                      int reduction, float fill, float constant) {
  const Problem problem{operands, labels.as<int64_t>()};
  const Index rows = problem.rows, pieces = problem.pieces, blocks = ceil_div(rows, kBlock);
  for (Index row = 0; labels && row < rows; ++row) {
    const long long label = problem.label(row), last = problem.width - 1;
    if (label < 0 || label > last) fail_index("focal_loss: targets must be between 0 and %lld; got %lld", last, label);
  }
  Buffer<Scratch> side_blocks(blocks);
  for (Index block = 0; block < blocks; ++block) {
    if (side) stage(side, block * kBlock, std::min(kBlock, rows - block * kBlock), side_blocks[block]);
    else std::fill_n(side_blocks[block].values, kBlock, fill);
  }
  const float* sides = reinterpret_cast<const float*>(side_blocks.data());

  const auto sum_terms = kFormulas<SumTerms>.at(formula);
  Buffer<Totals> totals(rows * pieces);
  problem.for_each_piece([&](Index row, Index begin, Index end) {
    totals[row * pieces + begin / kPiece] = sum_terms(problem, row, begin, end, sides[row]);
  });

  const auto summarize = kFormulas<Summarize>.at(formula);
  Buffer<double> sums(blocks);
  parallel_for(blocks, kBlock * 8, [&](Index begin, Index end) {
    for (Index block = begin; block < end; ++block) {
      const Index first = block * kBlock;
      Vec sum{};
      for (Index top = first; top < std::min(rows, first + kBlock); top += kLanes) {
        const Partial lanes{static_cast<int>(std::min<Index>(kLanes, rows - top))};
        RowSums row{Three{}, load(sides + top), Vec{}, Vec{}, constant};
        for (int lane = 0; lane < lanes.count; ++lane) {
          const Totals merged = merge(&totals[(top + lane) * pieces], pieces);
          for (int k = 0; k < 3; ++k) row.sums[k][lane] = merged.sums[k];
          row.row_max[lane] = merged.row_max;
          if (labels) row.label_logit[lane] = load_label_logit(problem, top + lane);
        }
        const RowSummary summary = summarize(row);
        if (reduction == kNone) store(loss.as<float>() + top, summary.loss, lanes);
        sum += pad(summary.loss, lanes, 0.f);
        store(saved.as<float>() + top, summary.side_derivative, lanes);
        for (int k = 0; k < 3; ++k) store(saved.as<float>() + (k + 1) * rows + top, summary.saved[k], lanes);
      }
      sums[block] = reduce_sum(sum);
    }
  });
  if (reduction != kNone) *loss.as<float>() = reduce_parts(sums.data(), blocks, reduction, rows);
}

template <class F> struct WriteGradients {
  static void run(const Problem& problem, Index row, Index begin, Index end, const float* saved, float grad,
                  const Results& results) {
    const Three kept{splat(saved[problem.rows]), splat(saved[2 * problem.rows]), splat(saved[3 * problem.rows])};
    with_block<F>(problem, [=, &problem, &results](auto& block) TW_LAMBDA {
      for (Index column = begin; column < end; column += block.kLength) {
        const Index count = std::min(block.kLength, end - column), offset = row * problem.width + column;
        const Index label = std::clamp<Index>(problem.label(row) - column, -1, count);
        block.read(problem, row, column, count);
        block.set_targets(results, offset);
        for_each_vector(count, [=, &block](Index i, auto lanes) TW_LAMBDA {
          const Three derivatives =
              F::derivatives(operands_at<F>(block, i, lanes), kept, lane_numbers() == static_cast<int>(label - i));
#pragma GCC unroll 3
          for (int slot = 0; slot < F::kOperands; ++slot) block.put(slot, i, derivatives[slot] * grad, lanes);
        });
        block.flush(results, offset, count);
      }
    });
  }
};

void row_loss_backward(Tensor grad, Tensor saved, TensorList operands, Tensor labels, TensorList tensors, int formula,
                       int reduction) {
  const Problem problem{operands, labels.as<int64_t>()};
  const Results results{tensors, {prepare_output(tensors[0]), prepare_output(tensors[1]), prepare_output(tensors[2])}};
  const float scale = reduction == kMean ? 1.0 / problem.rows : 1;
  const auto write_gradients = kFormulas<WriteGradients>.at(formula);
  const Tensor& side_result = tensors[3];
  problem.for_each_piece([&](Index row, Index begin, Index end) {
    const float incoming = grad.as<float>()[reduction == kNone ? row : 0] * scale, *kept = saved.as<float>() + row;
    write_gradients(problem, row, begin, end, kept, incoming, results);
    if (side_result && begin == 0) {
      with_float_type(side_result.dtype, [&]<class T>(T) { store_one(side_result.as<T>() + row, *kept * incoming); });
    }
  });
}

TW_EXPORT(row_loss_forward);
TW_EXPORT(row_loss_backward);

}  // namespace
}  // namespace tw::TW_ISA::losses::rows
