// Reads tensors through DLPack's C exchange table, a stable ABI that needs no PyTorch headers.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>

namespace tw::dlpack {

constexpr int32_t kCpu = 1, kCuda = 2, kRocm = 10;
constexpr uint8_t kInt = 0, kFloat = 2, kBFloat = 4, kBool = 6;

struct View {
  void* data;
  int32_t device_type, device_id;
  int32_t ndim;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t* shape;
  int64_t* strides;
  uint64_t byte_offset;

  void* address() const { return static_cast<char*>(data) + byte_offset; }
  int64_t item_size() const { return (bits * lanes + 7) / 8; }

  // The bytes from the first element to the end of the last; 0 if there is none.
  int64_t reach() const {
    int64_t last = 0;
    for (int32_t axis = 0; axis < ndim; ++axis) {
      if (!shape[axis]) return 0;
      last += (shape[axis] - 1) * strides[axis];
    }
    return (last + 1) * item_size();
  }
};

struct Exchange {
  uint32_t major, minor;
  void* previous;
  void* owning_functions[3];
  int (*view)(void* tensor, View* out);
  int (*current_stream)(int32_t device_type, int32_t device_id, void** out);
};

// Set once, when the module loads.
inline const Exchange* exchange;
inline PyTypeObject *tensor_type, *parameter_type;

inline bool is_tensor(PyObject* object) { return PyObject_TypeCheck(object, tensor_type); }
inline bool is_plain(PyObject* object) { return Py_TYPE(object) == tensor_type || Py_TYPE(object) == parameter_type; }

bool is_meta(PyObject* tensor);  // in storage.cpp

// False for a tensor that DLPack cannot describe, such as a sparse one.
inline bool try_view(PyObject* tensor, View& view) {
  if (is_meta(tensor)) return false;  // PyTorch's refusal names every frame of the stack, which takes milliseconds
  if (!exchange->view(tensor, &view)) return true;
  if (!PyErr_ExceptionMatches(PyExc_Exception)) throw nanobind::python_error();
  PyErr_Clear();
  return false;
}

inline void connect(nanobind::handle torch) {
  nanobind::object type = torch.attr("Tensor");
  if (!nanobind::hasattr(type, "__dlpack_c_exchange_api__"))
    throw nanobind::import_error("tilewright needs torch 2.11 or newer");
  exchange = static_cast<const Exchange*>(
      PyCapsule_GetPointer(type.attr("__dlpack_c_exchange_api__").ptr(), "dlpack_exchange_api"));
  if (!exchange) throw nanobind::python_error();
  if (exchange->major != 1 || !exchange->view) throw nanobind::import_error("tilewright needs a torch with DLPack 1.x");
  tensor_type = reinterpret_cast<PyTypeObject*>(type.release().ptr());
  parameter_type =
      reinterpret_cast<PyTypeObject*>(nanobind::object(torch.attr("nn").attr("Parameter")).release().ptr());
}

}  // namespace tw::dlpack
