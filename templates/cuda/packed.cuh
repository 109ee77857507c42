// Packed weights as the 16-bit operands that the matrix instructions take. formats/codec.cuh describes their layout.
#pragma once

#include "codecs.cuh"

namespace gemmsmith {

// For the weights of one quantization group.
template <Type x_type, Type w_type>
class Dequantizer {
 public:
  static constexpr int kPairs = 16 / kBits<w_type>;  // in a word

  // The scale is the low half of the word, and the offset the high one.
  GS_DEVICE explicit Dequantizer(uint32_t scale_and_offset) {
    // Written so, it folds into the operands of the multiplication.
    asm("{.reg .b16 s, z; mov.b32 {s, z}, %2; mov.b32 %0, {s, s}; mov.b32 %1, {z, z};}"
        : "=r"(scale_), "=r"(offset_)
        : "r"(scale_and_offset));
  }

  // code * scale + offset, rounded once, for pair `index` of `word`.
  GS_DEVICE uint32_t pair(uint32_t word, int index) const {
    return fma_pairs<x_type>(Codec<w_type, x_type>::decode(word, index), scale_, offset_);
  }

 private:
  uint32_t scale_, offset_;
};

}  // namespace gemmsmith
