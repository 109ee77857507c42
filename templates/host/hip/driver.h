// The HIP runtime, opened on first use. Its few functions are declared here, so that a build needs no ROCm headers.
#pragma once

#include <dlfcn.h>
#include <link.h>

#include <stdexcept>
#include <string>
#include <string_view>

namespace gemmsmith {

template <class... Args>
class DriverFunction {
 public:
  DriverFunction(void* library, const char* name)
      : unchecked(reinterpret_cast<int (*)(Args...)>(dlsym(library, name))), library_(library), name_(name) {
    if (!unchecked) throw std::runtime_error(std::string("the HIP runtime is too old: it lacks ") + name);
  }

  // Throws if the call fails, naming the kernel on whose behalf it was made.
  void operator()(std::string_view kernel, Args... args) const {
    const int status = unchecked(args...);
    if (status == 0) return;
    const auto name_of = reinterpret_cast<const char* (*)(int)>(dlsym(library_, "hipGetErrorName"));
    throw std::runtime_error(std::string(name_) + " failed for " + std::string(kernel) + ": " + name_of(status));
  }

  int (*const unchecked)(Args...);

 private:
  void* library_;
  const char* name_;
};

class Driver {
  void* const library_ = open();

  // torch's wheels bring a runtime of their own, and a stream means nothing to any other copy.
  static void* open() {
    std::string path = "libamdhip64.so";
    dl_iterate_phdr(
        [](dl_phdr_info* loaded, size_t, void* found) {
          const std::string_view name = loaded->dlpi_name;
          if (!name.substr(name.rfind('/') + 1).starts_with("libamdhip64")) return 0;
          *static_cast<std::string*>(found) = name;
          return 1;
        },
        &path);
    void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (!library) throw std::runtime_error(std::string("cannot load the HIP runtime: ") + dlerror());
    return library;
  }

 public:
  const DriverFunction<int*> get_device{library_, "hipGetDevice"};
  const DriverFunction<int> set_device{library_, "hipSetDevice"};
  const DriverFunction<int*> exchange_capture_mode{library_, "hipThreadExchangeStreamCaptureMode"};
  const DriverFunction<void**, const void*> load_module{library_, "hipModuleLoadData"};
  const DriverFunction<void**, void*, const char*> get_function{library_, "hipModuleGetFunction"};
  // The function, the grid, the block, dynamic LDS, the stream, and two ways to give arguments.
  const DriverFunction<void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**,
                       void**>
      launch{library_, "hipModuleLaunchKernel"};
};

inline const Driver& driver() {
  static const Driver instance;
  return instance;
}

// Makes a device current for a scope.
class ContextScope {
 public:
  ContextScope(std::string_view kernel, int device) : device_(device) {
    driver().get_device(kernel, &before_);
    if (before_ != device_) driver().set_device(kernel, device_);
  }
  ContextScope(const ContextScope&) = delete;
  ~ContextScope() {
    if (before_ != device_) driver().set_device.unchecked(before_);
  }

 private:
  int device_, before_;
};

// Permits calls that would otherwise invalidate a stream capture, for a scope and on this thread only.
class RelaxedCaptureScope {
 public:
  explicit RelaxedCaptureScope(std::string_view kernel) { driver().exchange_capture_mode(kernel, &mode_); }
  RelaxedCaptureScope(const RelaxedCaptureScope&) = delete;
  ~RelaxedCaptureScope() { driver().exchange_capture_mode.unchecked(&mode_); }

 private:
  int mode_ = 2;  // hipStreamCaptureModeRelaxed
};

}  // namespace gemmsmith
