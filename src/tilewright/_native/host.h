// Services compiled once, for the baseline instruction set: threads, memory, errors and the kernel table.
#pragma once

#include <cstddef>

#include "tensor.h"

namespace tw {

// In rising order of preference on each architecture.
enum class Isa : uint8_t { portable, neon, avx2, avx512, avx512bf16 };
constexpr int kIsaCount = 5;

union Argument {
  Tensor tensor;
  TensorList list;
  Index integer;
  double real;
};

struct KernelEntry {
  const char* name;
  Isa isa;
  const char* signature;  // a letter an argument: Tensor, List, integer, real
  void (*call)(const Argument*);
};

bool add_kernel(const KernelEntry* entry);

// How many threads this call may use: PyTorch's setting, or 1 after a fork and inside a parallel loop.
int thread_count();

// Runs task(context, i) for each i below `tasks`, handed out in order to whichever thread is free.
// The first exception is thrown again in the caller.
void run_tasks(Index tasks, void (*task)(void*, Index), void* context);

// Asks for huge pages under a large fresh output, whose page faults would cost more than the kernel.
void advise_huge_pages(const Tensor& output);

void* allocate_aligned(size_t bytes);
void free_aligned(void* memory);

// Become Python's IndexError and ValueError.
[[noreturn]] void fail_index(const char* format, ...) __attribute__((format(printf, 1, 2)));
[[noreturn]] void fail_value(const char* format, ...) __attribute__((format(printf, 1, 2)));

}  // namespace tw
