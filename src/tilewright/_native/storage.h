// Whether a tensor's elements lie inside its storage. FSDP and offloading free a storage and keep the tensors on it.
#pragma once

#include "dlpack.h"

namespace tw {

// `view` is of `tensor`.
bool has_storage(PyObject* tensor, const dlpack::View& view);

// The last defence, for tensors that no op was given by name.
inline void require_storage(PyObject* tensor, const dlpack::View& view) {
  if (!has_storage(tensor, view))
    throw nanobind::value_error("a kernel got a tensor whose storage was freed or shrunk");
}

}  // namespace tw
