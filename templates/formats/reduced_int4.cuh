// A shorter way from int4 to bfloat16, for the kernels that widening limits. It gives each weight over kReduction.
//
// In the low eight bits of a bfloat16 number, a code plus 8 is a subnormal in exact proportion to its value. So two
// codes need only one shift. The largest power of two that bfloat16 holds brings those to a 64th of their size.
#pragma once

#include <type_traits>

#include "common/warp.cuh"
#include "formats/dequantizer.cuh"

namespace gemmsmith {

template <Type x_type, Type w_type>
constexpr bool kIsReduced = x_type == Type::BF16 && w_type == Type::PI4;

constexpr float kReduction = 64;

// It has the members of Dequantizer. A symmetric group needs one FMA for a pair, and any other needs two.
template <bool Symmetric>
class ReducedInt4 {
 public:
  static constexpr int kPairs = 4;

  GS_DEVICE explicit ReducedInt4(uint32_t scale_and_offset, uint32_t /* k */ = 0) {
    if constexpr (Symmetric) {
      uint32_t scale, zero;
      repeat_halves(scale_and_offset, scale, zero);
      factors_ = exact_products<Type::BF16>(scale, kLifts);
      addend_ = exact_products<Type::BF16>(scale, kMinusEighth);
    } else {
      repeat_halves(exact_products<Type::BF16>(scale_and_offset, kReduceOffset), factors_, addend_);
    }
  }

  GS_DEVICE uint32_t pair(uint32_t word, int index) const {
    const int high = index % 2;
    const uint32_t biased = and_xor(word >> index / 2 * 8, 0x000F000F << 4 * high, 0x00080008 << 4 * high);
    uint32_t lifts[2];
    repeat_halves(Symmetric ? factors_ : kLifts, lifts[0], lifts[1]);
    if constexpr (Symmetric) return fma_pairs<Type::BF16>(biased, lifts[high], addend_);
    return fma_pairs<Type::BF16>(fma_pairs<Type::BF16>(biased, lifts[high], kMinusEighth), factors_, addend_);
  }

 private:
  static constexpr uint32_t kLifts = 0x7D007F00;         // 2^127 for a low code, and 2^123 for a high one
  static constexpr uint32_t kMinusEighth = 0xBE00BE00;   // takes off the 8
  static constexpr uint32_t kReduceOffset = 0x3C803F80;  // 1 and 1 / 64

  uint32_t factors_, addend_;
};

// Whether all groups of a warp may be taken as symmetric, given each lane's words of scales. They must have no offset,
// and a scale from 2^-63 to under 2. Its products are then exact, so that both ways give the same bits.
template <int Count>
GS_DEVICE bool are_symmetric(const uint32_t* words) {
  constexpr uint32_t kOffset = 0x7FFF0000, kLarge = 0x4000, kNotTiny = 0x2000;
  uint32_t any = 0, all = kNotTiny;
#pragma unroll
  for (int i = 0; i < Count; ++i) any |= words[i], all &= words[i];
  return !warp::ballot((any & (kOffset | kLarge)) | (all ^ kNotTiny));
}

template <Type x_type, Type w_type, bool Symmetric>
using FastDequantizer =
    std::conditional_t<kIsReduced<x_type, w_type>, ReducedInt4<Symmetric>, Dequantizer<x_type, w_type>>;

}  // namespace gemmsmith
