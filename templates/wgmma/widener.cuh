// Weights narrower than x pass through registers, where they are widened, on their way into the instruction.
#pragma once

#include "formats/reduced_int4.cuh"
#include "wgmma/instruction.cuh"
#include "widen.cuh"

namespace gemmsmith::wgmma {

// A widener reads the K of one span of x, and widens it in two slices. A slice is kMinGroupSize elements, and so has
// one word of scales. Each instruction of a slice takes from a thread two pairs of each of two rows, with the rows
// taking turns.
constexpr int kSliceSteps = kMinGroupSize / 16;  // instructions

template <class C>
using Fragments = uint32_t[Traits<C>::atoms][kSliceSteps][4];

// It can also read both spans of a stage at once. With `OneWord`, each row has one word of scales for a whole stage.
template <class C, int Spans = 1, bool OneWord = false, bool IsPacked = Traits<C>::packed>
class Widener {
  using T = Traits<C>;
  static constexpr int kPieces = kMinGroupSize * kBits<C::w_type> / 128;                    // in a slice
  static constexpr int kSpan = 2 * kMinGroupSize;                                           // elements
  static constexpr int kWords = OneWord ? 1 : Spans * (kIsMicroscaled<C::w_type> ? 1 : 2);  // of scales, for a row
  static constexpr int kPerWord = Spans * kSpan / kWords;                                   // elements
  static constexpr int kHalves = C::gated ? 2 : 1;                                          // gate and up

 public:
  GS_DEVICE Widener(const WgmmaParams& p, SharedStorage<C>& shared, int first_atom)
      : shared_(shared), word_shift_(word_shift<C::w_type>(p.blocks.group_shift)) {
    const uint32_t lane = warp::lane(), row = first_atom * kAtomRows + warp_in_group() * 16 + lane % 16;
    place_ = row * T::w_row_bytes + (lane / 16 ^ (T::w_row_bytes == 64 ? lane / 2 % 4 : lane % 8)) * 16;
    fence_operand(place_);  // or it would be worked out anew for each stage
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      scale_places_[half] = 4 * StageScales<C>::place(first_atom + half, fragment_row(), p.blocks.row_step);
      scale_places_[half] = warp::shuffle(scale_places_[half], lane);  // likewise; ptxas sees through a fence
    }
  }

  GS_DEVICE void read(int stage, int span) {
#pragma unroll
    for (int atom = 0; atom < T::atoms; ++atom) {
#pragma unroll
      for (int i = 0; i < Spans * kPieces; ++i) {
        uint32_t* to = words_[atom] + 4 * i;
        asm volatile(
            "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
            : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
            : "r"(shared_.stage(stage) + (place_ ^ (span * kPieces + i) * 32) + atom * kAtomRows * T::w_row_bytes));
      }
#pragma unroll
      for (int i = 0; i < 2 * kWords; ++i) {
        if (OneWord && span) break;  // the first span has read it
        const uint32_t row = i % 2, word = uint32_t(span * kSpan + i / 2 * kPerWord) >> word_shift_;
        const uint32_t* first = shared_.scales(stage).w[word];
        asm volatile("ld.shared.u32 %0, [%1];"
                     : "=r"(groups_[atom][row][i / 2])
                     : "r"(shared_address(first) + scale_places_[atom % kHalves] +
                           4 * (atom / kHalves * kHalves * kAtomRows + row * StageScales<C>::kEightRowsOn)));
      }
    }
    k_ = span * kSpan;
  }

  // Whether what the warp has read may be widened as `Symmetric`.
  GS_DEVICE bool is_symmetric() const {
    return kIsReduced<C::x_type, C::w_type> && are_symmetric<T::atoms * 2 * kWords>(&groups_[0][0][0]);
  }

  template <bool Symmetric = false>
  GS_DEVICE void widen(Fragments<C>& to, int slice) const {
    using Converter = FastDequantizer<C::x_type, C::w_type, Symmetric>;
#pragma unroll
    for (int atom = 0; atom < T::atoms; ++atom)
#pragma unroll
      for (int i = 0; i < 4 * kSliceSteps; ++i) {
        const int row = i % 2, pair = i / 2 + slice * 2 * kSliceSteps;
        const uint32_t scales = groups_[atom][row][slice * kMinGroupSize / kPerWord];
        const uint32_t word = words_[atom][pair / Converter::kPairs * 2 + row];
        if constexpr (kIsMicroscaled<C::w_type>) {
          const int later = slice * kMinGroupSize % (2 * kGroupSize<C::w_type>);  // within its two groups
          const Converter dequantizer(scales, k_ + slice * kMinGroupSize - later);
          to[atom][i / 4][i % 4] = dequantizer.pair(word, pair % Converter::kPairs, later);
        } else {
          const Converter dequantizer(scales);
          to[atom][i / 4][i % 4] = dequantizer.pair(word, pair % Converter::kPairs);
        }
      }
  }

 private:
  SharedStorage<C>& shared_;
  const int word_shift_;
  uint32_t k_;  // of the span that was read, within its stage
  uint32_t place_, scale_places_[kHalves];
  uint32_t words_[T::atoms][4 * Spans * kPieces], groups_[T::atoms][2][kWords];
};

// The same for plain FP8. It lies in the order of K, so ldmatrix would give a thread the wrong pairs.
template <class C>
class Widener<C, 1, false, false> {
  using T = Traits<C>;
  using Converter = Widening<C::x_type, C::w_type>;
  static_assert(!Converter::kScales);

 public:
  GS_DEVICE Widener(const WgmmaParams&, SharedStorage<C>& shared, int first_atom) : shared_(shared) {
    const uint32_t row = first_atom * kAtomRows + fragment_row();
    place_ = row * kSpanBytes + row % 8 * 16 + fragment_col();
    fence_operand(place_);
  }

  GS_DEVICE void read(int stage, int span) {
#pragma unroll
    for (int atom = 0; atom < T::atoms; ++atom)
#pragma unroll
      for (int i = 0; i < 8 * kSliceSteps; ++i) {
        const uint32_t piece = shared_.stage(stage) + (place_ ^ (span * 2 * kSliceSteps + i / 4) * 16);
        asm volatile("ld.shared.u16 %0, [%1];"
                     : "=r"(pairs_[atom][i])
                     : "r"(piece + (atom * kAtomRows + i % 2 * 8) * kSpanBytes + i % 4 / 2 * 8));
      }
  }

  GS_DEVICE void widen(Fragments<C>& to, int slice) const {
#pragma unroll
    for (int atom = 0; atom < T::atoms; ++atom)
#pragma unroll
      for (int i = 0; i < 4 * kSliceSteps; ++i)
        to[atom][i / 4][i % 4] = Converter::template widen<C::w_type>(pairs_[atom][slice * 4 * kSliceSteps + i]).x;
  }

 private:
  SharedStorage<C>& shared_;
  uint32_t place_, pairs_[T::atoms][8 * kSliceSteps];
};

}  // namespace gemmsmith::wgmma
