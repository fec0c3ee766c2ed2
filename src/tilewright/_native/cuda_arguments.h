// The arguments of one launch, read from Python, and a key that tells apart all that Triton specialises on.
#pragma once

#include <nanobind/stl/vector.h>

#include <vector>

#include "cuda_driver.h"
#include "storage.h"

namespace tw::cuda {

namespace nb = nanobind;

constexpr size_t kMaxArguments = 256, kMaxDescriptors = 12, kMaxRank = 5;

// How a compiled kernel wants a descriptor encoded; `Box` in _kernels/gpu/launch.py.
struct Box {
  int element_type, element_size, swizzle;
  std::vector<uint32_t> shape;
};

// A tensor that the kernel moves by TMA. The kernel takes its map, then each size, then each stride.
struct Descriptor {
  TensorMap map;
  void* address;
  int64_t reach, rank, shape[kMaxRank], strides[kMaxRank];

  // Needs a context.
  void encode(const Box& box) {
    uint64_t sizes[kMaxRank], byte_strides[kMaxRank] = {};
    uint32_t box_sizes[kMaxRank];
    const uint32_t steps[kMaxRank] = {1, 1, 1, 1, 1};
    for (int64_t axis = 0; axis < rank; ++axis) {  // the driver lists the dense axis first, and has no stride for it
      sizes[axis] = shape[rank - 1 - axis];
      box_sizes[axis] = box.shape.at(rank - 1 - axis);
      if (axis) byte_strides[axis - 1] = strides[rank - 1 - axis] * box.element_size;
    }
    const Driver& cuda = driver();
    cuda.check(cuda.encode_tiled(&map, box.element_type, rank, address, sizes, byte_strides, box_sizes, steps, 0,
                                 box.swizzle, kPromote128Bytes, 0));
    // Drivers up to CUDA 13.1 set a flag that is unsafe for tensors under 128 KiB. CUTLASS and Triton clear it too.
    int version;
    cuda.check(cuda.version(&version));
    if (version <= 13010 && reach < 128 << 10) map.words[1] &= ~(uint64_t{1} << 21);
  }
};

struct Arguments {
  union Value {
    int64_t integer;
    float single;
  } values[kMaxArguments];
  Descriptor descriptors[kMaxDescriptors];
  std::string key;
  size_t count = 0, descriptor_count = 0;
  int device = -1;
  bool understood = true;  // every argument is of a kind that we can pass, and every tensor on one NVIDIA GPU

  // Checks every tensor's storage, whoever launches in the end.
  explicit Arguments(nb::handle arguments) {
    key.reserve(128);
    add(arguments.ptr());
    understood &= device >= 0;
    key.push_back(static_cast<char>(device));
  }

 private:
  void push(Value value, char kind) {
    if (count < kMaxArguments) values[count++] = value;
    else understood = false;
    key.push_back(kind);
  }

  void add(PyObject* object) {
    static PyObject* const block_shape = PyUnicode_InternFromString("block_shape");
    if (PyLong_CheckExact(object)) {
      int overflow;
      const int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
      push({value},
           static_cast<char>('0' + (value == 1) + 2 * (value % 16 == 0) + 4 * (value != static_cast<int32_t>(value))));
      understood &= !overflow;
    } else if (PyFloat_CheckExact(object)) {
      push({.single = static_cast<float>(PyFloat_AsDouble(object))}, 'f');
    } else if (object == Py_None || PyBool_Check(object)) {
      push({object == Py_True}, object == Py_None ? 'n' : object == Py_True ? 'y' : 'b');
    } else if (PyTuple_Check(object)) {
      key.push_back('(');
      for (nb::handle item : nb::borrow<nb::tuple>(object)) add(item.ptr());
      key.push_back(')');
    } else if (dlpack::is_tensor(object)) {
      const int64_t address = reinterpret_cast<int64_t>(read(object).address());
      push({address}, address % 16 ? 'p' : 'P');
    } else if (nb::hasattr(object, block_shape) && descriptor_count < kMaxDescriptors) {
      add_descriptor(object, nb::getattr(object, block_shape));
    } else {
      understood = false;
    }
  }

  dlpack::View read(PyObject* tensor) {
    dlpack::View view{};
    if (!dlpack::is_tensor(tensor) || !dlpack::try_view(tensor, view)) view = {};
    if (view.device_type == dlpack::kCpu || view.device_type == dlpack::kCuda || view.device_type == dlpack::kRocm) {
      require_storage(tensor, view);
    }
    if (view.device_type == dlpack::kCuda && device < 0) device = view.device_id;
    understood &= view.device_type == dlpack::kCuda && view.device_id == device;
    key.append({'t', static_cast<char>(view.code), static_cast<char>(view.bits)});
    return view;
  }

  void add_descriptor(nb::handle object, nb::handle box) {
    static PyObject *const base = PyUnicode_InternFromString("base"),
                           *const shape = PyUnicode_InternFromString("shape"),
                           *const strides = PyUnicode_InternFromString("strides"),
                           *const layout = PyUnicode_InternFromString("layout"),
                           *const swizzle = PyUnicode_InternFromString("swizzle_byte_width");
    const dlpack::View view = read(nb::getattr(object, base).ptr());
    Descriptor& descriptor = descriptors[descriptor_count];
    descriptor.address = view.address();
    descriptor.reach = view.reach();
    int64_t box_shape[kMaxRank];
    descriptor.rank = read_axes(box, box_shape);
    understood &= read_axes(nb::getattr(object, shape), descriptor.shape) == descriptor.rank;
    understood &= read_axes(nb::getattr(object, strides), descriptor.strides) == descriptor.rank;
    push({static_cast<int64_t>(descriptor_count++)}, 'D');
    key.append({static_cast<char>(descriptor.rank),
                static_cast<char>(nb::cast<int>(nb::getattr(nb::getattr(object, layout), swizzle)))});
    key.append(reinterpret_cast<const char*>(box_shape), descriptor.rank * sizeof(int64_t));
  }

  static int64_t read_axes(nb::handle sequence, int64_t* numbers) {
    size_t rank = 0;
    for (nb::handle item : sequence) {
      if (rank == kMaxRank) throw nb::value_error("a tensor descriptor has at most five axes");
      numbers[rank++] = nb::cast<int64_t>(item);
    }
    return rank;
  }
};

}  // namespace tw::cuda
