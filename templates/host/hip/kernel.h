// A kernel that the HIP runtime has loaded.
#pragma once

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>

#include "driver.h"
#include "host/images.h"
#include "host/inflate.h"

namespace gemmsmith {

// One image on one device.
struct Kernel {
  const Image* image;
  int device;
  std::shared_ptr<const char[]> code;
  void* function = nullptr;

  Kernel(const Image& from, int ordinal) : image(&from), device(ordinal), code(inflate(from)) {
    const ContextScope scope(image->name, device);
    const RelaxedCaptureScope relaxed(image->name);
    void* module;
    driver().load_module(image->name, &module, code.get());
    driver().get_function(image->name, &function, module, image->name);
  }

  // Any kernel may use all of the LDS without asking.
  void admit(uint32_t, uint32_t cluster) const {
    if (cluster > 1) throw std::invalid_argument("AMD GPUs have no clusters, got one of " + std::to_string(cluster));
  }
};

}  // namespace gemmsmith
