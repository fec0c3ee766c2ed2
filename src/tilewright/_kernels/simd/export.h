// TW_EXPORT(function) makes a kernel callable from Python, under its own name and with its own arguments.
#pragma once

#include <type_traits>
#include <utility>

#include "_native/host.h"

namespace tw::TW_ISA {

template <class T> constexpr char argument_letter() {
  if (std::is_same_v<T, Tensor>) return 'T';
  if (std::is_same_v<T, TensorList>) return 'L';
  return std::is_floating_point_v<T> ? 'r' : 'i';
}

template <class T> TW_INLINE T unpack(const Argument& argument) {
  if constexpr (std::is_same_v<T, Tensor>) return argument.tensor;
  else if constexpr (std::is_same_v<T, TensorList>) return argument.list;
  else if constexpr (std::is_floating_point_v<T>) return static_cast<T>(argument.real);
  else return static_cast<T>(argument.integer);
}

template <auto kernel> struct Exported;

template <class... Parameters, void (*kernel)(Parameters...)> struct Exported<kernel> {
  static constexpr char signature[] = {argument_letter<std::decay_t<Parameters>>()..., '\0'};

  template <size_t... positions> static void spread(const Argument* arguments, std::index_sequence<positions...>) {
    kernel(unpack<std::decay_t<Parameters>>(arguments[positions])...);
  }
  static void call(const Argument* arguments) { spread(arguments, std::index_sequence_for<Parameters...>{}); }
};

}  // namespace tw::TW_ISA

// The entry is constant data, so loading the module runs no instruction that this CPU may lack.
#define TW_EXPORT(kernel)                                                                                          \
  constexpr KernelEntry kernel##_entry{#kernel, Isa::TW_ISA, Exported<kernel>::signature, Exported<kernel>::call}; \
  [[maybe_unused]] const bool kernel##_added = add_kernel(&kernel##_entry)
