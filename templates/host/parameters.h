// A kernel's parameter struct, whose symbolic addresses each run resolves.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "host/gemmsmith.h"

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

class Parameters {
 public:
  explicit Parameters(const GemmsmithLaunch& spec) : bytes_(static_cast<const char*>(spec.params), spec.param_bytes) {
    if (size() > GEMMSMITH_MAX_PARAM_BYTES) {
      throw std::invalid_argument("params must be at most " + std::to_string(GEMMSMITH_MAX_PARAM_BYTES) +
                                  " bytes, got " + std::to_string(size()));
    }
    for (const uint32_t offset : std::span(spec.pointer_offsets, spec.pointer_count)) {
      check_field("a pointer", offset, sizeof(uint64_t), alignof(uint64_t));
      uint64_t symbolic;
      std::memcpy(&symbolic, bytes_.data() + offset, sizeof symbolic);
      last_slot_ = std::max(last_slot_, fields_.emplace_back(offset, Address(symbolic)).second.slot());
    }
  }

  size_t size() const { return bytes_.size(); }
  size_t last_slot() const { return last_slot_; }

  void check_field(const char* what, size_t offset, size_t bytes, size_t alignment) const {
    if (offset % alignment == 0 && offset + bytes <= size()) return;
    throw std::invalid_argument(std::string(what) + " must be aligned to " + std::to_string(alignment) +
                                " bytes and lie inside the " + std::to_string(size()) +
                                " bytes of params, got offset " + std::to_string(offset));
  }

  void resolve(const uint64_t* pointers, char* to) const {
    std::memcpy(to, bytes_.data(), size());
    for (const auto& [offset, address] : fields_) {
      const uint64_t resolved = address.resolve(pointers);
      std::memcpy(to + offset, &resolved, sizeof resolved);
    }
  }

 private:
  std::string bytes_;
  std::vector<std::pair<uint32_t, Address>> fields_;
  size_t last_slot_ = 0;
};

}  // namespace gemmsmith
