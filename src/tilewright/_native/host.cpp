#include "host.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <new>
#include <stdexcept>

namespace tw {
namespace {

thread_local int requested_threads = 1;

// GNU OpenMP's workers do not survive a fork, and a parallel region would wait for them for ever.
bool forked = false;
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

}  // namespace

void set_thread_count(int threads) { requested_threads = forked ? 1 : threads; }

int thread_count() { return requested_threads; }

void run_tasks(Index tasks, void (*task)(void*, Index), void* context) {
  const int threads = requested_threads;
  if (threads == 1 || tasks == 1) {
    for (Index i = 0; i < tasks; ++i) task(context, i);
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
