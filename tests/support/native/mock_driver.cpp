// A libcuda.so.1 with two devices that runs nothing. It enforces the rules that the launcher must keep, and reports
// each load, attribute and launch as a line of JSON. Compiling against cuda.h gives it the driver's symbols and types.
#include <cuda.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <mutex>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

struct CUctx_st {
  int device;
  bool green = false;
};
struct CUlib_st {
  const char* image;
};
// A function belongs to a context. A kernel has none, and the launch gives it one.
struct CUfunc_st {
  CUcontext context;
  std::string name;
  struct Limits {
    unsigned shared = 48 * 1024;
    bool large_clusters = false;
  }* limits;  // by device
};

namespace {

constexpr int kDevices = 2;
constexpr int kSharedBytes = 227 * 1024;
constexpr int kReportedParamBytes = 384;

CUctx_st contexts[kDevices] = {{0}, {1}};
CUctx_st green_contexts[kDevices] = {{0, true}, {1, true}};
int version = CUDA_VERSION;
bool initialized = false;
std::mutex mutex;
std::string events;
thread_local std::vector<CUcontext> stack;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

CUcontext current() { return stack.empty() ? nullptr : stack.back(); }

template <class... Parts>
CUresult report(const char* event, CUfunction function, int device, Parts... parts) {
  std::ostringstream line;
  line << "{\"event\": \"" << event << "\", \"kernel\": \"" << function->name << "\", \"device\": " << device;
  (line << ... << parts) << "}\n";
  const std::lock_guard lock(mutex);
  events += line.str();
  return CUDA_SUCCESS;
}

const CUlaunchAttributeValue* attribute(const CUlaunchConfig* config, CUlaunchAttributeID id) {
  for (unsigned i = 0; i < config->numAttrs; ++i) {
    if (config->attrs[i].id == id) return &config->attrs[i].value;
  }
  return nullptr;
}

CUresult check(CUfunction function, const CUlaunchConfig* config) {
  if (!current() || (function->context && function->context != current())) return CUDA_ERROR_INVALID_CONTEXT;
  const auto& limits = function->limits[current()->device];
  if (config->sharedMemBytes > limits.shared || config->blockDimX > 1024) return CUDA_ERROR_INVALID_VALUE;
  if (config->blockDimY != 1 || config->blockDimZ != 1) return CUDA_ERROR_INVALID_VALUE;
  if (const auto* value = attribute(config, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)) {
    const auto [x, y, z] = value->clusterDim;
    if (y != 1 || z != 1 || config->gridDimX % x || x > (limits.large_clusters ? 16 : 8)) {
      return CUDA_ERROR_INVALID_CLUSTER_SIZE;
    }
  }
  return CUDA_SUCCESS;
}

}  // namespace

extern "C" {

const char* mock_take_events() {
  static std::string taken;
  const std::lock_guard lock(mutex);
  taken = std::exchange(events, "");
  return taken.c_str();
}
void mock_set_device(int device) { stack = {&contexts[device]}; }
void mock_set_green_context(int device) { stack = {&green_contexts[device]}; }
void mock_set_version(int number) { version = number; }
int mock_current_device() { return current() ? current()->device : -1; }
int mock_capture_mode() { return capture_mode; }

CUresult cuGetErrorName(CUresult error, const char** name) {
  *name = error == CUDA_ERROR_INVALID_VALUE    ? "CUDA_ERROR_INVALID_VALUE"
          : error == CUDA_ERROR_INVALID_DEVICE ? "CUDA_ERROR_INVALID_DEVICE"
                                               : nullptr;
  return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDriverGetVersion(int* number) {
  *number = version;
  return CUDA_SUCCESS;
}

CUresult cuInit(unsigned) {
  initialized = true;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  if (!initialized) return CUDA_ERROR_NOT_INITIALIZED;
  *device = ordinal;
  return ordinal >= 0 && ordinal < kDevices ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = &contexts[device];
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = current();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  *device = mock_current_device();
  return current() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  stack.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  if (!(*context = current())) return CUDA_ERROR_INVALID_CONTEXT;
  stack.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

// Behaves as if a stream were always being captured.
CUresult cuLibraryLoadData(CUlibrary* library, const void* image, CUjit_option*, void**, unsigned, CUlibraryOption*,
                           void**, unsigned) {
  if (capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  if (std::memcmp(image, "\177ELF", 4)) return CUDA_ERROR_INVALID_IMAGE;
  *library = new CUlib_st{static_cast<const char*>(image)};
  return CUDA_SUCCESS;
}

CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary library, const char* name) {
  // The section names come first in a cubin, and the first code section of a tiny one is its kernel.
  const std::string text = ".text.";
  const char* section = std::search(library->image, library->image + 1024, text.begin(), text.end());
  if (section != text + name) return CUDA_ERROR_NOT_FOUND;
  *kernel = reinterpret_cast<CUkernel>(new CUfunc_st{nullptr, name, new CUfunc_st::Limits[kDevices]});
  return CUDA_SUCCESS;
}

CUresult cuKernelGetFunction(CUfunction* function, CUkernel kernel) {
  if (!current()) return CUDA_ERROR_INVALID_CONTEXT;
  if (capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  *function = new CUfunc_st(*reinterpret_cast<CUfunction>(kernel));
  (*function)->context = current();
  return report("load", *function, current()->device);
}

CUresult cuKernelSetAttribute(CUfunction_attribute name, int value, CUkernel kernel, CUdevice device) {
  const auto function = reinterpret_cast<CUfunction>(kernel);
  if (name == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED) {
    function->limits[device].large_clusters = value;
    return CUDA_SUCCESS;
  }
  if (name != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || value > kSharedBytes) return CUDA_ERROR_INVALID_VALUE;
  function->limits[device].shared = value;
  return report("limit", function, device, ", \"bytes\": ", value);
}

CUresult cuOccupancyMaxActiveClusters(int* count, CUfunction function, const CUlaunchConfig* config) {
  const auto* cluster = attribute(config, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
  if (!cluster) return CUDA_ERROR_INVALID_VALUE;
  const unsigned blocks = std::min(2048 / config->blockDimX, kSharedBytes / std::max(config->sharedMemBytes, 1u));
  *count = 132 * blocks / cluster->clusterDim.x;
  return check(function, config);
}

// Writes its arguments into the map, so that they come back in the launch's parameters.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                const cuuint64_t* dims, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* element_strides, CUtensorMapInterleave interleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                                CUtensorMapFloatOOBfill fill) {
  if (!current()) return CUDA_ERROR_INVALID_CONTEXT;
  if (uintptr_t(map) % 64 || uintptr_t(address) % 16 || interleave != CU_TENSOR_MAP_INTERLEAVE_NONE ||
      fill != CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE || std::count(element_strides, element_strides + rank, 1) != rank) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  struct {
    void* address;
    uint64_t dims[5], strides[4];
    uint32_t box[5], type, swizzle, promotion;
  } record{address, {}, {}, {}, type, swizzle, promotion};
  std::copy_n(dims, rank, record.dims);
  std::copy_n(strides, rank - 1, record.strides);
  std::copy_n(box, rank, record.box);
  *map = {};
  std::memcpy(map, &record, sizeof record);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments, void** extra) {
  if (const CUresult result = check(function, config)) return result;
  if (extra || uintptr_t(arguments[0]) % 128) return CUDA_ERROR_INVALID_VALUE;
  const auto* cluster = attribute(config, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
  const auto* dependent = attribute(config, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
  std::string params;
  for (int i = 0; i < kReportedParamBytes; ++i) {
    params += (i ? "," : "") + std::to_string(static_cast<const uint8_t*>(arguments[0])[i]);
  }
  return report("launch", function, current()->device, ", \"green\": ", current()->green, ", \"grid\": [",
                config->gridDimX, ",", config->gridDimY, ",", config->gridDimZ, "], \"threads\": ", config->blockDimX,
                ", \"shared_bytes\": ", config->sharedMemBytes, ", \"stream\": ", uintptr_t(config->hStream),
                ", \"cluster\": ", cluster ? std::to_string(cluster->clusterDim.x) : "null",
                ", \"dependent\": ", dependent ? dependent->programmaticStreamSerializationAllowed : 0,
                ", \"params\": [", params, "]");
}

}  // extern "C"
