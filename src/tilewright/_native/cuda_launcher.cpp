// Launches a compiled Triton kernel straight through the CUDA driver. _runtime/launch.py decides what may
// come here; anything else goes back to it. The driver is opened at run time, so building needs no CUDA.
#include <dlfcn.h>
#include <nanobind/stl/string.h>

#include <cstring>
#include <stdexcept>
#include <string>
#include <unordered_map>

#include "bindings.h"
#include "dlpack.h"

namespace nb = nanobind;

namespace tw {
namespace {

// The driver's CUlaunchAttribute and CUlaunchConfig.
struct alignas(8) Attribute {
  int id;
  alignas(8) int value[16];
};
struct Configuration {
  unsigned blocks[3], threads[3], shared_bytes;
  void* stream;
  const Attribute* attributes;
  unsigned attribute_count;
};
constexpr Attribute kMayStartEarly{6, {1}};  // CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION

struct Driver {
  void* library = dlopen("libcuda.so.1", RTLD_LAZY);

  template <class Function> Function* find(const char* name) const {
    void* symbol = library ? dlsym(library, name) : nullptr;
    if (!symbol) throw std::runtime_error(std::string("the CUDA driver has no ") + name);
    return reinterpret_cast<Function*>(symbol);
  }

  using Launch = int(const Configuration*, void*, void**, void**);
  Launch* launch = find<Launch>("cuLaunchKernelEx");
  int (*current_context)(void**) = find<int(void**)>("cuCtxGetCurrent");
  int (*push_context)(void*) = find<int(void*)>("cuCtxPushCurrent_v2");
  int (*pop_context)(void**) = find<int(void**)>("cuCtxPopCurrent_v2");
  int (*retain_primary_context)(void**, int) = find<int(void**, int)>("cuDevicePrimaryCtxRetain");
  int (*describe)(int, const char**) = find<int(int, const char**)>("cuGetErrorString");

  void check(int status) const {
    if (!status) return;
    const char* text = "unknown error";
    describe(status, &text);
    throw std::runtime_error(std::string("tilewright: CUDA kernel launch failed: ") + text);
  }
};

const Driver& driver() {
  static const Driver instance;
  return instance;
}

constexpr size_t kMaxArguments = 256, kMaxTrailingPointers = 2;

// The arguments of one call, and a key that tells apart all that Triton specialises on.
struct Call {
  union Value { int64_t integer; double real; float single; } values[kMaxArguments];
  char key[3 * kMaxArguments + 1];
  size_t count = 0, key_size = 0;
  int device = -1;

  bool add(PyObject* object) {
    if (count == kMaxArguments || key_size + 4 >= sizeof key) return false;
    if (PyLong_CheckExact(object)) {
      int overflow;
      const int64_t value = values[count++].integer = PyLong_AsLongLongAndOverflow(object, &overflow);
      key[key_size++] = static_cast<char>('0' + (value == 1) + 2 * (value % 16 == 0) + 4 * (value != static_cast<int32_t>(value)));
      return !overflow;
    }
    if (PyFloat_CheckExact(object)) {
      values[count++].single = static_cast<float>(PyFloat_AsDouble(object));
      key[key_size++] = 'f';
      return true;
    }
    if (object == Py_None || PyBool_Check(object)) {
      values[count++].integer = object == Py_True;
      key[key_size++] = object == Py_None ? 'n' : object == Py_True ? 'y' : 'b';
      return true;
    }
    if (PyTuple_CheckExact(object)) {
      key[key_size++] = '(';
      for (nb::handle item : nb::borrow<nb::tuple>(object)) {
        if (!add(item.ptr())) return false;
      }
      if (key_size + 4 >= sizeof key) return false;
      key[key_size++] = ')';
      return true;
    }
    return dlpack::is_tensor(object) && add_tensor(object);
  }

  bool add_tensor(PyObject* object) {
    dlpack::View view;
    if (dlpack::exchange->view(object, &view)) {
      PyErr_Clear();
      return false;
    }
    if (view.device_type != dlpack::kCuda || (device >= 0 && device != view.device_id)) return false;
    device = view.device_id;
    const int64_t address = values[count++].integer = reinterpret_cast<int64_t>(view.address());
    key[key_size++] = address % 16 ? 'p' : 'P';
    key[key_size++] = static_cast<char>(view.code);
    key[key_size++] = static_cast<char>(view.bits);
    return true;
  }
};

struct Loaded {
  void* function = nullptr;  // null: always take the fall-back
  void* context = nullptr;
  unsigned threads = 0, shared_bytes = 0;
  std::string passed;  // for each argument, '1' if the binary takes it and '0' if it was compiled in
  bool starts_early = false;  // it waits by itself for the kernel before it
};

class Launcher {
 public:
  Launcher(nb::object load, nb::object fall_back) : load_(std::move(load)), fall_back_(std::move(fall_back)) {}

  void operator()(nb::tuple grid, nb::args arguments) {
    if (logging_launches()) log_launch(nb::find(*this), nb::make_tuple(grid) + arguments);
    unsigned blocks[3] = {1, 1, 1};
    for (size_t axis = 0; axis < grid.size() && axis < 3; ++axis) {
      blocks[axis] = nb::cast<unsigned>(grid[axis]);
      if (!blocks[axis]) return;
    }
    Call call;
    const Loaded* kernel = call.add(arguments.ptr()) && call.device >= 0 ? &find(call, arguments) : nullptr;
    if (kernel && kernel->function) return launch(*kernel, call, blocks);
    fall_back_(grid, arguments);
  }

 private:
  const Loaded& find(Call& call, nb::handle arguments) {
    call.key[call.key_size++] = static_cast<char>(call.device);
    std::string key(call.key, call.key_size);
    if (const auto found = loaded_.find(key); found != loaded_.end()) return found->second;

    Loaded kernel;
    if (const nb::object binary = load_(call.device, arguments); !binary.is_none()) {
      kernel = {reinterpret_cast<void*>(nb::cast<uintptr_t>(binary[0])), nullptr, nb::cast<unsigned>(binary[1]),
                nb::cast<unsigned>(binary[2]), nb::cast<std::string>(binary[3]), nb::cast<bool>(binary[4])};
      if (kernel.passed.size() != call.count) kernel.function = nullptr;
      driver().check(driver().retain_primary_context(&kernel.context, call.device));
    }
    return loaded_.emplace(std::move(key), std::move(kernel)).first->second;
  }

  static void launch(const Loaded& kernel, Call& call, const unsigned* blocks) {
    void* parameters[kMaxArguments + kMaxTrailingPointers];
    size_t count = 0;
    for (size_t i = 0; i < call.count; ++i) {
      if (kernel.passed[i] == '1') parameters[count++] = &call.values[i];
    }
    // Triton appends pointers to scratch memory, which kernels that come here do not use.
    void* no_scratch = nullptr;
    for (size_t i = 0; i < kMaxTrailingPointers; ++i) parameters[count++] = &no_scratch;

    void* stream;
    if (dlpack::exchange->current_stream(dlpack::kCuda, call.device, &stream)) throw nb::python_error();

    // The tensors' device need not be this thread's current one.
    const Driver& cuda = driver();
    void* current;
    cuda.check(cuda.current_context(&current));
    if (current != kernel.context) cuda.check(cuda.push_context(kernel.context));
    const Configuration configuration{
        {blocks[0], blocks[1], blocks[2]}, {kernel.threads, 1, 1}, kernel.shared_bytes, stream, &kMayStartEarly, kernel.starts_early};
    const int status = cuda.launch(&configuration, kernel.function, parameters, nullptr);
    if (current != kernel.context) cuda.pop_context(&current);
    cuda.check(status);
  }

  nb::object load_, fall_back_;
  std::unordered_map<std::string, Loaded> loaded_;
};

}  // namespace

void bind_cuda_launcher(nb::module_& module) {
  nb::class_<Launcher>(module, "Launcher").def(nb::init<nb::object, nb::object>()).def("__call__", &Launcher::operator());
}

}  // namespace tw
