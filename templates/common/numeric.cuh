// Values whose type is known only at run time.
#pragma once

#include "convert.cuh"

namespace gemmsmith {

GS_DEVICE uint32_t pack(Type type, float low, float high) {
  return type == Type::BF16 ? pack<Type::BF16>(low, high) : pack<Type::F16>(low, high);
}

// Loading and decoding are apart, so that other work can hide the load.
GS_DEVICE uint32_t load_bits(const Vector& vector, int64_t at) {
  if (!vector.data) return 0;
  return vector.type == Type::F32 ? static_cast<const uint32_t*>(vector.data)[at]
                                  : static_cast<const uint16_t*>(vector.data)[at];
}

GS_DEVICE float decode(const Vector& vector, uint32_t bits, float absent) {
  if (!vector.data) return absent;
  if (vector.type == Type::F32) return __uint_as_float(bits);
  return vector.type == Type::BF16 ? unpack<Type::BF16>(bits, 0) : unpack<Type::F16>(bits, 0);
}

GS_DEVICE float load_value(const Vector& vector, int64_t at, float absent) {
  return decode(vector, load_bits(vector, at), absent);
}

GS_DEVICE int64_t position(const Vector& vector, int group, int64_t index) {
  return group * vector.group_stride + index * vector.stride;
}

// Every kernel applies its factors in this order.
GS_DEVICE float scaled(float sum, float x_scale, float w_scale, float bias) {
  return fmaf(sum * x_scale, w_scale, bias);
}

}  // namespace gemmsmith
