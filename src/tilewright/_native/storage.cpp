// The native half of _runtime/boundary.py.
#include "storage.h"

#include <dlfcn.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <algorithm>
#include <optional>
#include <vector>

#include "bindings.h"

namespace nb = nanobind;

namespace tw {
namespace {

// From PyTorch's stable C interface, since DLPack says nothing of the storage. Asking in Python takes five times as
// long.
using Getter = int32_t(void* const* tensor, int64_t* result);
Getter *storage_bytes, *storage_offset;
int32_t (*device_type)(void* const* tensor, int32_t* result), (*meta_device_type)();
PyObject *dtype_name, *dispatch_name;

// PyTorch's handle is the address of a pointer to the tensor's implementation. Each Python tensor has that pointer as
// one of its words, and reading it there takes a tenth as long as asking for it.
Py_ssize_t handle_word;

Py_ssize_t find_handle_word(nb::handle torch) {
  const nb::object tensor = torch.attr("Tensor")();
  void* const implementation = PyLong_AsVoidPtr(nb::object(tensor.attr("_cdata")).ptr());
  void* const* const words = reinterpret_cast<void* const*>(tensor.ptr());
  void* const* const end = words + nb::cast<size_t>(tensor.type().attr("__basicsize__")) / sizeof(void*);
  void* const* const found = std::find(words, end, implementation);
  if (found == end) throw nb::import_error("tilewright does not know how this torch lays out its tensors");
  return found - words;
}

void* const* handle_of(PyObject* tensor) { return reinterpret_cast<void* const*>(tensor) + handle_word; }

// A subclass with a __torch_dispatch__ of its own, such as DTensor, only stands for other tensors.
bool holds_its_values(nb::handle value) {
  if (dlpack::is_plain(value.ptr())) return true;
  const nb::handle base = reinterpret_cast<PyObject*>(dlpack::tensor_type);
  return dlpack::is_tensor(value.ptr()) &&
         nb::getattr(value.type(), dispatch_name).is(nb::getattr(base, dispatch_name));
}

// False for such a subclass, for a meta or sparse tensor, and for what is no tensor.
bool read_view(nb::handle value, dlpack::View& view) {
  return holds_its_values(value) && dlpack::try_view(value.ptr(), view);
}

// Or the first list that lies too deep to enter, as in one that holds itself.
nb::handle first_without_storage(nb::handle value, int depth = 0) {
  constexpr int kDeepest = 100;
  const unsigned long flags = dlpack::is_plain(value.ptr()) ? 0 : PyType_GetFlags(Py_TYPE(value.ptr()));
  if (flags & (Py_TPFLAGS_TUPLE_SUBCLASS | Py_TPFLAGS_LIST_SUBCLASS)) {
    if (depth == kDeepest) return value;
    const auto item = flags & Py_TPFLAGS_TUPLE_SUBCLASS ? PyTuple_GetItem : PyList_GetItem;
    for (Py_ssize_t i = 0; i < Py_SIZE(value.ptr()); ++i) {
      if (nb::handle found = first_without_storage(item(value.ptr(), i), depth + 1)) return found;
    }
    return {};
  }
  dlpack::View view;
  return read_view(value, view) && !has_storage(value.ptr(), view) ? value : nb::handle();
}

nb::object find_freed(nb::tuple args, std::optional<nb::dict> kwargs) {
  if (nb::handle found = first_without_storage(args)) return nb::borrow(found);
  if (!kwargs) return nb::none();
  for (auto [name, value] : *kwargs) {
    if (nb::handle found = first_without_storage(value)) return nb::borrow(found);
  }
  return nb::none();
}

// Whether all are dense, on one device and inside their storages.
bool lie_together(nb::list tensors) {
  std::optional<std::pair<int32_t, int32_t>> device;
  for (nb::handle tensor : tensors) {
    dlpack::View view;
    if (!read_view(tensor, view) || !has_storage(tensor.ptr(), view)) return false;
    const std::pair own{view.device_type, view.device_id};
    if (device.value_or(own) != own) return false;
    device = own;
  }
  return true;
}

// What some tensors were like at one time.
class Layouts {
 public:
  explicit Layouts(nb::tuple tensors) : entries_(tensors.size()) {
    for (size_t i = 0; i < entries_.size(); ++i) {
      dlpack::View view;
      if (!read_view(tensors[i], view)) continue;
      entries_[i] = {dtype_of(tensors[i]), view.device_type, view.device_id, view.ndim,
                     is_aligned(view),     numbers_.size()};
      numbers_.insert(numbers_.end(), view.shape, view.shape + view.ndim);
      numbers_.insert(numbers_.end(), view.strides, view.strides + view.ndim);
    }
  }

  // Whether each of `tensors` has its storage, and the device, dtype and shape of its entry. With `placed`, also its
  // strides and its alignment.
  bool match(nb::tuple tensors, bool placed) const {
    for (size_t i = 0; i < std::min(entries_.size(), tensors.size()); ++i) {
      const Entry& entry = entries_[i];
      const nb::handle tensor = tensors[i];
      if (!entry.dtype || !holds_its_values(tensor)) continue;
      dlpack::View view;
      if (!dlpack::try_view(tensor.ptr(), view) || !has_storage(tensor.ptr(), view)) return false;
      if (view.device_type != entry.device_type || view.device_id != entry.device_id || view.ndim != entry.ndim)
        return false;
      const int64_t* shape = numbers_.data() + entry.start;
      if (!dtype_of(tensor).is(entry.dtype) || !std::equal(shape, shape + view.ndim, view.shape)) return false;
      if (placed &&
          (is_aligned(view) < entry.aligned || !std::equal(view.strides, view.strides + view.ndim, shape + view.ndim)))
        return false;
    }
    return true;
  }

  // (dtype, the GPU's index or -1, shape, strides, aligned), or None.
  nb::object describe(size_t i) const {
    if (i >= entries_.size() || !entries_[i].dtype) return nb::none();
    const Entry& entry = entries_[i];
    nb::list shape, strides;
    for (int axis = 0; axis < entry.ndim; ++axis) {
      shape.append(numbers_[entry.start + axis]);
      strides.append(numbers_[entry.start + entry.ndim + axis]);
    }
    const int gpu = entry.device_type == dlpack::kCpu ? -1 : entry.device_id;
    return nb::make_tuple(entry.dtype, gpu, nb::tuple(shape), nb::tuple(strides), entry.aligned);
  }

 private:
  struct Entry {
    nb::object dtype;  // null if nothing is known
    int32_t device_type, device_id, ndim;
    bool aligned;
    size_t start;  // of its shape, then its strides, in numbers_
  };

  static nb::object dtype_of(nb::handle tensor) { return nb::getattr(tensor, dtype_name); }
  static bool is_aligned(const dlpack::View& view) { return reinterpret_cast<uintptr_t>(view.address()) % 16 == 0; }

  std::vector<Entry> entries_;
  std::vector<int64_t> numbers_;
};

}  // namespace

bool dlpack::is_meta(PyObject* tensor) {
  static const int32_t meta = meta_device_type();
  int32_t type;
  return !device_type(handle_of(tensor), &type) && type == meta;
}

bool has_storage(PyObject* tensor, const dlpack::View& view) {
  const int64_t reach = view.reach();
  if (!reach) return true;
  void* const* const handle = handle_of(tensor);
  int64_t bytes, offset;
  if (storage_bytes(handle, &bytes) || storage_offset(handle, &offset)) return false;
  return view.data && offset * view.item_size() + reach <= bytes;
}

void bind_storage(nb::module_& module, nb::handle torch) {
  void* library = dlopen(nb::cast<std::string>(torch.attr("_C").attr("__file__")).c_str(), RTLD_LAZY | RTLD_NOLOAD);
  storage_bytes = reinterpret_cast<Getter*>(dlsym(library, "aoti_torch_get_storage_size"));
  storage_offset = reinterpret_cast<Getter*>(dlsym(library, "aoti_torch_get_storage_offset"));
  device_type = reinterpret_cast<decltype(device_type)>(dlsym(library, "aoti_torch_get_device_type"));
  meta_device_type = reinterpret_cast<decltype(meta_device_type)>(dlsym(library, "aoti_torch_device_type_meta"));
  if (!storage_bytes || !storage_offset || !device_type || !meta_device_type)
    throw nb::import_error("tilewright needs a torch with the stable C interface");
  handle_word = find_handle_word(torch);
  dtype_name = PyUnicode_InternFromString("dtype");
  dispatch_name = PyUnicode_InternFromString("__torch_dispatch__");

  module.def("find_freed", &find_freed, nb::arg(), nb::arg().none() = nb::none());
  module.def("lie_together", &lie_together);
  nb::class_<Layouts>(module, "Layouts")
      .def(nb::init<nb::tuple>())
      .def("match", &Layouts::match)
      .def("describe", &Layouts::describe);
}

}  // namespace tw
