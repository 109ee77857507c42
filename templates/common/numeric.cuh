// Values whose type is known only at run time. The host has checked it: float32, bfloat16 or float16.
#pragma once

#include "convert.cuh"

namespace gemmsmith {

// `type` has 16 bits.
GS_DEVICE uint32_t pack(Type type, float low, float high) {
  return type == Type::BF16 ? pack<Type::BF16>(low, high) : pack<Type::F16>(low, high);
}

// Loading and converting are apart, so that other work can hide the load.
GS_DEVICE uint32_t load_bits(const Vector& vector, int64_t at) {
  if (!vector.data) return 0;
  return vector.type == Type::F32 ? static_cast<const uint32_t*>(vector.data)[at]
                                  : static_cast<const uint16_t*>(vector.data)[at];
}

// `absent` stands for the values of a vector with null data.
GS_DEVICE float to_float(const Vector& vector, uint32_t bits, float absent) {
  if (!vector.data) return absent;
  if (vector.type == Type::F32) return __uint_as_float(bits);
  return vector.type == Type::BF16 ? unpack<Type::BF16>(bits, 0) : unpack<Type::F16>(bits, 0);
}

GS_DEVICE float load_value(const Vector& vector, int64_t at, float absent) {
  return to_float(vector, load_bits(vector, at), absent);
}

GS_DEVICE int64_t offset_of(const Vector& vector, int group, int64_t index) {
  return group * vector.group_stride + index * vector.stride;
}

// Every kernel applies its scales and bias in this order.
GS_DEVICE float scaled(float acc, float x_scale, float w_scale, float bias) {
  return fmaf(acc * x_scale, w_scale, bias);
}

}  // namespace gemmsmith
