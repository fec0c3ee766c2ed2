// Uneven tasks, for workers that hold scratch memory.
#pragma once

#include <atomic>
#include <vector>

#include "parallel.h"

namespace tw::TW_ISA {

struct Range {
  Index begin, end;
  Index size() const { return std::max<Index>(end - begin, 0); }
  Range part(Index offset, Index count) const { return {begin + offset, std::min(end, begin + offset + count)}; }
  Range within(Range other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }
};

// Runs worker.run(task) on each task in order, with one worker and its scratch memory a thread.
// `work` counts multiplications.
template <class Worker, class Task, class... Arguments>
void run_workers(const std::vector<Task>& tasks, double work, const Arguments&... arguments) {
  if (tasks.empty()) return;
  const double threads =
      std::min<double>({work / (8 * kElementsPerThread) + 1, 1.0 * thread_count(), 1.0 * tasks.size()});
  std::atomic<size_t> next = 0;
  parallel_tasks(static_cast<Index>(threads), [&](Index) {
    Worker worker{arguments...};
    for (size_t i; (i = next.fetch_add(1, std::memory_order_relaxed)) < tasks.size();) worker.run(tasks[i]);
  });
}

}  // namespace tw::TW_ISA
