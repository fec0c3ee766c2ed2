// What the forward and the backward both need of a chunk. In it, with S the state at its start, token i has
//
//   error    eᵢ = vᵢ - from_startᵢ Sᵀkᵢ - Σ(j < i) decayⱼᵢ (kⱼ·kᵢ) uⱼ
//   update   uᵢ = βᵢ eᵢ
//   output   oᵢ = from_startᵢ Sᵀqᵢ + Σ(j ≤ i) decayⱼᵢ (kⱼ·qᵢ) uⱼ
//
// and the next state is kept S + Σ to_endⱼ kⱼ uⱼᵀ. Tokens past a sequence's end are all zeros, and change nothing.
#pragma once

#include "_kernels/delta/token.h"
#include "cpu_problem.h"

namespace tw::TW_ISA::delta {

// Normalizes the column in each lane, and returns the factors. An error in a key's length is one in β too, which no
// later token damps when β is near 2. So the factor is found in double, and applied in two parts.
inline Vec normalize_columns(float* values, Index depth) {
  typedef double Doubles __attribute__((vector_size(kLanes * 8)));
  Doubles squares = Doubles{} + kNormEps;
  for (Index at = 0; at < depth * kPair; at += kChunk * kPair)
    squares += __builtin_convertvector((column_dots<kPair, kPair>(values + at, values + at, kChunk)), Doubles);
  const Vec inverse = 1.f / sqrt(__builtin_convertvector(squares, Vec));
  const Doubles wide = __builtin_convertvector(inverse, Doubles);
  const Vec rest = __builtin_convertvector(0.5 * wide * (1. - squares * wide * wide), Vec);  // a step of Newton's
#pragma GCC unroll 4
  for (Index at = 0; at < depth * kPair; at += kPair)
    store(values + at, fma(load(values + at), inverse, load(values + at) * rest));
  return inverse;
}

// A chunk of one key head. Tokens run along the vectors.
struct Keys {
  explicit Keys(const Problem& problem) : columns(problem.depth * kPair) {}

  // Of the keys alone for a Width of kChunk, and of the queries too for kPair.
  template <int Width> void load_chunk(const Problem& problem, const Unit& unit, Range tokens, Prefetcher& ahead) {
    float* values = columns.data();
    const Index depth = problem.depth;
    load_transposed(problem.rows(problem.k, unit.sequence, tokens, unit.key_head), depth, values);
    if (Width == kPair)
      load_transposed(problem.rows(problem.q, unit.sequence, tokens, unit.key_head), depth, values + kChunk);
    for (int i = 0; problem.normalize && i < Width; i += kLanes)
      store(inverse_norms + i, normalize_columns(values + i, depth));
    multiply<Width>(product<1, kPair, kPair>(values, values, depth, ahead), into<kPair>(dots[0]));
  }

  template <int Width> static void expect(const Problem& problem, const Unit& unit, Range tokens, Prefetcher& ahead) {
    ahead.expect(problem.rows(problem.k, unit.sequence, tokens, unit.key_head));
    if (Width == kPair) ahead.expect(problem.rows(problem.q, unit.sequence, tokens, unit.key_head));
  }

  Buffer<float> columns;                   // [depth][kᵢ, qᵢ]
  alignas(64) float dots[kChunk][kPair];   // [j][kⱼ·kᵢ, kⱼ·qᵢ]
  alignas(64) float inverse_norms[kPair];  // if they are normalized
};

// A chunk of one value head.
struct Gates {
  // Each decay has its own sum of g. A difference of running sums would lose weak decays after a strong one.
  template <int Width>
  void load_chunk(const Problem& problem, const Sequence& sequence, Range tokens, Index head, const Keys& keys) {
    const Index position = problem.position(sequence, tokens.begin);
    alignas(64) float g[kChunk];
    for (int i = 0; i < kChunk; i += kLanes) {
      store(g + i, load_up_to(problem.g.at(head, position) + i, tokens.size() - i));
      store(beta + i, load_up_to(problem.beta.at(head, position) + i, tokens.size() - i));
    }
    for (int i = 0; i < kChunk; i += kLanes) {
      const Ints token = lane_numbers() + i;
      Vec sum{};
      for (int j = kChunk - 1; j >= 0; --j) {
        const Vec between = exp(sum);
        store(decay[j] + i, between);
        for (int half = i; half < Width; half += kChunk) store(weights[j] + half, between * load(keys.dots[j] + half));
        sum = token >= j ? sum + g[j] : sum;
      }
      store(from_start + i, exp(sum));
    }
  }

  float to_end(int j) const { return decay[j][kChunk - 1]; }
  float kept() const { return from_start[kChunk - 1]; }

  // Only the entries [j][i] with j ≤ i mean anything.
  alignas(64) float decay[kChunk][kChunk];
  alignas(64) float weights[kChunk][kPair];  // decay × the keys' dots
  alignas(64) float from_start[kChunk];
  alignas(64) float beta[kChunk];
};

// after = kept · before + Σ column · row, over the first Steps of the keys' columns and as many rows of one panel.
template <int Steps>
__attribute__((noinline)) void add_outer_products(const float* before, float kept, const Keys& keys, const float* rows,
                                                  Index depth, float* after, Prefetcher& ahead) {
  const float* columns = keys.columns.data();
  for (; depth > 0; depth -= kChunk, columns += kChunk * kPair, before += kBlock, after += kBlock) {
    multiply<kPanel>(
        product<kPair, 1, kPanel>(columns, rows, Steps, ahead), [=](int row, int column, Vec sum) TW_LAMBDA {
          store(after + row * kPanel + column, fma(splat(kept), load(before + row * kPanel + column), sum));
        });
  }
}

// target[i] = Sᵀ columnᵢ, for kChunk of the keys' columns and one strip.
__attribute__((noinline)) inline void read_state(const float* columns, const float* state, Index depth, float* target,
                                                 Prefetcher& ahead) {
  multiply<kPanel>(product<1, kPair, kPanel>(columns, state, depth, ahead), into<kPanel>(target));
}

// One strip's state after the chunk, from its errors.
inline void advance(const float* before, const Keys& keys, const Gates& gates, const float* errors, Index depth,
                    float* after, Prefetcher& ahead) {
  alignas(64) float writes[kBlock];
  for (int j = 0; j < kChunk; ++j) {
    const float weight = gates.to_end(j) * gates.beta[j];
#pragma GCC unroll 4
    for (int i = 0; i < kPanel; i += kLanes) store(writes + j * kPanel + i, load(errors + j * kPanel + i) * weight);
  }
  add_outer_products<kChunk>(before, gates.kept(), keys, writes, depth, after, ahead);
}

}  // namespace tw::TW_ISA::delta
