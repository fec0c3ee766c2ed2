#pragma once

#include <nanobind/nanobind.h>

namespace tw {

void bind_cpu_kernels(nanobind::module_& module, nanobind::handle torch);
void bind_cuda_launcher(nanobind::module_& module);
void bind_fingerprint(nanobind::module_& module);
void bind_signature(nanobind::module_& module);
void bind_storage(nanobind::module_& module, nanobind::handle torch);

// While a call is being watched for replay, each kernel that it launches is noted with its arguments.
bool logging_launches();
void log_launch(nanobind::handle kernel, nanobind::handle arguments);

// For the kernel call that this thread is about to make.
void set_thread_count(int threads);

}  // namespace tw
