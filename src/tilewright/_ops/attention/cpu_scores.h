// From the products of queries and keys to scores: the scale, the soft cap, ALiBi, masks, and dropout's bits.
// Scores are held transposed, a key a row and a query a lane, so that softmax needs no sum across lanes.
#pragma once

#include "_kernels/dropout/hash.h"
#include "cpu_matrices.h"

namespace tw::TW_ISA::attention {

constexpr Index kKeys = 96;             // keys packed at a time
constexpr Index kPanel = kTileColumns;  // rows scored at a time

TW_INLINE Vec finite_or_zero(Vec row_max) { return row_max == -kInfinity ? Vec{} : row_max; }

using dropout::mix;

inline float slope_of(const WorkUnit& unit, Index row) {
  const Tensor& slopes = unit.problem.slopes;
  return slopes ? slopes.as<float>()[unit.sequence.index * slopes.stride(0) + unit.head(row)] : 0.f;
}

// One row of the mask as terms to add, padded to whole vectors. False if it hides all these keys.
inline bool load_mask(const WorkUnit& unit, Index row, Range keys, float* terms) {
  const Tensor& mask = unit.problem.mask;
  const Index stride = mask.stride(3), count = keys.size();
  const char* source = unit.query_row(mask, row) + keys.begin * stride * item_size(mask.dtype);
  if (item_size(mask.dtype) == 1) {
    typedef int8_t Bytes __attribute__((vector_size(kLanes)));
    Index i = 0;
    for (; stride == 1 && i + kLanes <= count; i += kLanes) {
      store(terms + i, __builtin_convertvector(read_bytes<Bytes>(source + i), Ints) != 0 ? Vec{} : splat(-kInfinity));
    }
    for (; i < count; ++i) terms[i] = source[i * stride] ? 0.f : -kInfinity;
  } else {
    widen_vector(Tensor{const_cast<char*>(source), mask.dtype, 1, &count, &stride}, count, 0.f, 0.f, terms);
  }
  std::fill(terms + count, terms + round_up(count, kLanes), -kInfinity);
  Ints visible{};
  for (Index i = 0; i < count; i += kLanes) visible |= load(terms + i) != -kInfinity;
  return reduce_sum(to_floats(visible)) != 0;
}

inline bool sees_any_key(const WorkUnit& unit, Index row) {
  const Range seen = unit.keys_of({row, row + 1});
  alignas(64) float terms[kKeys];
  for (Index first = 0; first < seen.size(); first += kKeys) {
    if (!unit.problem.mask || load_mask(unit, row, seen.part(first, kKeys), terms)) return true;
  }
  return false;
}

// Scores a block of up to kRows rows, a panel and up to kKeys keys at a time.
template <Index kRows> class Scorer {
 public:
  explicit Scorer(const Problem& problem)
      : problem_(problem), mask_rows_(problem.mask ? kPanel : 0, kKeys), mask_(problem.mask ? kKeys : 0, kPanel) {}

  void start(const WorkUnit& unit, Range rows) {
    for (Index i = 0; i < round_up(rows.size(), kLanes); ++i) {
      const Index row = std::min(rows.begin + i, rows.end - 1);
      query_[i] = static_cast<int32_t>(unit.query(row));
      if (problem_.slopes) slope_[i] = slope_of(unit, row);
      if (!problem_.seed) continue;
      const uint32_t head =
          mix<uint32_t>(index_at(problem_.seed, 0) + unit.sequence.batch * problem_.heads + unit.head(row));
      word_[i] = mix<uint32_t>(head + unit.sequence.q_start + query_[i]);
    }
  }

  // Readies the mask for a panel. False if none of its rows sees any of these keys.
  bool prepare_mask(const WorkUnit& unit, Range panel, Range keys) {
    if (keys.size() == 0 || !problem_.mask) return keys.size() > 0;
    bool any = false;
    for (Index i = 0; i < panel.size(); ++i) any |= load_mask(unit, panel.begin + i, keys, mask_rows_[i]);
    if (any) transpose_into(mask_rows_, panel.size(), keys.size(), mask_);
    return any;
  }

  // Turns one column of a panel's products, for the vector of rows at `lane`, into scores. A row of `scores` and of
  // `derivatives`, the soft cap's, is kPanel long. Returns the factor that the scores still need, which is positive.
  float score(const Sequence& sequence, Index lane, Range keys, float* scores, float* derivatives) const {
    const float scale = problem_.params.scale, cap = problem_.params.softcap;
    const auto change = [=](Range some, auto body) TW_LAMBDA {
      for (Index key = some.begin; key < some.end; ++key) {
        float* at = scores + (key - keys.begin) * kPanel;
        store(at, body(load(at), static_cast<int32_t>(key)));
      }
    };
    const bool plain = !problem_.mask && !problem_.slopes && cap == 0 && scale > 1e-30f;
    if (cap != 0) {
      change(keys, [=](Vec product, int32_t key) TW_LAMBDA {
        const Vec tanh_value = tanh(product * (scale / cap));
        if (derivatives) store(derivatives + (key - keys.begin) * kPanel, fma(-tanh_value, tanh_value, splat(1.f)));
        return tanh_value * cap;
      });
    } else if (!plain) {
      change(keys, [=](Vec product, int32_t) TW_LAMBDA { return product * scale; });
    }
    if (problem_.slopes) {
      const Vec slope = load(slope_ + lane);
      change(keys, [&](Vec score, int32_t key) TW_LAMBDA { return fma(-slope, distance(sequence, lane, key), score); });
    }
    if (problem_.mask) {
      const float* terms = mask_[0] + lane % kPanel;
      change(keys, [=, pitch = mask_.pitch](Vec score, int32_t key) TW_LAMBDA {
        const Vec term = load(terms + (key - keys.begin) * pitch);
        return term == -kInfinity ? term : score + term;
      });
    }
    const Ints query = read_bytes<Ints>(query_ + lane);
    const Ints first = query + static_cast<int32_t>(sequence.lower),
               last = query + static_cast<int32_t>(sequence.upper);
    const Vec hidden = splat(-kInfinity);
    change(keys.within({0, first[kLanes - 1]}),
           [=](Vec score, int32_t key) TW_LAMBDA { return key < first ? hidden : score; });
    change(keys.within({last[0] + 1, keys.end}),
           [=](Vec score, int32_t key) TW_LAMBDA { return key > last ? hidden : score; });
    return plain ? scale : 1.f;
  }

  TW_INLINE Vec distance(const Sequence& sequence, Index lane, Index key) const {
    return abs(to_floats(read_bytes<Ints>(query_ + lane) + static_cast<int32_t>(sequence.shift - key)));
  }

  // What dropout multiplies these rows' weights for one key by.
  TW_INLINE Vec gains(const Sequence& sequence, Index lane, Index key) const {
    const uint32_t column = mix<uint32_t>(index_at(problem_.seed, 1) + sequence.k_start + key);
    const Ints bits = (Ints)(mix(read_bytes<Bits>(word_ + lane) ^ column) >> 8);
    return bits >= static_cast<int32_t>(problem_.params.drop_below) ? splat(problem_.params.keep_gain) : Vec{};
  }

 private:
  const Problem& problem_;
  Matrix<float> mask_rows_, mask_;
  alignas(64) int32_t query_[kRows];
  alignas(64) float slope_[kRows];
  alignas(64) uint32_t word_[kRows];
};

// The products of `keys` rows with a panel's columns, over a head's `steps`. One chain of additions over a wide head
// would show in a float32 result, so there it is summed in runs.
template <class F>
void multiply_heads(const Problem& problem, LeftOperand<F> rows, MatrixView<F> columns, Index keys, Index panel,
                    Index steps, float* products) {
  const Index run = problem.q.dtype == DType::f32 ? 32 : steps;
  for (Index first = 0; first < steps; first += run) {
    multiply<F>(rows.after(first), {columns.data + first * columns.pitch, columns.pitch}, keys, panel,
                std::min(run, steps - first), {products, kPanel}, first > 0);
  }
}

// Calls step(i) for each key and stores its results as the right operand of a product that sums over the keys.
template <class F, class Step> TW_INLINE void store_column(F* column, Index keys, Step step) {
  Index i = 0;
  for (; i + kDepthPerStep<F> <= keys; i += kDepthPerStep<F>, column += kPanel) {
    if constexpr (kPaired<F>) write_bytes(column, to_factors<F>({step(i), step(i + 1)}));
    else write_bytes(column, step(i));
  }
  if constexpr (kPaired<F>) {
    if (i < keys) write_bytes(column, to_factors<F>({step(i), Vec{}}));
  }
}

}  // namespace tw::TW_ISA::attention
