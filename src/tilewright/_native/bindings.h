#pragma once

#include <nanobind/nanobind.h>

namespace tw {

void bind_cpu_kernels(nanobind::module_& module, nanobind::handle torch);
void bind_cuda_launcher(nanobind::module_& module);

// For the kernel call that this thread is about to make.
void set_thread_count(int threads);

}  // namespace tw
