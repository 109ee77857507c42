// Weights narrower than x pass through registers, where they are widened, on their way into the instruction.
#pragma once

#include "packed.cuh"
#include "wgmma/shared.cuh"
#include "widen.cuh"

namespace gemmsmith::wgmma {

// A run is kSmallestGroup elements of K. Each of its instructions takes from a thread two pairs of each of two rows,
// with the rows taking turns.
constexpr int kRunSteps = kSmallestGroup / 16;

template <class C>
using Fragments = uint32_t[Shape<C>::slabs][kRunSteps][4];

// One thread's part of a run of packed weights.
template <class C, bool IsPacked = Shape<C>::packed>
class Widener {
  using S = Shape<C>;
  using Format = Packed<C::x_type, C::w_type>;
  static constexpr int kPieces = kSmallestGroup * kBits<C::w_type> / 128;  // of 16 bytes

 public:
  GS_DEVICE void read(Shared<C>& shared, int stage, int first_slab, int run, int group_shift) {
    const uint32_t lane = warp::lane(), row = first_slab * kSlab + warp_in_group() * 16 + lane % 16;
    const uint32_t piece = (run * kPieces + lane / 16 % kPieces) ^ (S::w_row_bytes == 64 ? lane / 2 % 4 : lane % 8);
    const uint32_t* groups =
        shared.scales(stage).w[run * kSmallestGroup >> group_shift] + first_slab * kSlab + fragment_row();
#pragma unroll
    for (int slab = 0; slab < S::slabs; ++slab) {
      const uint32_t from = shared.stage(stage) + (row + slab * kSlab) * S::w_row_bytes + piece * 16;
      uint32_t* to = words_[slab];
      if constexpr (kPieces == 1) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "r"(from));
      } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                     : "r"(from));
      }
      groups_[slab][0] = groups[slab * kSlab], groups_[slab][1] = groups[slab * kSlab + 8];
    }
  }

  GS_DEVICE void widen(Fragments<C>& to) const {
#pragma unroll
    for (int slab = 0; slab < S::slabs; ++slab)
#pragma unroll
      for (int i = 0; i < 4 * kRunSteps; ++i) {
        const int row = i % 2, pair = i / 2;
        to[slab][i / 4][i % 4] =
            Format(groups_[slab][row]).pair(words_[slab][pair / Format::kPairs * 2 + row], pair % Format::kPairs);
      }
  }

 private:
  uint32_t words_[S::slabs][2 * kPieces], groups_[S::slabs][2];
};

// The same for plain FP8. It lies in the order of K, so ldmatrix would give a thread the wrong pairs.
template <class C>
class Widener<C, false> {
  using S = Shape<C>;
  static_assert(!Widening<C::x_type, C::w_type>::kScales);

 public:
  GS_DEVICE void read(Shared<C>& shared, int stage, int first_slab, int run, int) {
    const uint32_t row = first_slab * kSlab + fragment_row();
    const uint32_t first = shared.stage(stage) + row * kRowBytes + fragment_col();
#pragma unroll
    for (int slab = 0; slab < S::slabs; ++slab)
#pragma unroll
      for (int i = 0; i < 4 * kRunSteps; ++i) {
        const uint32_t piece = (run * kRunSteps + i / 4) ^ row % 8;
        const uint32_t from = first + piece * 16 + (slab * kSlab + i % 2 * 8) * kRowBytes + i % 4 / 2 * 8;
        asm volatile("ld.shared.u16 %0, [%1];" : "=r"(pairs_[slab][i / 4][i % 4]) : "r"(from));
      }
  }

  GS_DEVICE void widen(Fragments<C>& to) const {
#pragma unroll
    for (int slab = 0; slab < S::slabs; ++slab)
#pragma unroll
      for (int i = 0; i < 4 * kRunSteps; ++i)
        to[slab][i / 4][i % 4] =
            Widening<C::x_type, C::w_type>::template widen<C::w_type>(pairs_[slab][i / 4][i % 4]).x;
  }

 private:
  Fragments<C> pairs_;
};

}  // namespace gemmsmith::wgmma
