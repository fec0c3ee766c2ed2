// The little of the CUDA driver that the launcher needs. It is opened at run time, so building needs no CUDA.
#pragma once

#include <dlfcn.h>

#include <cstdint>
#include <stdexcept>
#include <string>

namespace tw::cuda {

// CUlaunchAttribute, CUlaunchConfig and CUtensorMap.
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
struct alignas(128) TensorMap {
  uint64_t words[16];
};

constexpr Attribute kMayStartEarly{6, {1}};  // CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
constexpr int kMaxDynamicShared = 8;         // CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
constexpr int kPreferShared = 1;             // CU_FUNC_CACHE_PREFER_SHARED
constexpr int kPromote128Bytes = 2;          // CU_TENSOR_MAP_L2_PROMOTION_L2_128B
constexpr unsigned kSharedWithoutAsking = 48 << 10;

class Driver {
  void* library_ = dlopen("libcuda.so.1", RTLD_LAZY);

  // Converts to whichever type of function it is assigned to.
  struct Symbol {
    void* address;
    template <class Function> operator Function*() const { return reinterpret_cast<Function*>(address); }
  };

  Symbol find(const char* name) const {
    void* address = library_ ? dlsym(library_, name) : nullptr;
    if (!address) throw std::runtime_error(std::string("the CUDA driver has no ") + name);
    return {address};
  }

 public:
  int (*launch)(const Configuration*, void*, void**, void**) = find("cuLaunchKernelEx");
  int (*load_library)(void**, const void*, void*, void*, unsigned, void*, void*, unsigned) = find("cuLibraryLoadData");
  int (*find_kernel)(void**, void*, const char*) = find("cuLibraryGetKernel");
  int (*set_attribute)(int, int, void*, int) = find("cuKernelSetAttribute");
  int (*set_cache)(void*, int, int) = find("cuKernelSetCacheConfig");
  int (*encode_tiled)(TensorMap*, int, uint32_t, void*, const uint64_t*, const uint64_t*, const uint32_t*,
                      const uint32_t*, int, int, int, int) = find("cuTensorMapEncodeTiled");
  int (*current_device)(int*) = find("cuCtxGetDevice");
  int (*push_context)(void*) = find("cuCtxPushCurrent_v2");
  int (*pop_context)(void**) = find("cuCtxPopCurrent_v2");
  int (*retain_primary_context)(void**, int) = find("cuDevicePrimaryCtxRetain");
  int (*version)(int*) = find("cuDriverGetVersion");
  int (*describe)(int, const char**) = find("cuGetErrorString");

  void check(int status) const {
    if (!status) return;
    const char* text = "unknown error";
    describe(status, &text);
    throw std::runtime_error(std::string("tilewright: CUDA kernel launch failed: ") + text);
  }
};

inline const Driver& driver() {
  static const Driver instance;
  return instance;
}

// Keeps this thread's context if it is one of the device's, a green one for instance. Otherwise the device's primary
// context is current for a while: the tensors may be on another device, and autograd's threads start with none.
class ContextOn {
 public:
  ContextOn(int device, void* primary) {
    int current;
    pushed_ = driver().current_device(&current) || current != device;
    if (pushed_) driver().check(driver().push_context(primary));
  }
  ContextOn(const ContextOn&) = delete;
  ~ContextOn() {
    void* popped;
    if (pushed_) driver().pop_context(&popped);
  }

 private:
  bool pushed_;
};

}  // namespace tw::cuda
