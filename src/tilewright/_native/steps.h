// The steps that _runtime/replay.py recorded of a call.
#pragma once

#include <nanobind/nanobind.h>

#include <vector>

namespace tw {

namespace nb = nanobind;

// Steps over a list of values: the call's arguments, then constants, then what each step returned.
class Steps {
 public:
  using Places = std::vector<size_t>;

  Steps(nb::tuple constants, std::vector<std::pair<nb::object, Places>> steps, Places results)
      : constants_(std::move(constants)), steps_(std::move(steps)), results_(std::move(results)) {}

  nb::object run(const nb::tuple& args, const nb::dict& kwargs) const {
    std::vector<nb::object> values;
    values.reserve(args.size() + kwargs.size() + constants_.size() + steps_.size());
    for (nb::handle value : args) values.push_back(nb::borrow(value));
    for (auto [name, value] : kwargs) values.push_back(nb::borrow(value));
    for (nb::handle value : constants_) values.push_back(nb::borrow(value));
    for (const auto& [function, places] : steps_) {
      values.push_back(checked(PyObject_CallObject(function.ptr(), pick(values, places).ptr())));
    }
    return results_.size() == 1 ? values.at(results_[0]) : pick(values, results_);
  }

 private:
  static nb::object checked(PyObject* made) {
    if (!made) throw nb::python_error();
    return nb::steal(made);
  }

  static nb::object pick(const std::vector<nb::object>& values, const Places& places) {
    nb::object picked = checked(PyTuple_New(places.size()));
    for (size_t i = 0; i < places.size(); ++i) PyTuple_SET_ITEM(picked.ptr(), i, values.at(places[i]).inc_ref().ptr());
    return picked;
  }

  nb::tuple constants_;
  std::vector<std::pair<nb::object, Places>> steps_;
  Places results_;
};

}  // namespace tw
