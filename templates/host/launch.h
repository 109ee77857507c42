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

#include "host/driver.h"
#include "host/gemmsmith.h"
#include "host/kernels.h"

namespace gemmsmith {

class Address {
 public:
  explicit Address(uint64_t symbolic) : slot_((symbolic + (1ull << 47)) >> 48), offset_(symbolic - (slot_ << 48)) {
    if (slot_ > GEMMSMITH_MAX_POINTERS) {
      throw std::invalid_argument("an address names slot " + std::to_string(slot_) + ", but the last is " +
                                  std::to_string(GEMMSMITH_MAX_POINTERS));
    }
  }

  size_t slot() const { return slot_; }
  uint64_t resolve(const uint64_t* pointers) const { return (slot_ ? pointers[slot_ - 1] : 0) + offset_; }

 private:
  uint64_t slot_;
  uint64_t offset_;  // Wraps round when negative.
};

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
                                            {4, CU_TENSOR_MAP_DATA_TYPE_UINT32}})),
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

class Launch {
 public:
  Launch(const GemmsmithLaunch& spec, const Kernel& kernel)
      : name_(kernel.image->name),
        context_(kernel.context),
        function_(kernel.function),
        config_(launch_config(spec.grid, spec.threads, spec.shared_bytes)),
        params_(static_cast<const char*>(spec.params), spec.param_bytes) {
    if (params_.size() > GEMMSMITH_MAX_PARAM_BYTES) {
      throw std::invalid_argument("params must be at most " + std::to_string(GEMMSMITH_MAX_PARAM_BYTES) +
                                  " bytes, got " + std::to_string(params_.size()));
    }
    if (spec.cluster > 1) attributes_.push_back(cluster_attribute(spec.cluster));
    if (spec.dependent) attributes_.push_back(dependent_attribute());
    for (const uint32_t offset : std::span(spec.pointer_offsets, spec.pointer_count)) {
      check_field("a pointer", offset, sizeof(uint64_t), alignof(uint64_t));
      uint64_t symbolic;
      std::memcpy(&symbolic, params_.data() + offset, sizeof symbolic);
      last_slot_ = std::max(last_slot_, fields_.emplace_back(offset, Address(symbolic)).second.slot());
    }
    for (const GemmsmithTensorMap& map : std::span(spec.maps, spec.map_count)) {
      check_field("a tensor map", map.field_offset, sizeof(CUtensorMap), 64);
      last_slot_ = std::max(last_slot_, maps_.emplace_back(map).slot());
    }
  }

  std::string_view name() const { return name_; }
  CUcontext context() const { return context_; }
  size_t last_slot() const { return last_slot_; }

  // The kernel's context must be current. The driver has copied the parameters by the time it returns.
  void enqueue(CUstream stream, const uint64_t* pointers) const {
    alignas(128) char params[GEMMSMITH_MAX_PARAM_BYTES];
    std::memcpy(params, params_.data(), params_.size());
    for (const auto& [offset, address] : fields_) {
      const uint64_t resolved = address.resolve(pointers);
      std::memcpy(params + offset, &resolved, sizeof resolved);
    }
    for (const TensorMap& map : maps_) map.encode(name_, pointers, params);

    CUlaunchAttribute attributes[2];  // The driver's pointer to them is not const, and threads share a launch.
    std::ranges::copy(attributes_, attributes);
    CUlaunchConfig config = config_;
    config.hStream = stream;
    config.attrs = attributes_.empty() ? nullptr : attributes;
    config.numAttrs = attributes_.size();
    void* arguments[] = {params};
    driver().launch(name_, &config, function_, arguments, nullptr);
  }

 private:
  void check_field(const char* what, size_t offset, size_t bytes, size_t alignment) const {
    if (offset % alignment == 0 && offset + bytes <= params_.size()) return;
    throw std::invalid_argument(std::string(what) + " must be aligned to " + std::to_string(alignment) +
                                " bytes and lie inside the " + std::to_string(params_.size()) +
                                " bytes of params, got offset " + std::to_string(offset));
  }

  std::string_view name_;
  CUcontext context_;
  CUfunction function_;
  CUlaunchConfig config_;
  std::string params_;
  std::vector<CUlaunchAttribute> attributes_;
  std::vector<std::pair<uint32_t, Address>> fields_;
  std::vector<TensorMap> maps_;
  size_t last_slot_ = 0;
};

}  // namespace gemmsmith
