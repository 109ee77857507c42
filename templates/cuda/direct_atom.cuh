// The MMA atom of direct/dot.cuh: 16 weight rows by 8 tokens, with each lane's operands straight from memory.
#pragma once

#include "common/warp.cuh"
#include "formats/reduced_int4.cuh"
#include "instructions.cuh"
#include "widen.cuh"

namespace gemmsmith::direct {

// Weights are read once, so they stay out of L1, which the tokens need.
GS_DEVICE uint4 load_streaming(const uint8_t* from, bool wanted) {
  uint4 v = {};
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];}"
      : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
      : "l"(from), "r"(int(wanted)));
  return v;
}

GS_DEVICE uint4 load_cached(const uint8_t* from, bool wanted) {
  uint4 v = {};
  asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.ca.v4.u32 {%0, %1, %2, %3}, [%4];}"
               : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
               : "l"(from), "r"(int(wanted)));
  return v;
}

template <Type x_type, Type w_type>
struct Atom : Widening<x_type, w_type> {
  using Base = Widening<x_type, w_type>;
  static constexpr int kRows = 8;  // that one load of a warp covers, 64 bytes of each
  static constexpr int kParts = x_type == Type::I8 ? 2 : 32 / kBits<w_type>;  // instructions for one such load
  static constexpr int kRowsOfLane = 2;   // weight rows that a lane has accumulators of
  static constexpr bool kCanFold = true;  // a lone token, which needs this layout of accumulators

  // The row and the piece of it that this lane loads.
  GS_DEVICE static int row() { return warp::lane() / 4; }
  GS_DEVICE static int piece() { return warp::lane() % 4; }

  // Where a lane's accumulator `i` of 4 belongs.
  GS_DEVICE static int token_of(int i) { return warp::lane() % 4 * 2 + i % 2; }
  GS_DEVICE static int row_of(int i) { return i / 2 * 8 + warp::lane() / 4; }

  GS_DEVICE static void multiply(float (&acc)[4], const uint4* w, const uint4* x, int part) {
    const uint2 upper = quad<w_type>(w, part), lower = quad<w_type>(w + 1, part);
    mma<Base::kType>(acc, {upper.x, lower.x, upper.y, lower.y}, quad<x_type>(x, part));
  }

  GS_DEVICE static void multiply(int32_t (&acc)[4], const uint4* w, const uint4* x, int part) {
    const uint2 upper = words(w, part), lower = words(w + 1, part);
    mma<Type::I8>(acc, {upper.x, lower.x, upper.y, lower.y}, words(x, part));
  }

  // A word of scales. Neighbouring blocks need the words round this one, and memory is slow to give them a
  // few at a time.
  GS_DEVICE static uint32_t load_group(const uint32_t* from, bool wanted) {
    uint32_t word = 0;
    asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.nc.L2::256B.u32 %0, [%1];}"
                 : "+r"(word)
                 : "l"(from), "r"(int(wanted)));
    return word;
  }

  // Packed weights, with each row's word of scales. They may be taken as `Symmetric` if `is_symmetric` says so.
  template <bool Symmetric = false>
  GS_DEVICE static void multiply(float (&acc)[4], const uint4* w, const uint32_t* groups, const uint4* x, int part) {
    const FastDequantizer<x_type, w_type, Symmetric> first(groups[0], 32 * piece()), second(groups[1], 32 * piece());
    const uint2 upper = words(w, part % 2), lower = words(w + 1, part % 2);
    const int j = part / 2;
    mma<x_type>(acc, {first.pair(upper.x, j), second.pair(lower.x, j), first.pair(upper.y, j), second.pair(lower.y, j)},
                words(x, part));
  }

  template <int Count>
  GS_DEVICE static bool is_symmetric(const uint32_t* groups) {
    return kIsReduced<x_type, w_type> && are_symmetric<Count>(groups);
  }

  // These keep a value in registers, which the compiler would otherwise work out anew for each pass.
  template <class T>
  GS_DEVICE static const T* pinned(const T* address) {
    asm volatile("" : "+l"(address));
    return address;
  }

  GS_DEVICE static uint32_t pinned(uint32_t value) {
    asm volatile("" : "+r"(value));
    return value;
  }

  GS_DEVICE static float restore(float acc) {
    return kIsReduced<x_type, w_type> ? acc * kReduction : Base::restore(acc);
  }

 private:
  GS_DEVICE static uint2 words(const uint4* vectors, int index) {
    const uint4 v = vectors[index / 2];
    return index % 2 ? uint2{v.z, v.w} : uint2{v.x, v.y};
  }
  // Elements 4 * index to 4 * index + 3 of a lane's vectors, in the instruction's type.
  template <Type from>
  GS_DEVICE static uint2 quad(const uint4* vectors, int index) {
    if constexpr (kBytes<from> == 2) {
      return words(vectors, index);
    } else {
      const uint32_t word = reinterpret_cast<const uint32_t*>(vectors)[index];
      if constexpr (from == Type::I8) {
        const uint32_t shuffled = __byte_perm(word, 0, 0x3120);
        return {widen_integers<x_type, 8>(shuffled), widen_integers<x_type, 8>(shuffled >> 8)};
      } else {
        return Base::template widen<from>(word);
      }
    }
  }
};

}  // namespace gemmsmith::direct
