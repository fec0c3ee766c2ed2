// The native half of _runtime/replay.py: the signature of a call, and the log of the kernels that it launches.
#include <string>
#include <utility>

#include "bindings.h"
#include "storage.h"

namespace nb = nanobind;

namespace tw {
namespace {

thread_local PyObject* launch_log = nullptr;

bool is_true(nb::handle value) { return PyObject_IsTrue(value.ptr()) == 1; }

class Signer {
 public:
  Signer(nb::object grad_enabled, nb::tuple vetoes)
      : grad_enabled_(std::move(grad_enabled)), vetoes_(std::move(vetoes)) {}

  // Bytes that hold everything about the arguments but their tensors' values and addresses. None if a veto answers
  // true, a gradient is needed, a storage is gone, or an argument is of a kind that we cannot describe.
  nb::object operator()(nb::tuple args, nb::dict kwargs) const {
    for (nb::handle veto : vetoes_) {
      if (is_true(veto())) return nb::none();
    }
    std::string key;
    key.reserve(256);
    const bool tracking = is_true(grad_enabled_());
    for (nb::handle value : args) {
      if (!add(key, value, tracking)) return nb::none();
    }
    for (auto [name, value] : kwargs) {
      if (!add(key, name, tracking) || !add(key, value, tracking)) return nb::none();
    }
    return nb::bytes(key.data(), key.size());
  }

 private:
  template <class T> static bool append(std::string& key, char kind, const T* values, size_t count = 1) {
    key.push_back(kind);
    key.append(reinterpret_cast<const char*>(values), count * sizeof(T));
    return true;
  }

  bool add(std::string& key, nb::handle value, bool tracking) const {
    PyObject* object = value.ptr();
    if (dlpack::is_plain(object)) return add_tensor(key, value, tracking);
    if (object == Py_None || PyBool_Check(object) || PyModule_Check(object)) return append(key, 'o', &object);
    if (PyFloat_CheckExact(object)) {
      const double real = PyFloat_AsDouble(object);
      return append(key, 'f', &real);
    }
    if (PyLong_CheckExact(object)) {
      int overflow;
      const long long integer = PyLong_AsLongLongAndOverflow(object, &overflow);
      return !overflow && append(key, 'i', &integer);
    }
    if (!PyUnicode_CheckExact(object)) return false;
    Py_ssize_t size;
    const char* text = PyUnicode_AsUTF8AndSize(object, &size);
    if (!text) PyErr_Clear();
    return text && append(key, 's', &size) && append(key, ':', text, size);
  }

  bool add_tensor(std::string& key, nb::handle tensor, bool tracking) const {
    if ((tracking && is_true(tensor.attr(requires_grad_))) || is_true(tensor.attr(is_neg_)())) return false;
    dlpack::View view;
    if (!dlpack::try_view(tensor.ptr(), view) || !has_storage(tensor.ptr(), view)) return false;
    const auto misalignment = static_cast<int32_t>(reinterpret_cast<uintptr_t>(view.address()) % 16);
    const int32_t facts[] = {view.device_type, view.device_id, view.code, view.bits, view.ndim, misalignment};
    return append(key, 'T', facts, 6) && append(key, ':', view.shape, view.ndim) &&
           append(key, ':', view.strides, view.ndim);
  }

  nb::object grad_enabled_;
  nb::tuple vetoes_;
  nb::object requires_grad_ = nb::steal(PyUnicode_InternFromString("requires_grad"));
  nb::object is_neg_ = nb::steal(PyUnicode_InternFromString("is_neg"));
};

// Calls `function` under the dispatch mode `mode`, noting its launches in `log`. No Python runs between that call and
// the clean-up, so Ctrl-C cannot leave the mode on. The mode's own `with` would also set flags that threads share.
nb::object watch(nb::handle mode, nb::list log, nb::handle function, nb::tuple args, nb::dict kwargs) {
  const nb::module_ torch = nb::module_::import_("torch._C");
  const nb::object pop = torch.attr("_pop_torch_dispatch_stack");
  torch.attr("_push_on_torch_dispatch_stack")(mode);
  PyObject* const outer_log = std::exchange(launch_log, log.ptr());
  const nb::object result = nb::steal(PyObject_Call(function.ptr(), args.ptr(), kwargs.ptr()));
  launch_log = outer_log;
  {
    const nb::error_scope kept;
    pop(nb::none());
  }
  if (!result) throw nb::python_error();
  return result;
}

}  // namespace

bool logging_launches() { return launch_log; }

void log_launch(nb::handle kernel, nb::handle arguments) {
  nb::borrow<nb::list>(launch_log).append(nb::make_tuple(kernel, arguments));
}

void bind_signature(nb::module_& module) {
  nb::class_<Signer>(module, "Signer").def(nb::init<nb::object, nb::tuple>()).def("__call__", &Signer::operator());
  module.def("watch", &watch);
}

}  // namespace tw
