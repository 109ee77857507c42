// Packed weights as the 16-bit operands that the matrix instructions take. formats/codec.cuh describes their layout.
#pragma once

#include "codecs.cuh"

namespace gemmsmith {

// For weights that share a word of scales, from element `k` of their row on, which is a multiple of 32.
template <Type x_type, Type w_type>
class Dequantizer {
 public:
  static constexpr int kPairs = 16 / kBits<w_type>;  // in a word

  // The scale is the low half of the word, and the offset the high one.
  GS_DEVICE explicit Dequantizer(uint32_t scale_and_offset, uint32_t /* k */ = 0) {
    repeat_halves(scale_and_offset, scale_, offset_);
  }

  // code * scale + offset, rounded once, for pair `index` of `word`.
  GS_DEVICE uint32_t pair(uint32_t word, int index) const {
    return fma_pairs<x_type>(Codec<w_type, x_type>::decode(word, index), scale_, offset_);
  }

 private:
  uint32_t scale_, offset_;
};

// It widens the scales of two groups at once, and so serves both if `k` begins an even one.
template <Type x_type, Type w_type>
  requires kIsMicroscaled<w_type>
class Dequantizer<x_type, w_type> {
 public:
  static constexpr int kPairs = 4;

  GS_DEVICE Dequantizer(uint32_t scales, uint32_t k) {
    const uint32_t group = k / kGroupSize<w_type>, byte = group / 2 % 2 + group % 2 * 2;
    repeat_halves(Codec<w_type, x_type>::scales(scales, byte), scales_[0], scales_[1]);
  }

  // code * scale, exactly. The word's piece begins `later` elements after `k`.
  GS_DEVICE uint32_t pair(uint32_t word, int index, int later = 0) const {
    const uint32_t scale = scales_[(later + 8 * index) / kGroupSize<w_type>];
    return exact_products<x_type>(Codec<w_type, x_type>::decode(word, index), scale);
  }

 private:
  uint32_t scales_[2];
};

}  // namespace gemmsmith
