// The delta rule's entry points. However they divide a call among threads, each sum has the same terms in one order.
#include "cpu_backward.h"

namespace tw::TW_ISA::delta {
namespace {

// Up to this length a sequence goes token by token, which spares laying its state out in panels.
constexpr Index kShortSequence = 12;

// Roughly the multiplications of one of a unit's sweeps.
double unit_work(const Problem& problem, const Sequence& sequence) {
  return (sequence.chunks() + 0.5) * kChunk * (problem.strips + 1) * kPanel * (problem.depth + kChunk) * 3;
}

// Each thread writes a little of every page. If they all faulted on a fresh huge page at once, each would clear one.
void touch_pages(const Tensor& output) {
  constexpr Index kPage = 4096;
  advise_huge_pages(output);
  if (thread_count() == 1) return;
  parallel_for(output.numel() * item_size(output.dtype) / kPage, kPage / 32, [&](Index begin, Index end) {
    for (Index page = begin; page < end; ++page) output.as<volatile char>()[page * kPage] = 0;
  });
}

struct Piece {
  Unit unit;
  Range strips;
  Index first_segment = 0;  // among those of all the divided units
};

// Whole units, longest first, for as long as the threads would finish no sooner with the rest in pieces.
struct Division {
  std::vector<Piece> whole, pieces;
  Index segments = 0;  // of the divided units
  double work = 0, divided_work = 0;

  // A unit in pieces takes `overhead` times the work. Sequences shorter than `least` are left out.
  Division(const Problem& problem, Index least, double overhead) {
    std::vector<Sequence> order;
    for (const Sequence& sequence : problem.sequences) {
      if (sequence.length >= least) order.push_back(sequence), work += unit_work(problem, sequence) * problem.key_heads;
    }
    std::stable_sort(order.begin(), order.end(), [](const auto& a, const auto& b) { return a.length > b.length; });
    const Index threads = thread_count();
    std::vector<double> loads(threads);
    std::vector<Unit> rest;
    double placed = 0, longest = 0;
    for (const Sequence& sequence : order) {
      const double cost = unit_work(problem, sequence);
      for (Index head = 0; head < problem.key_heads; ++head) {
        double& load = *std::min_element(loads.begin(), loads.end());
        const double if_divided = std::max(longest, (placed + overhead * (work - placed)) / threads);
        if (load + cost <= if_divided || count_segments(sequence) < 2 || problem.strips == 0) {
          placed += cost;
          longest = std::max(longest, load += cost);
          whole.push_back({{sequence, head}, {0, problem.strips}});
        } else {
          divided_work += cost;
          rest.push_back({sequence, head});
        }
      }
    }
    for (const Unit& unit : rest) {
      const double share = threads * unit_work(problem, unit.sequence) / divided_work;
      const Index count = std::clamp<Index>(std::ceil(share - 0.01), 1, problem.strips);
      for (Index i = 0; i < count; ++i)
        pieces.push_back({unit, {problem.strips * i / count, problem.strips * (i + 1) / count}, segments});
      segments += count_segments(unit.sequence);
    }
  }
};

void widen_row(const Rows& rows, float* target) {
  with_float_type(rows.dtype, [&]<class T>(T) {
    for_each_vector(rows.bytes / sizeof(T), [=, source = rows.row<T>(0)](Index i, auto lanes)
                                                TW_LAMBDA { store(target + i, load(source + i, lanes), lanes); });
  });
}

void run_short_sequences(const Problem& p, const Tensor& out, const Tensor& final) {
  std::vector<Sequence> sequences;
  for (const Sequence& sequence : p.sequences) {
    if (sequence.length <= kShortSequence) sequences.push_back(sequence);
  }
  const Index state_size = p.size_k * p.size_v;
  parallel_for(std::ssize(sequences) * p.heads, state_size + kLanes, [&](Index begin, Index end) {
    [[maybe_unused]] const FlushSubnormals flush;
    const Index padded = p.panels * kPanel;
    const Buffer<float> scratch(padded + 2 * p.depth + (final ? 0 : state_size));
    float *values = scratch.data(), *q = values + padded, *k = q + p.depth;
    std::fill_n(values, padded, 0.f);
    for (Index task = begin; task < end; ++task) {
      const Sequence& sequence = sequences[task / p.heads];
      const Index head = task % p.heads;
      float* after = final ? p.state(final, sequence, head) : k + p.depth;
      const float* before = p.initial ? p.state(p.initial, sequence, head) : after;
      if (!p.initial) std::fill_n(after, state_size, 0.f);
      else if (sequence.length == 0) std::copy_n(before, state_size, after);
      for (Index token = sequence.start; token < sequence.start + sequence.length; ++token, before = after) {
        const Range one{token, token + 1};
        widen_row(p.rows(p.q, sequence, one, head / p.group), q);
        widen_row(p.rows(p.k, sequence, one, head / p.group), k);
        widen_row(p.rows(p.v, sequence, one, head), values);
        if (p.normalize) normalize(q, p.size_k), normalize(k, p.size_k);
        const Index position = p.position(sequence, token);
        update({q, k, values, std::exp(*p.g.at(head, position)), *p.beta.at(head, position), p.scale},
               {before, after, p.size_k, p.size_v, p.size_v}, values);
        store_panels(values, 1, 1, p.rows(out, sequence, one, head));
      }
    }
  });
}

struct Forward {
  const Problem& problem;
  const Tensor &out, &final;
  FlushSubnormals flush{};
  Sweep sweep{problem};

  void run(const Piece& piece) { sweep.output(piece.unit, piece.strips, out, final); }
};

void gated_delta_forward(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor initial, Tensor cu_seqlens,
                         Tensor out, Tensor final, Tensor /*states*/, float scale, bool normalize) {
  const Problem problem{q, k, v, ByHead(g), ByHead(beta), initial, cu_seqlens, scale, normalize};
  problem.g.read();
  problem.beta.read();
  touch_pages(out);
  if (final) advise_huge_pages(final);
  problem.zero_unused(out);
  run_short_sequences(problem, out, final);
  Division division(problem, kShortSequence + 1, 1.1);
  division.whole.insert(division.whole.end(), division.pieces.begin(), division.pieces.end());
  run_workers<Forward>(division.whole, division.work, problem, out, final);
}

// Memory that grows with the length. Faults on its small pages would take a tenth of the backward's time.
struct LongBuffer : Buffer<float> {
  explicit LongBuffer(Index count) : Buffer(count) {
    const Index stride = 1;
    advise_huge_pages({data(), DType::f32, 1, &count, &stride});
  }
};

// What the divided units keep between their two rounds.
struct Shared {
  const Problem& problem;
  Index segments, state_size = problem.strips * problem.strip_size;
  LongBuffer records{segments * Record::segment_size(problem)}, dstates{segments * state_size};

  Record record(const Piece& piece) const {
    return {problem, records.data() + piece.first_segment * Record::segment_size(problem)};
  }
  float* dstate(const Piece& piece, Index segment) const {
    return dstates.data() + (piece.first_segment + segment) * state_size;
  }
};

// A divided unit has both its sweeps made strip by strip, for the state and its gradient at each segment's bounds.
// After that its segments are independent.
struct BackwardTask {
  enum { kWhole, kRecord, kCarry, kOneSegment } kind;
  Piece piece;
  Index segment = 0;
};

struct Backward {
  const Problem& problem;
  const Gradients& grads;
  const Shared& shared;
  Index most_segments;  // of a whole unit
  FlushSubnormals flush{};
  Sweep sweep{problem};
  ReverseSweep reverse{problem, grads};
  LongBuffer own_record{most_segments * Record::segment_size(problem)};
  Buffer<float> own_dstate{shared.state_size};

  void run(const BackwardTask& task) {
    const Piece& piece = task.piece;
    const Range all{0, problem.strips};
    switch (task.kind) {
      case BackwardTask::kRecord: return sweep.record(piece.unit, piece.strips, shared.record(piece));
      case BackwardTask::kCarry: return reverse.carry(piece.unit, piece.strips, shared.dstate(piece, 0));
      case BackwardTask::kOneSegment:
        reverse.run(piece.unit, {task.segment, task.segment + 1}, shared.record(piece),
                    shared.dstate(piece, task.segment));
        if (task.segment == 0) problem.store_state(shared.dstate(piece, 0), piece.unit, all, grads.dinitial);
        return;
      case BackwardTask::kWhole:
        const Record record{problem, own_record.data()};
        sweep.record(piece.unit, all, record);
        problem.load_state(grads.dfinal, piece.unit, all, own_dstate.data());
        reverse.run(piece.unit, {0, count_segments(piece.unit.sequence)}, record, own_dstate.data());
        problem.store_state(own_dstate.data(), piece.unit, all, grads.dinitial);
    }
  }
};

void gated_delta_backward(Tensor dout, Tensor dfinal, Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta,
                          Tensor initial, Tensor cu_seqlens, Tensor /*states*/, Tensor dq, Tensor dk, Tensor dv,
                          Tensor dg, Tensor dbeta, Tensor dinitial, float scale, bool normalize) {
  const Problem problem{q, k, v, ByHead(g), ByHead(beta), initial, cu_seqlens, scale, normalize};
  const Gradients grads{dout, dfinal, dq, dk, dv, ByHead(dg), ByHead(dbeta), dinitial};
  problem.g.read();
  problem.beta.read();
  for (const Tensor& gradient : {dq, dk, dv}) touch_pages(gradient), problem.zero_unused(gradient);
  if (dinitial) advise_huge_pages(dinitial);
  if (cu_seqlens) std::fill_n(grads.dg.at(0, 0), dg.numel(), 0.f), std::fill_n(grads.dbeta.at(0, 0), dg.numel(), 0.f);

  const Division division(problem, 0, 1.4);
  const Shared shared{problem, division.segments};
  std::vector<BackwardTask> first, second;
  for (const Piece& piece : division.whole) first.push_back({BackwardTask::kWhole, piece});
  for (const Piece& piece : division.pieces) first.push_back({BackwardTask::kCarry, piece});
  for (const Piece& piece : division.pieces) {
    first.push_back({BackwardTask::kRecord, piece});
    for (Index segment = 0; piece.strips.begin == 0 && segment < count_segments(piece.unit.sequence); ++segment)
      second.push_back({BackwardTask::kOneSegment, piece, segment});
  }
  const Index most_segments = division.whole.empty() ? 0 : count_segments(division.whole[0].unit.sequence);
  run_workers<Backward>(first, 3 * division.work, problem, grads, shared, most_segments);
  run_workers<Backward>(second, 2 * division.divided_work, problem, grads, shared, Index{0});
  grads.dg.write();
  grads.dbeta.write();
}

TW_EXPORT(gated_delta_forward);
TW_EXPORT(gated_delta_backward);

}  // namespace
}  // namespace tw::TW_ISA::delta
