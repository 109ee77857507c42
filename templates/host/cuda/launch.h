// One launch of a program: checked and translated once, then enqueued with the pointers of each run.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "driver.h"
#include "host/parameters.h"
#include "kernel.h"

namespace gemmsmith {

template <class Enum>
Enum to_enum(const char* what, uint32_t value, std::initializer_list<std::pair<uint32_t, Enum>> choices) {
  for (const auto& [key, result] : choices) {
    if (key == value) return result;
  }
  std::string message = std::string(what) + " must be one of ";
  for (const auto& choice : choices) message += std::to_string(choice.first) + ", ";
  throw std::invalid_argument(message + "got " + std::to_string(value));
}

class TensorMap {
 public:
  explicit TensorMap(const GemmsmithTensorMap& spec)
      : spec_(spec),
        address_(spec.address),
        type_(to_enum<CUtensorMapDataType>("element_bytes", spec.element_bytes,
                                           {{1, CU_TENSOR_MAP_DATA_TYPE_UINT8},
                                            {2, CU_TENSOR_MAP_DATA_TYPE_UINT16},
                                            {4, CU_TENSOR_MAP_DATA_TYPE_FLOAT32}})),  // which TMA may add
        swizzle_(to_enum<CUtensorMapSwizzle>("swizzle", spec.swizzle_bytes,
                                             {{0, CU_TENSOR_MAP_SWIZZLE_NONE},
                                              {32, CU_TENSOR_MAP_SWIZZLE_32B},
                                              {64, CU_TENSOR_MAP_SWIZZLE_64B},
                                              {128, CU_TENSOR_MAP_SWIZZLE_128B}})),
        promotion_(to_enum<CUtensorMapL2promotion>("l2_promotion", spec.l2_promotion_bytes,
                                                   {{0, CU_TENSOR_MAP_L2_PROMOTION_NONE},
                                                    {64, CU_TENSOR_MAP_L2_PROMOTION_L2_64B},
                                                    {128, CU_TENSOR_MAP_L2_PROMOTION_L2_128B},
                                                    {256, CU_TENSOR_MAP_L2_PROMOTION_L2_256B}})) {
    if (spec.rank < 1 || spec.rank > GEMMSMITH_MAX_RANK) {
      throw std::invalid_argument("a tensor map needs 1 to 5 dimensions, got " + std::to_string(spec.rank));
    }
  }

  size_t slot() const { return address_.slot(); }

  void encode(std::string_view kernel, const uint64_t* pointers, char* params) const {
    static constexpr cuuint32_t kElementStrides[GEMMSMITH_MAX_RANK] = {1, 1, 1, 1, 1};
    alignas(128) CUtensorMap map;
    driver().encode_tensor_map(kernel, &map, type_, spec_.rank, reinterpret_cast<void*>(address_.resolve(pointers)),
                               spec_.dims, spec_.strides, spec_.box, kElementStrides, CU_TENSOR_MAP_INTERLEAVE_NONE,
                               swizzle_, promotion_, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    std::memcpy(params + spec_.field_offset, &map, sizeof map);
  }

 private:
  GemmsmithTensorMap spec_;
  Address address_;
  CUtensorMapDataType type_;
  CUtensorMapSwizzle swizzle_;
  CUtensorMapL2promotion promotion_;
};

inline CUlaunchAttribute cluster_attribute(uint32_t blocks) {
  CUlaunchAttribute attribute{};
  attribute.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
  attribute.value.clusterDim = {blocks, 1, 1};
  return attribute;
}

inline CUlaunchAttribute dependent_attribute() {
  CUlaunchAttribute attribute{};
  attribute.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  attribute.value.programmaticStreamSerializationAllowed = 1;
  return attribute;
}

inline CUlaunchConfig launch_config(const uint32_t (&grid)[3], uint32_t threads, uint32_t shared_bytes) {
  CUlaunchConfig config{};
  config.gridDimX = grid[0];
  config.gridDimY = grid[1];
  config.gridDimZ = grid[2];
  config.blockDimX = threads;
  config.blockDimY = config.blockDimZ = 1;
  config.sharedMemBytes = shared_bytes;
  return config;
}

inline int resident_clusters(const Kernel& kernel, uint32_t threads, uint32_t shared_bytes, uint32_t cluster) {
  // Unlike a launch, the query needs the attribute even for clusters of one.
  CUlaunchAttribute attribute = cluster_attribute(cluster);
  CUlaunchConfig config = launch_config({cluster, 1, 1}, threads, shared_bytes);
  config.attrs = &attribute;
  config.numAttrs = 1;
  const ContextScope context(kernel.image->name, kernel.context.handle);
  const RelaxedCaptureScope relaxed(kernel.image->name);
  int count;
  driver().max_active_clusters(kernel.image->name, &count, kernel.function, &config);
  return count;
}

class Launch {
 public:
  Launch(const GemmsmithLaunch& spec, const Kernel& kernel)
      : name_(kernel.image->name),
        context_(kernel.context),
        kernel_(kernel.kernel),
        config_(launch_config(spec.grid, spec.threads, spec.shared_bytes)),
        params_(spec) {
    if (spec.cluster > 1) attributes_.push_back(cluster_attribute(spec.cluster));
    if (spec.dependent) attributes_.push_back(dependent_attribute());
    for (const GemmsmithTensorMap& map : std::span(spec.maps, spec.map_count)) {
      params_.check_field("a tensor map", map.field_offset, sizeof(CUtensorMap), 64);
      last_slot_ = std::max(last_slot_, maps_.emplace_back(map).slot());
    }
  }

  std::string_view name() const { return name_; }
  PrimaryContext context() const { return context_; }
  size_t last_slot() const { return std::max(last_slot_, params_.last_slot()); }

  // A context of the kernel's device must be current. The driver has copied the parameters by the time it returns.
  void enqueue(uint64_t stream, const uint64_t* pointers) const {
    alignas(128) char params[GEMMSMITH_MAX_PARAM_BYTES];
    params_.resolve(pointers, params);
    for (const TensorMap& map : maps_) map.encode(name_, pointers, params);

    CUlaunchAttribute attributes[2];  // The driver's pointer to them is not const, and threads share a launch.
    std::ranges::copy(attributes_, attributes);
    CUlaunchConfig config = config_;
    config.hStream = reinterpret_cast<CUstream>(stream);
    config.attrs = attributes_.empty() ? nullptr : attributes;
    config.numAttrs = attributes_.size();
    void* arguments[] = {params};
    driver().launch(name_, &config, reinterpret_cast<CUfunction>(kernel_), arguments, nullptr);
  }

 private:
  std::string_view name_;
  PrimaryContext context_;
  CUkernel kernel_;
  CUlaunchConfig config_;
  Parameters params_;
  std::vector<CUlaunchAttribute> attributes_;
  std::vector<TensorMap> maps_;
  size_t last_slot_ = 0;  // of the maps
};

}  // namespace gemmsmith
