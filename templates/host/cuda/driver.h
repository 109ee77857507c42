// The CUDA driver, opened on first use so that the library also loads on a machine without one.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include <stdexcept>
#include <string>
#include <string_view>

namespace gemmsmith {

template <class Signature>
class DriverFunction;

template <class... Args>
class DriverFunction<CUresult(Args...)> {
 public:
  DriverFunction(void* library, const char* name)
      : unchecked(reinterpret_cast<CUresult (*)(Args...)>(dlsym(library, name))), library_(library), name_(name) {
    if (!unchecked) throw std::runtime_error(std::string("the NVIDIA driver is too old: it lacks ") + name);
  }

  // Throws if the call fails, naming the kernel on whose behalf it was made.
  void operator()(std::string_view kernel, Args... args) const {
    if (const CUresult result = unchecked(args...); result != CUDA_SUCCESS) fail(kernel, result);
  }

  CUresult (*const unchecked)(Args...);

 private:
  [[noreturn]] void fail(std::string_view kernel, CUresult result) const {
    const auto get_name = reinterpret_cast<decltype(&cuGetErrorName)>(dlsym(library_, "cuGetErrorName"));
    const char* error = nullptr;
    if (get_name) get_name(result, &error);
    throw std::runtime_error(std::string(name_) + " failed for " + std::string(kernel) + ": " +
                             (error ? error : "error " + std::to_string(result)));
  }

  void* library_;
  const char* name_;
};

// cuda.h renames some functions by macro (cuCtxPushCurrent is cuCtxPushCurrent_v2), and the old symbols still exist.
// Quoting in a second macro looks up the name that belongs to the declared type.
#define GEMMSMITH_QUOTE(symbol) #symbol
#define GEMMSMITH_DRIVER_FUNCTION(member, function) \
  const DriverFunction<decltype(function)> member { library_, GEMMSMITH_QUOTE(function) }

class Driver {
  void* const library_ = open();

  static void* open() {
    void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library) throw std::runtime_error(std::string("cannot load the NVIDIA driver: ") + dlerror());
    return library;
  }

 public:
  GEMMSMITH_DRIVER_FUNCTION(get_version, cuDriverGetVersion);
  GEMMSMITH_DRIVER_FUNCTION(init, cuInit);
  GEMMSMITH_DRIVER_FUNCTION(get_device, cuDeviceGet);
  GEMMSMITH_DRIVER_FUNCTION(retain_primary_context, cuDevicePrimaryCtxRetain);
  GEMMSMITH_DRIVER_FUNCTION(get_context, cuCtxGetCurrent);
  GEMMSMITH_DRIVER_FUNCTION(get_context_device, cuCtxGetDevice);
  GEMMSMITH_DRIVER_FUNCTION(push_context, cuCtxPushCurrent);
  GEMMSMITH_DRIVER_FUNCTION(pop_context, cuCtxPopCurrent);
  GEMMSMITH_DRIVER_FUNCTION(exchange_capture_mode, cuThreadExchangeStreamCaptureMode);
  GEMMSMITH_DRIVER_FUNCTION(load_library, cuLibraryLoadData);
  GEMMSMITH_DRIVER_FUNCTION(get_kernel, cuLibraryGetKernel);
  GEMMSMITH_DRIVER_FUNCTION(get_function, cuKernelGetFunction);
  GEMMSMITH_DRIVER_FUNCTION(set_attribute, cuKernelSetAttribute);
  GEMMSMITH_DRIVER_FUNCTION(max_active_clusters, cuOccupancyMaxActiveClusters);
  GEMMSMITH_DRIVER_FUNCTION(encode_tensor_map, cuTensorMapEncodeTiled);
  GEMMSMITH_DRIVER_FUNCTION(launch, cuLaunchKernelEx);
};

inline const Driver& driver() {
  static const Driver instance;
  return instance;
}

// The context that the CUDA runtime, and so torch, uses for a device.
struct PrimaryContext {
  CUcontext handle;
  CUdevice device;
};

// Makes a context current for a scope. It may not be: the caller may be on another device, or in a new thread.
class ContextScope {
 public:
  ContextScope(std::string_view kernel, CUcontext context) : pushed_(current(kernel) != context) {
    if (pushed_) driver().push_context(kernel, context);
  }
  // Leaves any context of the device current, such as a green one, which holds the kernels to its own SMs.
  ContextScope(std::string_view kernel, PrimaryContext primary) : pushed_(!is_on_device(kernel, primary)) {
    if (pushed_) driver().push_context(kernel, primary.handle);
  }
  ContextScope(const ContextScope&) = delete;
  ~ContextScope() {
    CUcontext popped;
    if (pushed_) driver().pop_context.unchecked(&popped);
  }

 private:
  static CUcontext current(std::string_view kernel) {
    CUcontext context = nullptr;
    driver().get_context(kernel, &context);
    return context;
  }

  static bool is_on_device(std::string_view kernel, PrimaryContext primary) {
    const CUcontext context = current(kernel);
    if (!context || context == primary.handle) return context;
    CUdevice device;
    driver().get_context_device(kernel, &device);
    return device == primary.device;
  }

  const bool pushed_;
};

// Permits calls that would otherwise invalidate a stream capture, for a scope and on this thread only.
class RelaxedCaptureScope {
 public:
  explicit RelaxedCaptureScope(std::string_view kernel) { driver().exchange_capture_mode(kernel, &mode_); }
  RelaxedCaptureScope(const RelaxedCaptureScope&) = delete;
  ~RelaxedCaptureScope() { driver().exchange_capture_mode.unchecked(&mode_); }

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace gemmsmith
