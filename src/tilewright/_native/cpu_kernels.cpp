// Calls the exported CPU kernels from Python, on the chosen instruction set.
#include <nanobind/stl/string.h>

#include <cstring>
#include <list>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "bindings.h"
#include "host.h"
#include "storage.h"

namespace nb = nanobind;

namespace tw {
namespace {

constexpr const char* kIsaNames[kIsaCount] = {"portable", "neon", "avx2", "avx512", "avx512bf16"};
constexpr size_t kMaxArguments = 48;
constexpr Index kElementsWorthReleasingTheGil = 1 << 15;

struct Kernel {
  const KernelEntry* builds[kIsaCount] = {};
};

std::map<std::string, Kernel>& kernels() {
  static std::map<std::string, Kernel> table;
  return table;
}

int active_isa;
PyObject* get_num_threads;

bool cpu_supports(Isa isa) {
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (isa == Isa::avx2) return avx2;
  if (isa == Isa::avx512) return avx512;
  if (isa == Isa::avx512bf16) return avx512 && __builtin_cpu_supports("avx512bf16");
#elif defined(__aarch64__)
  if (isa == Isa::neon) return true;
#endif
  return isa == Isa::portable;
}

bool usable(int isa) { return kernels().begin()->second.builds[isa] && cpu_supports(static_cast<Isa>(isa)); }

DType dtype_of(const dlpack::View& view) {
  const int bits = view.bits;
  if (view.code == dlpack::kFloat) return bits == 32 ? DType::f32 : bits == 16 ? DType::f16 : DType::f64;
  if (view.code == dlpack::kBFloat) return DType::bf16;
  if (view.code == dlpack::kBool) return DType::boolean;
  if (view.code == dlpack::kInt)
    return bits == 64 ? DType::i64 : bits == 32 ? DType::i32 : bits == 16 ? DType::i16 : DType::i8;
  if (bits == 8) return DType::u8;
  throw nb::type_error("a CPU kernel got a tensor of an unsupported dtype");
}

Tensor read_tensor(nb::handle object, Index& elements) {
  if (object.is_none()) return {};
  if (!dlpack::is_tensor(object.ptr())) throw nb::type_error("a CPU kernel expected a tensor or None");
  dlpack::View view;
  if (dlpack::exchange->view(object.ptr(), &view)) throw nb::python_error();
  if (view.device_type != dlpack::kCpu) throw nb::value_error("a CPU kernel got a tensor on another device");
  require_storage(object.ptr(), view);
  const Tensor tensor{view.address(), dtype_of(view), view.ndim, view.shape, view.strides};
  elements += tensor.numel();
  return tensor;
}

void call(const Kernel& kernel, nb::args objects) {
  if (logging_launches()) log_launch(nb::find(kernel), objects);
  const KernelEntry& entry = *kernel.builds[active_isa];
  const size_t count = std::strlen(entry.signature);
  if (objects.size() != count || count > kMaxArguments)
    fail_value("%s takes %zu arguments, got %zu", entry.name, count, objects.size());

  Argument arguments[kMaxArguments];
  std::list<std::vector<Tensor>> lists;
  Index elements = 0;
  for (size_t i = 0; i < count; ++i) {
    const nb::handle object = objects[i];
    if (entry.signature[i] == 'T') {
      arguments[i].tensor = read_tensor(object, elements);
    } else if (entry.signature[i] == 'L') {
      std::vector<Tensor>& list = lists.emplace_back();
      for (nb::handle item : object) list.push_back(read_tensor(item, elements));
      arguments[i].list = {list.data(), static_cast<Index>(list.size())};
    } else if (entry.signature[i] == 'r') {
      arguments[i].real = PyFloat_AsDouble(object.ptr());
    } else {
      arguments[i].integer = PyLong_AsLongLong(object.ptr());
    }
    if (PyErr_Occurred()) throw nb::python_error();
  }

  set_thread_count(nb::cast<int>(nb::handle(get_num_threads)()));
  std::optional<nb::gil_scoped_release> released;
  if (elements >= kElementsWorthReleasingTheGil) released.emplace();
  entry.call(arguments);
}

}  // namespace

bool add_kernel(const KernelEntry* entry) {
  const KernelEntry*& slot = kernels()[entry->name].builds[static_cast<int>(entry->isa)];
  if (slot) fail_value("two CPU kernels are named %s", entry->name);
  slot = entry;
  return true;
}

void bind_cpu_kernels(nb::module_& module, nb::handle torch) {
  get_num_threads = nb::object(torch.attr("get_num_threads")).release().ptr();
  nb::class_<Kernel>(module, "CpuKernel").def("__call__", &call);

  nb::dict table;
  for (auto& [name, kernel] : kernels()) table[name.c_str()] = nb::cast(&kernel, nb::rv_policy::reference);
  module.attr("cpu_kernels") = table;

  nb::list names;
  for (int isa = 0; isa < kIsaCount; ++isa) {
    if (!usable(isa)) continue;
    names.append(kIsaNames[isa]);
    active_isa = isa;
  }
  if (!names.size()) throw nb::import_error("this build of tilewright has no kernels for this CPU");
  module.attr("usable_isas") = nb::tuple(names);

  module.def("active_isa", [] { return kIsaNames[active_isa]; });
  module.def("set_isa", [](const std::string& name) {
    for (int isa = 0; isa < kIsaCount; ++isa) {
      if (name == kIsaNames[isa] && usable(isa)) return void(active_isa = isa);
    }
    fail_value("this CPU and build cannot run the instruction set '%s'", name.c_str());
  });
}

}  // namespace tw
