// The sweep from a sequence's end to its start. cpu_chunk.h has the formulas that it differentiates.
#pragma once

#include <deque>

#include "cpu_forward.h"

namespace tw::TW_ISA::delta {

struct Gradients {
  Tensor dout, dfinal, dq, dk, dv;
  ByHead dg, dbeta;
  Tensor dinitial;
};

// The gradients of a chunk's Keys, summed over the value heads.
struct KeyGradients {
  explicit KeyGradients(const Problem& problem) : columns(problem.depth * kPair) {}

  void clear(Index depth) {
    std::fill_n(columns.data(), depth * kPair, 0.f);
    std::memset(dots, 0, sizeof dots);
  }

  // Carries them back through Keys::load_chunk.
  void finish(const Problem& problem, const Keys& keys, const Rows& dk, const Rows& dq, Prefetcher& ahead) {
    const Index depth = problem.depth;
    const float* values = keys.columns.data();
    float* sums = columns.data();
    alignas(64) float mirrored[kPair][kChunk];
    transpose_block<kPair, kPair, kChunk>(dots[0], mirrored[0]);
    for (int j = 0; j < kChunk; ++j) {
      for (int i = 0; i < kChunk; i += kLanes) store(dots[j] + i, load(dots[j] + i) + load(mirrored[j] + i));
    }
    for (Index at = 0; at < depth * kPair; at += kChunk * kPair) {
      multiply<kPair>(product<kPair, 1, kPair>(values + at, dots[0], kChunk, ahead), onto<kPair>(sums + at));
      multiply<kChunk>(product<kPair, 1, kChunk>(values + at + kChunk, mirrored[kChunk], kChunk, ahead),
                       onto<kPair>(sums + at));
    }
    for (int i = 0; problem.normalize && i < kPair; i += kLanes) {
      const Vec along = column_dots<kPair, kPair>(values + i, sums + i, depth), inverse = load(keys.inverse_norms + i);
#pragma GCC unroll 4
      for (Index at = i; at < depth * kPair; at += kPair)
        store(sums + at, fma(-along, load(values + at), load(sums + at)) * inverse);
    }
    store_transposed(sums, dk);
    store_transposed(sums + kChunk, dq);
  }

  Buffer<float> columns;
  alignas(64) float dots[kChunk][kPair];
};

class ReverseSweep {
 public:
  ReverseSweep(const Problem& problem, const Gradients& grads)
      : problem_(problem),
        grads_(grads),
        states_((kSegment - 1) * problem.panels * problem.strip_size),
        dout_(problem.panels * kBlock),
        dv_(problem.panels * kBlock),
        pulls_(problem.panels * 2 * kBlock),
        asked_(problem.panels * kPanel * kPair),
        updates_(problem.panels * kPanel * kChunk) {
    for (Index i = 0; i < kSegment; ++i) keys_.emplace_back(problem), dkeys_.emplace_back(problem);
  }

  // Only the gradient of some strips of the state, at the end of each segment.
  void carry(const Unit& unit, Range strips, float* ends) {
    const Problem& p = problem_;
    const Sequence& sequence = unit.sequence;
    const auto end_of = [&](Index segment) { return ends + segment * p.strips * p.strip_size; };
    p.load_state(grads_.dfinal, unit, strips, end_of(count_segments(sequence) - 1));
    // The first segment's place, which is filled last, holds the running gradient.
    for (Index chunk = sequence.chunks() - 1; chunk >= kSegment; --chunk) {
      const Range tokens = sequence.chunk(chunk), next = sequence.chunk(chunk - 1);
      const bool last = (chunk + 1) % kSegment == 0 || chunk + 1 == sequence.chunks();
      const float* after = end_of(last ? chunk / kSegment : 0);
      float* before = end_of(chunk % kSegment ? 0 : chunk / kSegment - 1);
      ahead_.clear();
      Keys::expect<kPair>(p, unit, next, ahead_);
      keys_[0].load_chunk<kPair>(p, unit, tokens, ahead_);
      p.for_each_head(unit, strips, [&](const Columns& columns) {
        ahead_.expect(p.rows(grads_.dout, sequence, next, columns));
        gates_[0].load_chunk<kPair>(p, sequence, tokens, columns.head, keys_[0]);
        load_panels(p.rows(grads_.dout, sequence, tokens, columns), kChunk, p.scale, dout_.data());
        for (Index panel = 0; panel < columns.panels.size(); ++panel) {
          const Index at = (columns.strip + panel) * p.strip_size;
          alignas(64) float dupdates[kBlock];
          solve(keys_[0], gates_[0], after + at, panel, dupdates);
          retreat(after + at, keys_[0], gates_[0], panel, before + at);
        }
      });
    }
  }

  // All the gradients of some segments. `dstate` goes from the one at their end to the one at their start.
  void run(const Unit& unit, Range segments, const Record& record, float* dstate) {
    if (segments.size() == 0) return;
    const Index end = std::min(segments.end * kSegment, unit.sequence.chunks());
    for (Index chunk = (segments.end - 1) * kSegment; chunk < end; ++chunk) load_keys(unit, chunk);
    for (Index chunk = end; chunk < segments.end * kSegment && segments.size() > 1; ++chunk)
      load_keys(unit, chunk - kSegment);
    for (Index segment = segments.end - 1; segment >= segments.begin; --segment)
      run_segment(unit, segment, segment > segments.begin, record, dstate);
  }

 private:
  void load_keys(const Unit& unit, Index chunk) {
    keys_[chunk % kSegment].load_chunk<kPair>(problem_, unit, unit.sequence.chunk(chunk), ahead_);
    dkeys_[chunk % kSegment].clear(problem_.depth);
  }

  // Value head by value head. As the last is done with a chunk, the keys of the segment before take its place, if
  // `more`. Rows are asked for one chunk ahead: they all fall in the same few sets of a cache, which holds no more.
  void run_segment(const Unit& unit, Index segment, bool more, const Record& record, float* dstate) {
    const Problem& p = problem_;
    const Sequence& sequence = unit.sequence;
    const Index first = segment * kSegment, count = std::min(kSegment, sequence.chunks() - first);
    const Index state_size = p.panels * p.strip_size;
    for (Index member = 0; member < p.group; ++member) {
      const Columns head = p.whole_head(unit, member);
      const bool last = member + 1 == p.group;
      const auto state = [&](Index i) {
        return i ? states_.data() + (i - 1) * state_size : record.state(segment, head.strip);
      };
      const auto expect_values = [&](Index i) {
        ahead_.expect(p.rows(grads_.dout, sequence, sequence.chunk(first + i), head));
        ahead_.expect(p.rows(grads_.dv, sequence, sequence.chunk(first + i), head));
      };
      expect_values(count - 1);
      for (Index i = 0; i < count; ++i)
        gates_[i].load_chunk<kPair>(p, sequence, sequence.chunk(first + i), head.head, keys_[i]);
      for (Index panel = 0; panel < p.panels; ++panel) {
        for (Index i = 0, at = panel * p.strip_size; i + 1 < count; ++i) {
          const float* errors = record.errors(first + i, head.strip + panel);
          advance(state(i) + at, keys_[i], gates_[i], errors, p.depth, state(i + 1) + at, ahead_);
        }
      }
      for (Index i = count - 1; i >= 0; --i) {
        const Range tokens = sequence.chunk(first + i);
        const Rows dk = p.rows(grads_.dk, sequence, tokens, unit.key_head);
        const Rows dq = p.rows(grads_.dq, sequence, tokens, unit.key_head);
        ahead_.clear();
        if (i) expect_values(i - 1);
        if (last) ahead_.expect(dk), ahead_.expect(dq);
        if (last && more) Keys::expect<kPair>(p, unit, sequence.chunk(first + i - kSegment), ahead_);
        if (!last || more) {
          const Index next = segment - last, strip = last ? 0 : head.strip + p.panels;
          ahead_.expect(record.errors(next * kSegment + i, strip), p.panels * kBlock);
          ahead_.expect(record.state(next, strip) + i * state_size / kSegment, state_size / kSegment);
        }
        const Chunk chunk{keys_[i], gates_[i], state(i), record.errors(first + i, head.strip)};
        differentiate(chunk, sequence, tokens, head, dstate + member * state_size, dkeys_[i]);
        if (last) dkeys_[i].finish(p, keys_[i], dk, dq, ahead_);
        if (last && more) load_keys(unit, first + i - kSegment);
      }
    }
  }

  // One value head's chunk, as the forward saw it.
  struct Chunk {
    const Keys& keys;
    const Gates& gates;
    const float *state, *errors;
  };

  // The gradients of the logarithms of a chunk's decays.
  struct DecayGradients {
    alignas(64) float between[kChunk][kChunk], from_start[kChunk], to_end[kChunk];
    float kept;

    // g's at token t is the sum over the decays that span t. Nothing is added only to be taken away again, so under
    // strong decay it is as accurate as it is small.
    void sum_into(float* dg, Index count) {
      float written = kept;
      for (int t = 0; t < count; ++t) {
        Vec later{};
        for (int i = 0; i < kChunk; i += kLanes) {
          const Ints token = lane_numbers() + i;
          later += token >= t ? load(from_start + i) : Vec{};
          store(from_start + i, load(from_start + i) + load(between[t] + i));
        }
        dg[t] = written + reduce_sum(later);
        written += to_end[t];
      }
    }
  };

  void differentiate(const Chunk& chunk, const Sequence& sequence, Range tokens, const Columns& head, float* dstate,
                     KeyGradients& dkeys) {
    const Problem& p = problem_;
    const Index position = p.position(sequence, tokens.begin);
    load_panels(p.rows(grads_.dout, sequence, tokens, head), kChunk, p.scale, dout_.data());
    Vec dbeta[kChunk] = {};
    for (Index panel = 0; panel < p.panels; ++panel) {
      alignas(64) float dupdates[kBlock], updates[kBlock];
      solve(chunk.keys, chunk.gates, dstate + panel * p.strip_size, panel, dupdates);
      for (int j = 0; j < kChunk; ++j) {
#pragma GCC unroll 4
        for (int i = 0; i < kPanel; i += kLanes) {
          const Vec error = load(chunk.errors + panel * kBlock + j * kPanel + i);
          dbeta[j] = fma(error, load(dupdates + j * kPanel + i), dbeta[j]);
          store(updates + j * kPanel + i, error * chunk.gates.beta[j]);
        }
      }
      float* asked = asked_.data() + panel * kPanel * kPair;
      transpose_block<kPanel, kPanel, kPair>(dv_.data() + panel * kBlock, asked);
      transpose_block<kPanel, kPanel, kPair>(dout_.data() + panel * kBlock, asked + kChunk);
      transpose_block<kPanel, kPanel, kChunk>(updates, updates_.data() + panel * kBlock);
    }
    store_panels(dv_.data(), kChunk, 1, p.rows(grads_.dv, sequence, tokens, head));
    for (Index j = 0; j < tokens.size(); ++j) *grads_.dbeta.at(head.head, position + j) = reduce_sum(dbeta[j]);

    DecayGradients ddecay;
    through_weights(chunk.gates, dkeys, ddecay);
    through_states(chunk, dstate, dkeys, ddecay);
    ddecay.sum_into(grads_.dg.at(head.head, position), tokens.size());
    for (Index panel = 0; panel < p.panels; ++panel)
      retreat(dstate + panel * p.strip_size, chunk.keys, chunk.gates, panel, dstate + panel * p.strip_size);
  }

  // One strip's gradients of the updates and the values, by back substitution, and its pulls.
  __attribute__((noinline)) void solve(const Keys& keys, const Gates& gates, const float* dstate, Index panel,
                                       float* dupdates) {
    read_state(keys.columns.data(), dstate, problem_.depth, dupdates, ahead_);
    const float* dout = dout_.data() + panel * kBlock;
    float *dv = dv_.data() + panel * kBlock, *pulls = pulls_.data() + panel * 2 * kBlock;
#pragma GCC unroll 1
    for (int column = 0; column < kPanel; column += kLanes) {
      Vec x[kChunk];
#pragma GCC unroll 16
      for (int i = 0; i < kChunk; ++i) {
        const int at = i * kPanel + column;
        const Vec asked = load(dout + at);
        store(pulls + kBlock + at, asked * gates.from_start[i]);
        x[i] = load(dupdates + at) * gates.to_end(i);
#pragma GCC unroll 16
        for (int j = 0; j <= i; ++j) x[j] = fma(asked, splat(gates.weights[j][kChunk + i]), x[j]);
      }
#pragma GCC unroll 16
      for (int i = kChunk - 1; i >= 0; --i) {
        const int at = i * kPanel + column;
        const Vec derror = x[i] * gates.beta[i];
        store(dupdates + at, x[i]);
        store(dv + at, derror);
        store(pulls + at, derror * -gates.from_start[i]);
#pragma GCC unroll 16
        for (int j = i - 1; j >= 0; --j) x[j] = fma(-derror, splat(gates.weights[j][i]), x[j]);
      }
    }
  }

  // The gradient of one strip's state before the chunk, from the one after it.
  void retreat(const float* after, const Keys& keys, const Gates& gates, Index panel, float* before) {
    const float* pulls = pulls_.data() + panel * 2 * kBlock;
    add_outer_products<kPair>(after, gates.kept(), keys, pulls, problem_.depth, before, ahead_);
  }

  // What passes from token to token within the chunk.
  __attribute__((noinline)) void through_weights(const Gates& gates, KeyGradients& dkeys, DecayGradients& ddecay) {
    alignas(64) float dweights[kChunk][kPair];
    multiply<kPair>(product<1, kChunk, kPair>(updates_.data(), asked_.data(), problem_.panels * kPanel, ahead_),
                    into<kPair>(dweights[0]));
    for (int j = 0; j < kChunk; ++j) {
      for (int i = 0; i < kChunk; i += kLanes) {
        const Ints token = lane_numbers() + i;
        const Vec of_key = -load(dweights[j] + i), of_query = load(dweights[j] + kChunk + i);
        const Vec decay = load(gates.decay[j] + i);
        float* dots = dkeys.dots[j] + i;
        store(dots, token > j ? fma(of_key, decay, load(dots)) : Vec{});
        store(dots + kChunk, token >= j ? fma(of_query, decay, load(dots + kChunk)) : Vec{});
        store(ddecay.between[j] + i,
              fma(of_key, load(gates.weights[j] + i), of_query * load(gates.weights[j] + kChunk + i)));
      }
    }
  }

  // What the tokens read from the state at the chunk's start, and write to the one at its end.
  __attribute__((noinline)) void through_states(const Chunk& chunk, const float* dstate, KeyGradients& dkeys,
                                                DecayGradients& ddecay) {
    const Index panels = problem_.panels, strip_size = problem_.strip_size;
    const Gates& gates = chunk.gates;
    // Sums over V, with the state's rows on the left, so that it needs no transpose.
    const auto over_values = [=, this]<int Width>(const float* state, const float* right) TW_LAMBDA {
      return [=, this](auto& tile, int row, int column) TW_LAMBDA {
        for (Index panel = 0; panel < panels; ++panel)
          product<kPanel, 1, Width>(state + panel * strip_size, right + panel * kPanel * Width, kPanel, ahead_)(
              tile, row, column);
      };
    };
    alignas(64) float to_end[kChunk];
    for (int j = 0; j < kChunk; ++j) to_end[j] = gates.to_end(j), ddecay.from_start[j] = ddecay.to_end[j] = 0;
    double overlap = 0;
    for (Index top = 0; top < problem_.depth; top += kChunk) {
      const float *before = chunk.state + top * kPanel, *dafter = dstate + top * kPanel;
      alignas(64) float read[kChunk][kPair], written[kChunk][kChunk];
      multiply<kPair>(over_values.operator()<kPair>(before, asked_.data()), into<kPair>(read[0]));
      multiply<kChunk>(over_values.operator()<kChunk>(dafter, updates_.data()), into<kChunk>(written[0]));
      Vec products{};
      for (Index at = 0; at < panels * strip_size; at += strip_size)
        products += column_dots<kLanes, kLanes>(before + at, dafter + at, kBlock / kLanes);
      overlap += reduce_sum(products);

      for (int i = 0; i < kChunk; i += kLanes) {
        const float* values = chunk.keys.columns.data() + top * kPair + i;
        float* sums = dkeys.columns.data() + top * kPair + i;
        const Vec from_start = load(gates.from_start + i), until_end = load(to_end + i);
        Vec recalled{}, answered{}, wrote{};
#pragma GCC unroll 4
        for (int row = 0; row < kChunk; ++row, values += kPair, sums += kPair) {
          const Vec recall = load(read[row] + i) * from_start, answer = load(read[row] + kChunk + i) * from_start;
          const Vec write = load(written[row] + i) * until_end;
          store(sums, load(sums) + (write - recall));
          store(sums + kChunk, load(sums + kChunk) + answer);
          recalled = fma(load(values), recall, recalled);
          answered = fma(load(values + kChunk), answer, answered);
          wrote = fma(load(values), write, wrote);
        }
        store(ddecay.from_start + i, load(ddecay.from_start + i) + (answered - recalled));
        store(ddecay.to_end + i, load(ddecay.to_end + i) + wrote);
      }
    }
    ddecay.kept = static_cast<float>(overlap * gates.kept());
  }

  const Problem& problem_;
  const Gradients& grads_;
  std::deque<Keys> keys_;  // these four hold a segment
  std::deque<KeyGradients> dkeys_;
  Gates gates_[kSegment];
  Buffer<float> states_;
  Buffer<float> dout_, dv_;  // [panel][i][column]
  Buffer<float> pulls_;      // [panel][the gradients of Sᵀkᵢ, then of Sᵀqᵢ][column]
  Buffer<float> asked_;      // [V][dvᵢ, doutᵢ]
  Buffer<float> updates_;    // [V][uᵢ]
  Prefetcher ahead_;
};

}  // namespace tw::TW_ISA::delta
