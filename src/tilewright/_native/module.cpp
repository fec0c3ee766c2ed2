#include "bindings.h"
#include "dlpack.h"

NB_MODULE(_C, module) {
  // Kernels and launchers live in module-level caches until the process ends.
  nanobind::set_leak_warnings(false);
  const nanobind::module_ torch = nanobind::module_::import_("torch");
  tw::dlpack::connect(torch);
  tw::bind_cpu_kernels(module, torch);
  tw::bind_cuda_launcher(module);
  tw::bind_fingerprint(module);
  tw::bind_signature(module);
  tw::bind_storage(module, torch);
}
