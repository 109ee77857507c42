// Loads embedded kernels on demand. They stay loaded until the process ends, since a CUDA graph may hold any of them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

#include "host/driver.h"
#include "host/images.h"

namespace gemmsmith {

// One image on one device.
struct Kernel {
  const Image* image;
  int device;
  CUcontext context;
  CUfunction function = nullptr;
  uint32_t shared_limit = 0;
  bool large_clusters = false;
};

class KernelTable {
 public:
  int load(const std::string& name, const std::string& arch, int device) {
    const auto images = embedded_images();
    const auto image = std::ranges::find_if(images, [&](const Image& i) { return i.name == name && i.arch == arch; });
    if (image == images.end()) throw std::invalid_argument("this build has no kernel " + name + " for " + arch);

    const std::lock_guard lock(mutex_);
    const auto known =
        std::ranges::find_if(kernels_, [&](const Kernel& k) { return k.image == &*image && k.device == device; });
    if (known != kernels_.end()) return known - kernels_.begin() + 1;

    Kernel kernel{&*image, device, primary_context(name, device)};
    const ContextScope context(name, kernel.context);
    const RelaxedCaptureScope relaxed(name);
    CUmodule module;
    driver().load_module(name, &module, image->cubin);
    driver().get_function(name, &kernel.function, module, image->name);
    kernels_.push_back(kernel);
    return kernels_.size();
  }

  // The kernel behind a handle, with its limits raised to admit such a launch. Limits are never lowered, because
  // earlier programs rely on them.
  Kernel prepare(int handle, int device, uint32_t shared_bytes, uint32_t cluster) {
    constexpr uint32_t kPortableCluster = 8;
    if (cluster == 0) throw std::invalid_argument("cluster must be at least 1, got 0");
    const std::lock_guard lock(mutex_);
    if (handle < 1 || handle > std::ssize(kernels_) || kernels_[handle - 1].device != device) {
      throw std::invalid_argument(std::to_string(handle) + " is not the handle of a kernel on device " +
                                  std::to_string(device));
    }
    Kernel& kernel = kernels_[handle - 1];
    if (shared_bytes > kernel.shared_limit) {
      set_attribute(kernel, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes);
      kernel.shared_limit = shared_bytes;
    }
    if (cluster > kPortableCluster && !kernel.large_clusters) {
      set_attribute(kernel, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1);
      kernel.large_clusters = true;
    }
    return kernel;
  }

 private:
  // The context that the CUDA runtime, and so torch, uses for the device.
  CUcontext primary_context(const std::string& kernel, int ordinal) {
    if (const auto known = contexts_.find(ordinal); known != contexts_.end()) return known->second;
    CUdevice device;
    CUcontext context;
    driver().init(kernel, 0);
    driver().get_device(kernel, &device, ordinal);
    driver().retain_primary_context(kernel, &context, device);
    return contexts_[ordinal] = context;
  }

  static void set_attribute(const Kernel& kernel, CUfunction_attribute attribute, int value) {
    const ContextScope context(kernel.image->name, kernel.context);
    const RelaxedCaptureScope relaxed(kernel.image->name);
    driver().set_attribute(kernel.image->name, kernel.function, attribute, value);
  }

  std::mutex mutex_;
  std::map<int, CUcontext> contexts_;
  std::vector<Kernel> kernels_;  // Handles count from 1, so that a zeroed one is invalid.
};

}  // namespace gemmsmith
