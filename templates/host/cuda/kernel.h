// A kernel that NVIDIA's driver has loaded.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>

#include "driver.h"
#include "host/images.h"
#include "host/inflate.h"

namespace gemmsmith {

// One image on one device. host/table.h holds its lock around every call.
struct Kernel {
  const Image* image;
  int device;
  PrimaryContext context;
  std::shared_ptr<const char[]> code;
  CUkernel kernel = nullptr;      // which runs in any context of the device
  CUfunction function = nullptr;  // the same, in the primary context

  Kernel(const Image& from, int ordinal)
      : image(&from), device(ordinal), context(primary_context(from.name, ordinal)), code(inflate(from)) {
    const ContextScope scope(image->name, context.handle);
    const RelaxedCaptureScope relaxed(image->name);
    CUlibrary library;
    driver().load_library(image->name, &library, code.get(), nullptr, nullptr, 0, nullptr, nullptr, 0);
    driver().get_kernel(image->name, &kernel, library, image->name);
    driver().get_function(image->name, &function, kernel);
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
  // A driver loads the machine code of every compiler of its own major release, and of older ones.
  static void check_driver(const char* kernel) {
    int version;
    driver().get_version(kernel, &version);
    if (version / 1000 >= CUDA_VERSION / 1000) return;
    const auto release = [](int number) {
      return std::to_string(number / 1000) + "." + std::to_string(number % 1000 / 10);
    };
    throw std::runtime_error("gemmsmith's kernels were compiled with CUDA " + release(CUDA_VERSION) +
                             ", but the NVIDIA driver supports only CUDA " + release(version) +
                             ". Update the driver, or reinstall gemmsmith with GEMMSMITH_CUDA=" + release(version));
  }

  static PrimaryContext primary_context(const char* kernel, int ordinal) {
    static auto& contexts = *new std::map<int, PrimaryContext>;  // never destroyed, like the table
    if (const auto known = contexts.find(ordinal); known != contexts.end()) return known->second;
    check_driver(kernel);
    PrimaryContext context;
    driver().init(kernel, 0);
    driver().get_device(kernel, &context.device, ordinal);
    driver().retain_primary_context(kernel, &context.handle, context.device);
    return contexts[ordinal] = context;
  }

  void set_attribute(CUfunction_attribute attribute, int value) const {
    const ContextScope scope(image->name, context.handle);
    const RelaxedCaptureScope relaxed(image->name);
    driver().set_attribute(image->name, attribute, value, kernel, context.device);
  }

  uint32_t shared_limit_ = 0;
  bool large_clusters_ = false;
};

}  // namespace gemmsmith
