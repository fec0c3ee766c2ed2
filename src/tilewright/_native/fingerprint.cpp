// The native half of _models/settling.py: a number that changes with the structure of a tree of modules.
#include <algorithm>
#include <cstdint>
#include <vector>

#include "bindings.h"

namespace nb = nanobind;

namespace tw {
namespace {

// PyTorch's names come from _runtime/torch_internals.py.
class Fingerprinter {
 public:
  Fingerprinter(nb::object module_type, nb::str children, nb::tuple hook_tables, nb::dict globals,
                nb::tuple global_hook_tables)
      : module_type_(module_type),
        children_(nb::hash(children)),
        globals_(globals),
        global_tables_(global_hook_tables) {
    for (nb::handle name : hook_tables) hook_tables_.push_back(nb::hash(name));
  }

  // Of their classes, the names of their attributes and their numbers of hooks. None if a class has no version.
  nb::object take(nb::tuple modules) const {
    Walk walk;
    for (nb::handle name : global_tables_) walk.add(nb::len(nb::object(globals_[name])));
    for (nb::handle module : modules) visit(module.ptr(), walk);
    return walk.versioned ? nb::cast(walk.digest) : nb::object(nb::none());
  }

 private:
  struct Walk {
    uint64_t digest = 0;
    bool versioned = true;
    std::vector<PyObject*> ancestors;  // children may form a cycle

    void add(uint64_t word) {
      digest = (digest ^ word) * 0x9E3779B97F4A7C15 + 1;
      digest ^= digest >> 32;
    }
  };

  void visit(PyObject* module, Walk& walk) const {
    // CPython gives a class a new version whenever it or a base changes, at the next look-up of an attribute.
    PyTypeObject* type = Py_TYPE(module);
    if (!type->tp_version_tag) nb::hasattr(reinterpret_cast<PyObject*>(type), any_name_);
    walk.versioned &= type->tp_version_tag != 0;
    walk.add(type->tp_version_tag);
    if (!PyObject_TypeCheck(module, reinterpret_cast<PyTypeObject*>(module_type_.ptr()))) return;
    if (std::ranges::count(walk.ancestors, module)) return;

    const nb::object attributes = nb::steal(PyObject_GenericGetDict(module, nullptr));
    if (!attributes) throw nb::python_error();
    PyObject *name, *value, *children = nullptr;
    for (Py_ssize_t at = 0; PyDict_Next(attributes.ptr(), &at, &name, &value);) {
      const Py_hash_t hash = hash_of(name);
      walk.add(hash);
      if (hash == children_ && PyDict_Check(value)) children = value;
      else if (std::ranges::count(hook_tables_, hash) && PyDict_Check(value)) walk.add(PyDict_GET_SIZE(value));
    }
    if (!children || !PyDict_GET_SIZE(children)) return;
    walk.add(PyDict_GET_SIZE(children));
    walk.ancestors.push_back(module);
    for (Py_ssize_t at = 0; PyDict_Next(children, &at, &name, &value);) {
      walk.add(hash_of(name));
      visit(value, walk);
    }
    walk.ancestors.pop_back();
  }

  // As a plain string's, so that nobody's code runs during the walk.
  static Py_hash_t hash_of(PyObject* name) { return PyUnicode_Check(name) ? PyUnicode_Type.tp_hash(name) : 0; }

  nb::object module_type_;
  Py_hash_t children_;
  std::vector<Py_hash_t> hook_tables_;
  nb::dict globals_;
  nb::tuple global_tables_;
  nb::object any_name_ = nb::steal(PyUnicode_InternFromString("__init__"));
};

}  // namespace

void bind_fingerprint(nb::module_& module) {
  nb::class_<Fingerprinter>(module, "Fingerprinter")
      .def(nb::init<nb::object, nb::str, nb::tuple, nb::dict, nb::tuple>())
      .def("take", &Fingerprinter::take);
}

}  // namespace tw
