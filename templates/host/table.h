// Loads embedded kernels on demand. They stay loaded until the process ends, since a graph may hold any of them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

#include "host/images.h"
#include "kernel.h"  // of the vendor's folder

namespace gemmsmith {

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
    kernels_.emplace_back(*image, device);
    return kernels_.size();
  }

  // The kernel behind a handle, ready for such a launch.
  Kernel prepare(int handle, int device, uint32_t shared_bytes, uint32_t cluster) {
    if (cluster == 0) throw std::invalid_argument("cluster must be at least 1, got 0");
    const std::lock_guard lock(mutex_);
    if (handle < 1 || handle > std::ssize(kernels_) || kernels_[handle - 1].device != device) {
      throw std::invalid_argument(std::to_string(handle) + " is not the handle of a kernel on device " +
                                  std::to_string(device));
    }
    kernels_[handle - 1].admit(shared_bytes, cluster);
    return kernels_[handle - 1];
  }

 private:
  std::mutex mutex_;
  std::vector<Kernel> kernels_;  // Handles count from 1, so that a zeroed one is invalid.
};

}  // namespace gemmsmith
