// A kernel that NVIDIA's driver has loaded.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "driver.h"
#include "host/images.h"

namespace gemmsmith {

// One image on one device. host/table.h holds its lock around every call.
struct Kernel {
  const Image* image;
  int device;
  CUcontext context;
  CUfunction function = nullptr;

  Kernel(const Image& from, int ordinal) : image(&from), device(ordinal), context(primary_context(from.name, ordinal)) {
    const ContextScope scope(image->name, context);
    const RelaxedCaptureScope relaxed(image->name);
    CUmodule module;
    driver().load_module(image->name, &module, image->code);
    driver().get_function(image->name, &function, module, image->name);
  }

  // Raises its limits to admit such a launch. They are never lowered, because earlier programs rely on them.
  void admit(uint32_t shared_bytes, uint32_t cluster) {
    constexpr uint32_t kPortableCluster = 8;
    if (shared_bytes > shared_limit_) {
      set_attribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes);
      shared_limit_ = shared_bytes;
    }
    if (cluster > kPortableCluster && !large_clusters_) {
      set_attribute(CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1);
      large_clusters_ = true;
    }
  }

 private:
  // The context that the CUDA runtime, and so torch, uses for the device.
  static CUcontext primary_context(const char* kernel, int ordinal) {
    static auto& contexts = *new std::map<int, CUcontext>;  // never destroyed, like the table
    if (const auto known = contexts.find(ordinal); known != contexts.end()) return known->second;
    CUdevice device;
    CUcontext context;
    driver().init(kernel, 0);
    driver().get_device(kernel, &device, ordinal);
    driver().retain_primary_context(kernel, &context, device);
    return contexts[ordinal] = context;
  }

  void set_attribute(CUfunction_attribute attribute, int value) const {
    const ContextScope scope(image->name, context);
    const RelaxedCaptureScope relaxed(image->name);
    driver().set_attribute(image->name, function, attribute, value);
  }

  uint32_t shared_limit_ = 0;
  bool large_clusters_ = false;
};

}  // namespace gemmsmith
