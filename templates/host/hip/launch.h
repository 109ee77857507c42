// One launch of a program: checked once, then enqueued with the pointers of each run.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string_view>

#include "host/parameters.h"
#include "kernel.h"

namespace gemmsmith {

inline int resident_clusters(const Kernel&, uint32_t, uint32_t, uint32_t) {
  throw std::invalid_argument("AMD GPUs have no clusters");
}

class Launch {
 public:
  // A dependent launch waits like any other.
  Launch(const GemmsmithLaunch& spec, const Kernel& kernel)
      : kernel_(kernel),
        grid_{spec.grid[0], spec.grid[1], spec.grid[2]},
        threads_(spec.threads),
        shared_bytes_(spec.shared_bytes),
        params_(spec) {
    if (spec.map_count) throw std::invalid_argument("AMD GPUs have no tensor maps");
    if (uint64_t(grid_[0]) * threads_ > UINT32_MAX) {
      throw std::invalid_argument("HIP launches fewer than 2^32 threads along x, got " + std::to_string(grid_[0]) +
                                  " blocks of " + std::to_string(threads_));
    }
  }

  std::string_view name() const { return kernel_.image->name; }
  int context() const { return kernel_.device; }
  size_t last_slot() const { return params_.last_slot(); }

  // The kernel's device must be current. The runtime has copied the parameters by the time it returns.
  void enqueue(uint64_t stream, const uint64_t* pointers) const {
    alignas(16) char params[GEMMSMITH_MAX_PARAM_BYTES];
    params_.resolve(pointers, params);
    void* arguments[] = {params};
    driver().launch(name(), kernel_.function, grid_[0], grid_[1], grid_[2], threads_, 1, 1, shared_bytes_,
                    reinterpret_cast<void*>(stream), arguments, nullptr);
  }

 private:
  Kernel kernel_;
  uint32_t grid_[3], threads_, shared_bytes_;
  Parameters params_;
};

}  // namespace gemmsmith
