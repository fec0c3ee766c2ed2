// Attention's entry points. Each divides a call into tasks for the workers of the cpu_*.h files.
#include <numeric>

#include "cpu_backward.h"
#include "cpu_decode.h"

namespace tw::TW_ISA::attention {
namespace {

template <class Body> void with_factor([[maybe_unused]] DType dtype, Body body) {
#ifdef TW_ISA_avx512bf16
  // Intel's vector units multiply pairs more slowly than floats.
  if (dtype == DType::bf16 && (has_amx() || !__builtin_cpu_is("intel"))) return body(BFloat16Pair{});
#endif
  body(float{});
}

// Roughly the multiplications of one unit's forward pass.
double unit_work(const Problem& problem, const Sequence& sequence) {
  const Index keys = std::min(sequence.k_length, sequence.upper - sequence.lower + 1);
  return static_cast<double>(sequence.q_length * problem.group + kLanes) * (keys + kLanes) *
         (problem.head_dim + problem.v_head_dim);
}

double total_work(const Problem& problem) {
  double work = 0;
  for (const Sequence& sequence : problem.sequences) work += unit_work(problem, sequence) * problem.kv_heads;
  return work;
}

// Dropout is left to the blocked kernel.
bool decodes(const Problem& problem, const Sequence& sequence) {
  return sequence.q_length * problem.group <= kDecodeRows && !problem.seed;
}

void run_decode(const Problem& problem, const Results& results) {
  std::vector<DecodeTask> tasks;
  Index floats = 0;
  double work = 0;
  for (const Sequence& sequence : problem.sequences) {
    const WorkUnit unit{problem, sequence, 0};
    if (unit.rows() == 0 || !decodes(problem, sequence)) continue;
    const Range seen = unit.keys_of({0, unit.rows()});
    const Index splits = std::max<Index>(ceil_div(seen.size(), kSplitKeys), 1),
                size = unit.rows() * partial_pitch(problem);
    const Index pieces = splits * std::ssize(problem.sequences);
    const Index heads = std::clamp<Index>(pieces * problem.kv_heads / (4 * thread_count()), 1, problem.kv_heads);
    for (Index split = 0; split < splits; ++split) {
      const Range keys = seen.within({seen.begin + split * kSplitKeys, seen.begin + (split + 1) * kSplitKeys});
      for (Index head = 0; head < problem.kv_heads; head += heads) {
        tasks.push_back(
            {sequence.index, {head, std::min(head + heads, problem.kv_heads)}, keys, split, splits, floats});
      }
    }
    floats += problem.kv_heads * splits * size;
    work += unit_work(problem, sequence) * problem.kv_heads;
  }
  const Buffer<float> partials(floats);
  run_workers<Decode>(tasks, work / 2, problem, partials.data());
  run_workers<Combine>(tasks, floats, problem, results, partials.data());
}

void run_forward(const Problem& problem, const Results& results) {
  advise_huge_pages(results.out);
  Problem::zero_unused(problem.cu_q, results.out);
  Problem::for_each_unused(problem.cu_q, results.out, [&](Index head, Index token) {
    results.lse.as<float>()[head * problem.q.size(2) + token] = -kInfinity;
  });
  run_decode(problem, results);

  const Index all_rows = problem.q.rows();
  const Index block =
      std::clamp(all_rows / (4 * thread_count()) / kPanel * kPanel, std::max<Index>(kPanel, 32), kForwardRows);
  std::vector<ForwardTask> tasks;
  Index most_rows = 0;
  for (const Sequence& sequence : problem.sequences) {
    if (decodes(problem, sequence)) continue;
    const Index rows = sequence.q_length * problem.group;
    most_rows = std::max(most_rows, std::min(rows, block));
    for (Index head = 0; head < problem.kv_heads; ++head) {
      // Under a causal mask the last rows take longest, so they go first.
      for (Index first = round_up(rows, block) - block; first >= 0; first -= block) {
        tasks.push_back({sequence.index, head, {first, std::min(first + block, rows)}});
      }
    }
  }
  with_factor(problem.q.dtype,
              [&]<class F>(F) { run_workers<Forward<F>>(tasks, total_work(problem), problem, results, most_rows); });
}

// Whole units, longest first, for as long as they leave the threads evenly loaded; then the rest in pieces.
std::vector<BackwardTask> backward_tasks(const Problem& problem, double work) {
  std::vector<Sequence> order = problem.sequences;
  std::sort(order.begin(), order.end(),
            [&](const auto& a, const auto& b) { return unit_work(problem, a) > unit_work(problem, b); });
  const Index threads = thread_count();
  std::vector<double> loads(threads);
  std::vector<BackwardTask> tasks, pieces;
  for (const Sequence& sequence : order) {
    const Range rows{0, sequence.q_length * problem.group}, keys{0, sequence.k_length};
    const double cost = unit_work(problem, sequence);
    for (Index head = 0; head < problem.kv_heads; ++head) {
      double& least = *std::min_element(loads.begin(), loads.end());
      if (least + cost <= 1.2 * work / threads || cost < 1e6) {
        least += cost;
        tasks.push_back({sequence.index, head, rows, keys, true, true});
        continue;
      }
      const Index key_step = kKeys * std::max<Index>(keys.end / (kKeys * 2 * threads), 1);
      for (Index first = 0; first < keys.end; first += key_step) {
        tasks.push_back({sequence.index, head, rows, keys.within({first, first + key_step}), false, true});
      }
      for (Index first = round_up(rows.end, kBackwardRows) - kBackwardRows; first >= 0; first -= kBackwardRows) {
        pieces.push_back({sequence.index, head, rows.within({first, first + kBackwardRows}), keys, true, false});
      }
    }
  }
  tasks.insert(tasks.end(), pieces.begin(), pieces.end());
  return tasks;
}

// `shares` is (B, H, S).
void sum_sink_shares(const Problem& problem, const std::vector<float>& shares, const Tensor& dsinks) {
  const Index tokens = problem.q.size(2);
  std::vector<float> totals(round_up(problem.heads, kLanes));
  for (Index head = 0; head < problem.heads; ++head) {
    double total = 0;
    for (Index batch = 0; batch < problem.q.size(0); ++batch) {
      const float* first = shares.data() + (batch * problem.heads + head) * tokens;
      total = std::accumulate(first, first + tokens, total);
    }
    totals[head] = static_cast<float>(total);
  }
  sum_partials(totals.data(), 1, std::ssize(totals), dsinks);
}

// `params` are the fields of Params, which a call from Python passes one by one.
template <class... Fields> struct Entries {
  static void forward(Tensor q, Tensor k, Tensor v, Tensor mask, Tensor slopes, Tensor sinks, Tensor seed, Tensor cu_q,
                      Tensor cu_k, Tensor out, Tensor lse, Tensor residue, Fields... params) {
    run_forward(Problem{q, k, v, mask, slopes, sinks, seed, cu_q, cu_k, {}, {}, {params...}}, {out, lse, residue});
  }

  static void paged(Tensor q, Tensor k, Tensor v, Tensor slopes, Tensor sinks, Tensor cu_q, Tensor page_table,
                    Tensor kv_lens, Tensor out, Tensor lse, Fields... params) {
    run_forward(Problem{q, k, v, {}, slopes, sinks, {}, cu_q, {}, page_table, kv_lens, {params...}}, {out, lse, {}});
  }

  static void backward(Tensor q, Tensor k, Tensor v, Tensor mask, Tensor slopes, Tensor sinks, Tensor seed, Tensor cu_q,
                       Tensor cu_k, Tensor dout, Tensor dlse, Tensor out, Tensor lse, Tensor residue, Tensor dq,
                       Tensor dk, Tensor dv, Tensor dscores, Tensor dslopes, Tensor dsinks, Fields... params) {
    const Problem problem{q, k, v, mask, slopes, sinks, seed, cu_q, cu_k, {}, {}, {params...}};
    std::vector<float> sink_shares(dsinks ? q.rows() : 0);
    const Gradients grads{
        dout, dlse, out, lse, residue, dq, dk, dv, dscores, dslopes, dsinks ? sink_shares.data() : nullptr};
    for (const Tensor& gradient : {dq, dk, dv}) advise_huge_pages(gradient);
    Problem::zero_unused(cu_q, dq);
    Problem::zero_unused(cu_k, dk);
    Problem::zero_unused(cu_k, dv);
    const double work = total_work(problem);
    const std::vector<BackwardTask> tasks = backward_tasks(problem, work);
    Index most_keys = 0;
    for (const BackwardTask& task : tasks) most_keys = std::max(most_keys, task.for_keys ? task.keys.size() : 0);
    with_factor(q.dtype, [&]<class F>(F) { run_workers<Backward<F>>(tasks, work, problem, grads, most_keys); });
    if (dsinks) sum_sink_shares(problem, sink_shares, dsinks);
  }
};

using Entry = Entries<Index, Index, Index, Index, Index, float, float, Index, float>;
constexpr auto attention_forward = Entry::forward;
constexpr auto attention_paged = Entry::paged;
constexpr auto attention_backward = Entry::backward;

TW_EXPORT(attention_forward);
TW_EXPORT(attention_paged);
TW_EXPORT(attention_backward);

}  // namespace
}  // namespace tw::TW_ISA::attention
