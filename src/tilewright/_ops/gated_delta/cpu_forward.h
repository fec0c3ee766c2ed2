// The sweep from a sequence's start to its end: for the output, or for what the backward needs.
#pragma once

#include "cpu_chunk.h"

namespace tw::TW_ISA::delta {

// The backward keeps the state at the start of each segment of this many chunks.
constexpr Index kSegment = 4;

inline Index count_segments(const Sequence& sequence) { return ceil_div(sequence.chunks(), kSegment); }

// What the backward keeps of one unit. With the errors, a segment's other states take one product each.
struct Record {
  const Problem& problem;
  float* memory;

  static Index segment_size(const Problem& problem) {
    return problem.strips * (problem.strip_size + kSegment * kBlock);
  }

  float* state(Index segment, Index strip = 0) const {
    return memory + segment * segment_size(problem) + strip * problem.strip_size;
  }
  float* errors(Index chunk, Index strip) const {
    return state(chunk / kSegment, problem.strips) + (chunk % kSegment * problem.strips + strip) * kBlock;
  }
};

class Sweep {
 public:
  explicit Sweep(const Problem& problem)
      : problem_(problem),
        keys_(problem),
        state_(problem.strips * problem.strip_size),
        values_(problem.panels * kBlock) {}

  void output(const Unit& unit, Range strips, const Tensor& out, const Tensor& final) {
    const Problem& p = problem_;
    p.load_state(p.initial, unit, strips, state_.data());
    for_each_chunk<kPair>(unit, strips, [&](Index chunk, const Columns& columns) {
      const Rows target = p.rows(out, unit.sequence, unit.sequence.chunk(chunk), columns);
      ahead_.expect(p.rows(out, unit.sequence, unit.sequence.chunk(chunk + 1), columns));
      for (Index panel = 0; panel < columns.panels.size(); ++panel) {
        float* state = state_.data() + (columns.strip + panel) * p.strip_size;
        alignas(64) float errors[kBlock];
        solve<true>(state, values_.data() + panel * kBlock, errors);
        if (final || chunk + 1 < unit.sequence.chunks()) advance(state, keys_, gates_, errors, p.depth, state, ahead_);
      }
      store_panels(values_.data(), kChunk, p.scale, target);
    });
    p.store_state(state_.data(), unit, strips, final);
  }

  void record(const Unit& unit, Range strips, const Record& record) {
    const Problem& p = problem_;
    if (unit.sequence.length == 0) return;
    p.load_state(p.initial, unit, strips, record.state(0));
    for_each_chunk<kChunk>(unit, strips, [&](Index chunk, const Columns& columns) {
      for (Index panel = 0; panel < columns.panels.size(); ++panel) {
        const Index strip = columns.strip + panel;
        const auto state = [&](Index at) {
          return at % kSegment ? state_.data() + strip * p.strip_size : record.state(at / kSegment, strip);
        };
        float* errors = record.errors(chunk, strip);
        solve<false>(state(chunk), values_.data() + panel * kBlock, errors);
        if (chunk + 1 < unit.sequence.chunks())
          advance(state(chunk), keys_, gates_, errors, p.depth, state(chunk + 1), ahead_);
      }
    });
  }

 private:
  // Calls body(chunk, columns) with the keys, gates and values loaded.
  template <int Width, class Body> void for_each_chunk(const Unit& unit, Range strips, Body body) {
    const Problem& p = problem_;
    const Sequence& sequence = unit.sequence;
    for (Index chunk = 0; chunk < sequence.chunks(); ++chunk) {
      const Range tokens = sequence.chunk(chunk), next = sequence.chunk(chunk + 1);
      ahead_.clear();
      Keys::expect<Width>(p, unit, next, ahead_);
      keys_.load_chunk<Width>(p, unit, tokens, ahead_);
      p.for_each_head(unit, strips, [&](const Columns& columns) {
        ahead_.expect(p.rows(p.v, sequence, next, columns));
        gates_.load_chunk<Width>(p, sequence, tokens, columns.head, keys_);
        load_panels(p.rows(p.v, sequence, tokens, columns), kChunk, 1, values_.data());
        body(chunk, columns);
      });
    }
  }

  // One strip's errors, by forward substitution. With kOutput, its outputs replace its values.
  template <bool kOutput> __attribute__((noinline)) void solve(const float* state, float* values, float* errors) {
    alignas(64) float recalled[kBlock], answered[kBlock];
    read_state(keys_.columns.data(), state, problem_.depth, recalled, ahead_);
    if (kOutput) read_state(keys_.columns.data() + kChunk, state, problem_.depth, answered, ahead_);
    const Gates& gates = gates_;
#pragma GCC unroll 1
    for (int column = 0; column < kPanel; column += kLanes) {
      Vec x[kChunk];
#pragma GCC unroll 16
      for (int i = 0; i < kChunk; ++i) {
        const int at = i * kPanel + column;
        x[i] = fma(-splat(gates.from_start[i]), load(recalled + at), load(values + at));
      }
#pragma GCC unroll 16
      for (int j = 0; j < kChunk; ++j) {
        store(errors + j * kPanel + column, x[j]);
        x[j] *= gates.beta[j];
#pragma GCC unroll 16
        for (int i = j + 1; i < kChunk; ++i) x[i] = fma(-x[j], splat(gates.weights[j][i]), x[i]);
      }
      if (!kOutput) continue;
#pragma GCC unroll 16
      for (int i = 0; i < kChunk; ++i) {
        Vec sum = load(answered + i * kPanel + column) * gates.from_start[i];
#pragma GCC unroll 16
        for (int j = 0; j <= i; ++j) sum = fma(x[j], splat(gates.weights[j][kChunk + i]), sum);
        store(values + i * kPanel + column, sum);
      }
    }
  }

  const Problem& problem_;
  Keys keys_;
  Gates gates_;
  Buffer<float> state_, values_;
  Prefetcher ahead_;
};

}  // namespace tw::TW_ISA::delta
