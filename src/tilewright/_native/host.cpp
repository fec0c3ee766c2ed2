#include "host.h"

#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <new>
#include <stdexcept>
#include <utility>

#include "team.h"

namespace tw {
namespace {

thread_local int requested_threads = 1;

// GNU OpenMP's workers do not survive a fork, and a parallel region would wait for them for ever.
bool forked = false;
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

// Spins, and after a while lets other threads have the core between looks.
template <class Ready> void wait_until(Ready ready) {
  constexpr int kSpins = 1000;
  for (int spins = 0; !ready(); spins += spins < kSpins) {
    if (spins == kSpins) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
}

// A leader posts one loop at a time. A thread reads the loop only once it holds a task, which the leader waits for.
class Team {
 public:
  void run(Index tasks, void (*task)(void*, Index), void* context) {
    task_ = task, context_ = context, tasks_ = tasks;
    unfinished_.store(tasks, std::memory_order_relaxed);
    unclaimed_.store(tasks, std::memory_order_release);
    work();
    wait_until([&] { return unfinished_.load(std::memory_order_acquire) == 0; });
    if (failure_) failed_.clear(), std::rethrow_exception(std::exchange(failure_, nullptr));
  }

  void serve() {
    while (!dismissed_) {
      wait_until([&] { return unclaimed_.load(std::memory_order_relaxed) > 0 || dismissed_; });
      work();
    }
  }

  void dismiss() { dismissed_ = true; }

 private:
  void work() {
    Index done = 0;
    for (Index left; (left = unclaimed_.fetch_sub(1, std::memory_order_acquire)) > 0; ++done) {
      try {
        task_(context_, tasks_ - left);
      } catch (...) {
        if (!failed_.test_and_set()) failure_ = std::current_exception();
      }
    }
    if (done) unfinished_.fetch_sub(done, std::memory_order_release);
  }

  alignas(64) std::atomic<Index> unclaimed_{0};
  void (*task_)(void*, Index);
  void* context_;
  Index tasks_;
  std::atomic<bool> dismissed_{false};
  alignas(64) std::atomic<Index> unfinished_{0};
  std::atomic_flag failed_ = ATOMIC_FLAG_INIT;
  std::exception_ptr failure_;
};

thread_local Team* led_team = nullptr;

}  // namespace

void set_thread_count(int threads) { requested_threads = forked ? 1 : threads; }

int thread_count() { return requested_threads; }

void run_tasks(Index tasks, void (*task)(void*, Index), void* context) {
  const int threads = requested_threads;
  if (threads == 1 || tasks == 1) {
    for (Index i = 0; i < tasks; ++i) task(context, i);
    return;
  }
  if (led_team) {
    requested_threads = 1;
    led_team->run(tasks, task, context);  // if it throws, `run_with_team` puts the count back
    requested_threads = threads;
    return;
  }
  std::atomic<Index> next{0};
  std::atomic_flag failed = ATOMIC_FLAG_INIT;
  std::exception_ptr failure;
  // Always PyTorch's full team: OpenMP ends and restarts workers when the size changes.
#pragma omp parallel num_threads(threads)
  {
    requested_threads = 1;
    try {
      for (Index i = next++; i < tasks; i = next++) task(context, i);
    } catch (...) {
      if (!failed.test_and_set()) failure = std::current_exception();
    }
  }
  requested_threads = threads;
  if (failure) std::rethrow_exception(failure);
}

void run_with_team(void (*body)(void*), void* context) {
  const int threads = requested_threads;
  if (threads == 1 || led_team) return body(context);
  Team team;
  std::exception_ptr failure;
  const pthread_t leader = pthread_self();
#pragma omp parallel num_threads(threads)
  if (pthread_equal(pthread_self(), leader)) {
    led_team = &team;
    try {
      body(context);
    } catch (...) {
      failure = std::current_exception();
    }
    led_team = nullptr;
    team.dismiss();
  } else {
    requested_threads = 1;
    team.serve();
  }
  requested_threads = threads;
  if (failure) std::rethrow_exception(failure);
}

void advise_huge_pages([[maybe_unused]] const Tensor& output) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t bytes = output.numel() * item_size(output.dtype);
  if (bytes < 4 * kHugePage) return;
  const uintptr_t start = reinterpret_cast<uintptr_t>(output.data);
  const uintptr_t first = (start + kHugePage - 1) & ~(kHugePage - 1), last = (start + bytes) & ~(kHugePage - 1);
  madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

void* allocate_aligned(size_t bytes) {
  void* memory;
  if (posix_memalign(&memory, 64, bytes)) throw std::bad_alloc();
  return memory;
}

void free_aligned(void* memory) { std::free(memory); }

#define TW_THROW_FORMATTED(Error)                          \
  char message[512];                                       \
  va_list values;                                          \
  va_start(values, format);                                \
  std::vsnprintf(message, sizeof message, format, values); \
  va_end(values);                                          \
  throw Error(message)

void fail_index(const char* format, ...) { TW_THROW_FORMATTED(std::out_of_range); }
void fail_value(const char* format, ...) { TW_THROW_FORMATTED(std::invalid_argument); }

}  // namespace tw
