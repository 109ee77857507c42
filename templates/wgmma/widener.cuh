// Weights narrower than x pass through registers, where they are widened, on their way into the instruction.
#pragma once

#include "packed.cuh"
#include "wgmma/batch.cuh"
#include "widen.cuh"

namespace gemmsmith::wgmma {

// A widener reads one plane's worth of K, and widens it in two runs of kLeastGroup elements. Each instruction of a
// run takes from a thread two pairs of each of two rows, with the rows taking turns.
constexpr int kRunSteps = kLeastGroup / 16;

template <class C>
using Fragments = uint32_t[Shape<C>::slabs][kRunSteps][4];

template <class C, bool IsPacked = Shape<C>::packed>
class Widener {
  using S = Shape<C>;
  using Format = Dequantizer<C::x_type, C::w_type>;
  static constexpr int kPieces = kLeastGroup * kBits<C::w_type> / 128;  // of 16 bytes, in a run

 public:
  GS_DEVICE Widener(const WgmmaParams& p, Shared<C>& shared, int first_slab)
      : shared_(shared), group_shift_(p.blocks.group_shift) {
    const uint32_t lane = warp::lane(), row = first_slab * kSlab + warp_in_group() * 16 + lane % 16;
    place_ = row * S::w_row_bytes + (lane / 16 ^ (S::w_row_bytes == 64 ? lane / 2 % 4 : lane % 8)) * 16;
    row_ = first_slab * kSlab + fragment_row();
    pin(place_), pin(row_);  // or they would be worked out anew for each stage
  }

  GS_DEVICE void read(int stage, int plane) {
#pragma unroll
    for (int slab = 0; slab < S::slabs; ++slab) {
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        uint32_t* to = words_[slab] + 4 * i;
        asm volatile(
            "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
            : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
            : "r"(shared_.stage(stage) + (place_ ^ (plane * kPieces + i) * 32) + slab * kSlab * S::w_row_bytes));
      }
#pragma unroll
      for (int row = 0; row < 2; ++row)
        groups_[slab][row] =
            shared_.scales(stage).w[(plane * 2 * kLeastGroup >> group_shift_) != 0][row_ + slab * kSlab + 8 * row];
    }
  }

  GS_DEVICE void widen(Fragments<C>& to, int run) const {
#pragma unroll
    for (int slab = 0; slab < S::slabs; ++slab)
#pragma unroll
      for (int i = 0; i < 4 * kRunSteps; ++i) {
        const int row = i % 2, pair = i / 2 + run * 2 * kRunSteps;
        const uint2 groups = groups_[slab][row];
        const Format format(run * kLeastGroup >> group_shift_ ? groups.y : groups.x);
        to[slab][i / 4][i % 4] = format.pair(words_[slab][pair / Format::kPairs * 2 + row], pair % Format::kPairs);
      }
  }

 private:
  Shared<C>& shared_;
  const int group_shift_;
  uint32_t place_, row_, words_[S::slabs][4 * kPieces];
  uint2 groups_[S::slabs][2];
};

// The same for plain FP8. It lies in the order of K, so ldmatrix would give a thread the wrong pairs.
template <class C>
class Widener<C, false> {
  using S = Shape<C>;
  using Format = Widening<C::x_type, C::w_type>;
  static_assert(!Format::kScales);

 public:
  GS_DEVICE Widener(const WgmmaParams&, Shared<C>& shared, int first_slab) : shared_(shared) {
    const uint32_t row = first_slab * kSlab + fragment_row();
    place_ = row * kRowBytes + row % 8 * 16 + fragment_col();
    pin(place_);
  }

  GS_DEVICE void read(int stage, int plane) {
#pragma unroll
    for (int slab = 0; slab < S::slabs; ++slab)
#pragma unroll
      for (int i = 0; i < 8 * kRunSteps; ++i) {
        const uint32_t piece = shared_.stage(stage) + (place_ ^ (plane * 2 * kRunSteps + i / 4) * 16);
        asm volatile("ld.shared.u16 %0, [%1];"
                     : "=r"(pairs_[slab][i])
                     : "r"(piece + (slab * kSlab + i % 2 * 8) * kRowBytes + i % 4 / 2 * 8));
      }
  }

  GS_DEVICE void widen(Fragments<C>& to, int run) const {
#pragma unroll
    for (int slab = 0; slab < S::slabs; ++slab)
#pragma unroll
      for (int i = 0; i < 4 * kRunSteps; ++i)
        to[slab][i / 4][i % 4] = Format::template widen<C::w_type>(pairs_[slab][run * 4 * kRunSteps + i]).x;
  }

 private:
  Shared<C>& shared_;
  uint32_t place_, pairs_[S::slabs][8 * kRunSteps];
};

}  // namespace gemmsmith::wgmma
