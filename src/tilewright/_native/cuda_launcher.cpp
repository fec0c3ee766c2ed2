// Launches a compiled Triton kernel straight through the CUDA driver. _kernels/gpu/launch.py decides what may come
// here; anything else goes back to it.
#include <nanobind/stl/string.h>

#include <map>
#include <unordered_map>

#include "bindings.h"
#include "cuda_arguments.h"

namespace tw::cuda {
namespace {

constexpr size_t kScratchPointers = 2;  // Triton appends them, and kernels that come here do not use them

thread_local bool only_compiling = false;  // every launch then takes the fall-back, which does just that

// One specialisation on one device; `Binary` in _kernels/gpu/launch.py.
struct Loaded {
  void* kernel = nullptr;  // null: always take the fall-back
  void* primary_context = nullptr;
  unsigned threads = 0, shared_bytes = 0;
  std::string passed;
  std::vector<Box> boxes;
  bool starts_early = false;
};

// A library's kernel belongs to no context: the driver loads it into whichever one launches it.
void* load_kernel(nb::handle binary, unsigned shared_bytes, int device) {
  static std::map<std::pair<std::string, int>, void*> kernels;
  const std::pair key{nb::cast<std::string>(binary.attr("hash")), device};
  if (const auto found = kernels.find(key); found != kernels.end()) return found->second;

  const std::string name = nb::cast<std::string>(binary.attr("name"));
  const nb::bytes code = nb::cast<nb::bytes>(binary.attr("code"));
  const void* image = code.data();
  void *library, *kernel;
  {
    const nb::gil_scoped_release released;
    const Driver& cuda = driver();
    cuda.check(cuda.load_library(&library, image, nullptr, nullptr, 0, nullptr, nullptr, 0));
    cuda.check(cuda.find_kernel(&kernel, library, name.c_str()));
    if (shared_bytes > kSharedWithoutAsking) {
      cuda.check(cuda.set_attribute(kMaxDynamicShared, shared_bytes, kernel, device));
      cuda.check(cuda.set_cache(kernel, kPreferShared, device));
    }
  }
  return kernels[key] = kernel;
}

class Launcher {
 public:
  Launcher(nb::object compile, nb::object fall_back) : compile_(std::move(compile)), fall_back_(std::move(fall_back)) {}

  void operator()(nb::tuple grid, nb::args objects) {
    if (logging_launches()) log_launch(nb::find(*this), nb::make_tuple(grid) + objects);
    unsigned blocks[3] = {1, 1, 1};
    for (size_t axis = 0; axis < grid.size() && axis < 3; ++axis) {
      blocks[axis] = nb::cast<unsigned>(grid[axis]);
      if (!blocks[axis]) return;
    }
    Arguments arguments(objects);
    if (!arguments.understood || only_compiling) return void(fall_back_(grid, objects));
    const Loaded& loaded = find(arguments, objects);
    const ContextOn context(arguments.device, loaded.primary_context);
    if (loaded.kernel) launch(loaded, arguments, blocks);
    else fall_back_(grid, objects);
  }

 private:
  const Loaded& find(const Arguments& arguments, nb::handle objects) {
    if (const auto found = loaded_.find(arguments.key); found != loaded_.end()) return found->second;

    Loaded loaded;
    driver().check(driver().retain_primary_context(&loaded.primary_context, arguments.device));
    const ContextOn context(arguments.device, loaded.primary_context);
    if (const nb::object binary = compile_(arguments.device, objects); !binary.is_none()) {
      loaded.threads = nb::cast<unsigned>(binary.attr("threads"));
      loaded.shared_bytes = nb::cast<unsigned>(binary.attr("shared_bytes"));
      loaded.passed = nb::cast<std::string>(binary.attr("passed"));
      loaded.starts_early = nb::cast<bool>(binary.attr("starts_early"));
      for (nb::handle box : binary.attr("boxes")) {
        loaded.boxes.push_back({nb::cast<int>(box.attr("element_type")), nb::cast<int>(box.attr("element_size")),
                                nb::cast<int>(box.attr("swizzle")),
                                nb::cast<std::vector<uint32_t>>(box.attr("shape"))});
      }
      if (loaded.passed.size() == arguments.count && loaded.boxes.size() == arguments.descriptor_count) {
        loaded.kernel = load_kernel(binary, loaded.shared_bytes, arguments.device);
      }
    }
    return loaded_.emplace(arguments.key, std::move(loaded)).first->second;
  }

  static void launch(const Loaded& loaded, Arguments& arguments, const unsigned* blocks) {
    void* parameters[kMaxArguments + 2 * kMaxRank * kMaxDescriptors + kScratchPointers];
    size_t count = 0;
    for (size_t i = 0; i < arguments.count; ++i) {
      if (loaded.passed[i] == '1') parameters[count++] = &arguments.values[i];
      if (loaded.passed[i] != 'D') continue;
      const int64_t index = arguments.values[i].integer;
      Descriptor& descriptor = arguments.descriptors[index];
      descriptor.encode(loaded.boxes[index]);
      parameters[count++] = &descriptor.map;
      for (int64_t axis = 0; axis < descriptor.rank; ++axis) parameters[count++] = &descriptor.shape[axis];
      for (int64_t axis = 0; axis < descriptor.rank; ++axis) parameters[count++] = &descriptor.strides[axis];
    }
    void* no_scratch = nullptr;
    for (size_t i = 0; i < kScratchPointers; ++i) parameters[count++] = &no_scratch;

    void* stream;
    if (dlpack::exchange->current_stream(dlpack::kCuda, arguments.device, &stream)) throw nb::python_error();
    const Configuration configuration{{blocks[0], blocks[1], blocks[2]},
                                      {loaded.threads, 1, 1},
                                      loaded.shared_bytes,
                                      stream,
                                      &kMayStartEarly,
                                      loaded.starts_early};
    const nb::gil_scoped_release released;  // a launch blocks while the GPU's queue is full
    driver().check(driver().launch(&configuration, loaded.kernel, parameters, nullptr));
  }

  nb::object compile_, fall_back_;
  std::unordered_map<std::string, Loaded> loaded_;
};

}  // namespace
}  // namespace tw::cuda

void tw::bind_cuda_launcher(nanobind::module_& module) {
  using cuda::Launcher;
  nanobind::class_<Launcher>(module, "Launcher")
      .def(nanobind::init<nanobind::object, nanobind::object>())
      .def("__call__", &Launcher::operator());
  module.def("is_only_compiling", [] { return cuda::only_compiling; });
  module.def("set_only_compiling", [](bool wanted) { cuda::only_compiling = wanted; });
}
