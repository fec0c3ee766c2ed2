// TW_EXPORT(function) makes a kernel callable from Python, under its own name and with its own arguments.
#pragma once

#include <array>
#include <string_view>
#include <type_traits>
#include <utility>

#include "_native/host.h"

namespace tw::TW_ISA {

// A parameter that takes several of Python's arguments: it names their letters, and is constructed from them.
template <class T>
concept Composite = requires { T::kLetters; };

template <class T> constexpr std::string_view letters_of() {
  if constexpr (Composite<T>) return T::kLetters;
  if (std::is_same_v<T, Tensor>) return "T";
  if (std::is_same_v<T, TensorList>) return "L";
  return std::is_floating_point_v<T> ? "r" : "i";
}

template <class T> TW_INLINE T unpack(const Argument* argument) {
  if constexpr (Composite<T>) return T(argument);
  else if constexpr (std::is_same_v<T, Tensor>) return argument->tensor;
  else if constexpr (std::is_same_v<T, TensorList>) return argument->list;
  else if constexpr (std::is_floating_point_v<T>) return static_cast<T>(argument->real);
  else return static_cast<T>(argument->integer);
}

template <auto kernel> struct Exported;

template <class... Parameters, void (*kernel)(Parameters...)> struct Exported<kernel> {
  static constexpr std::array<std::string_view, sizeof...(Parameters)> letters{
      letters_of<std::decay_t<Parameters>>()...};

  template <size_t position>
  static constexpr size_t start = [] {
    size_t count = 0;
    for (size_t i = 0; i != position; ++i) count += letters[i].size();
    return count;
  }();

  static constexpr auto signature = [] {
    std::array<char, (letters_of<std::decay_t<Parameters>>().size() + ... + 1)> text{};
    char* next = text.data();
    for (const std::string_view some : letters) next += some.copy(next, some.size());
    return text;
  }();

  template <size_t... positions> static void spread(const Argument* arguments, std::index_sequence<positions...>) {
    kernel(unpack<std::decay_t<Parameters>>(arguments + start<positions>)...);
  }
  static void call(const Argument* arguments) { spread(arguments, std::index_sequence_for<Parameters...>{}); }
};

}  // namespace tw::TW_ISA

// The entry is constant data, so loading the module runs no instruction that this CPU may lack.
#define TW_EXPORT(kernel)                                                                        \
  constexpr KernelEntry kernel##_entry{#kernel, Isa::TW_ISA, Exported<kernel>::signature.data(), \
                                       Exported<kernel>::call};                                  \
  [[maybe_unused]] const bool kernel##_added = add_kernel(&kernel##_entry)
