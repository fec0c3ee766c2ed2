// Threaded loops and scratch memory.
#pragma once

#include <algorithm>

#include "_native/host.h"

namespace tw::TW_ISA {

TW_INLINE constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
TW_INLINE constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// Below this many elements, waking another thread costs more than it saves.
constexpr Index kElementsPerThread = 16384;

// Calls body(task) for each task, on whichever thread is free. For work that comes in uneven pieces.
template <class Body> void parallel_tasks(Index tasks, Body body) {
  run_tasks(tasks, [](void* context, Index task) { (*static_cast<Body*>(context))(task); }, &body);
}

// Calls body(begin, end) on one range of [0, count) a thread. An item stands for `cost` elements.
// The ranges move with the thread count, so no sum may depend on where they end.
template <class Body> void parallel_for(Index count, Index cost, Body body) {
  if (count <= 0) return;
  const Index threads = std::clamp<Index>(count * cost / kElementsPerThread, 1, std::min<Index>(count, thread_count()));
  parallel_tasks(threads, [&](Index task) { body(count * task / threads, count * (task + 1) / threads); });
}

// Uninitialised memory on a cache-line boundary.
template <class T> class Buffer {
 public:
  explicit Buffer(Index count) : data_(count ? static_cast<T*>(allocate_aligned(count * sizeof(T))) : nullptr) {}
  ~Buffer() { free_aligned(data_); }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  TW_INLINE T* data() const { return data_; }
  TW_INLINE T& operator[](Index index) const { return data_[index]; }

 private:
  T* data_;
};

}  // namespace tw::TW_ISA
