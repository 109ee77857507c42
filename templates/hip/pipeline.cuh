// The loader of tiled/: while one K tile is multiplied from LDS, the next is on its way to registers.
// templates/cuda/pipeline.cuh explains its members.
#pragma once

#include "atom.cuh"
#include "tiled/iterator.cuh"
#include "tiled/scales.cuh"

namespace gemmsmith::tiled {

// Holds a thread's pieces of one operand in registers, between memory and LDS.
template <class C, class Side>
class RegisterStage {
  // To transpose, a thread takes the same 8 rows of 2 or 4 neighbouring K.
  static constexpr int kAdjacent = Side::k_major ? 1 : lesser(4, Side::rows* kRowBytes<C> / 16 / C::threads);
  using Iterator = TileIterator<C, Side, kAdjacent>;

 public:
  GS_DEVICE RegisterStage(const Source& source, int k) : iterator_(source) {
#pragma unroll
    for (int i = 0; i < Iterator::kPasses; ++i) {
      held_[i] = 0;
      if (Iterator::last_bytes(i, k)) held_[i] = *reinterpret_cast<const uint4*>(iterator_.last(i, k));
    }
    if constexpr (Side::k_major) {
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const uint32_t kept = (uint64_t(1) << 8 * clamp(Iterator::last_bytes(0, k) - 4 * word, 0, 4)) - 1;
#pragma unroll
        for (uint4& piece : held_) piece[word] &= kept;
      }
    }
  }

  GS_DEVICE void fetch() {
#pragma unroll
    for (int i = 0; i < Iterator::kPasses; ++i) held_[i] = *reinterpret_cast<const uint4*>(iterator_.from[i]);
    iterator_.advance();
  }

  GS_DEVICE void store(uint8_t* stage) const {
#pragma unroll
    for (int i = 0; i < Iterator::kPasses; i += kAdjacent) {
      if constexpr (Side::is_x && kIsPacked<C::w_type>) {
        store_as_packed(stage, Iterator::line(i), held_[i]);
      } else if constexpr (Side::k_major) {
        *reinterpret_cast<uint4*>(stage + Side::offset + place_in_lds<C, Side>(Iterator::line(i), Iterator::piece())) =
            held_[i];
      } else {
        store_transposed(stage + Side::offset, Iterator::line(i), held_ + i);
      }
    }
  }

 private:
  // A lane gets the same pair of each of four pieces, as a word of packed weights has them.
  GS_DEVICE static void store_as_packed(uint8_t* to, uint32_t row, uint4 pairs) {
    const uint32_t first = Iterator::piece() / 4 * 4, word = Iterator::piece() % 4;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      *reinterpret_cast<uint32_t*>(to + place_in_lds<C, Side>(row, first + i) + 4 * word) = pairs[i];
  }

  GS_DEVICE static void store_transposed(uint8_t* to, uint32_t k, const uint4* lines) {
#pragma unroll
    for (int row = 0; row < 8; ++row) {
      VectorOf<uint32_t, kAdjacent / 2> words;
#pragma unroll
      for (int j = 0; j < kAdjacent / 2; ++j)
        words[j] = __byte_perm(lines[2 * j][row / 2], lines[2 * j + 1][row / 2], row % 2 ? 0x7632 : 0x5410);
      *reinterpret_cast<decltype(words)*>(to + place_in_lds<C, Side>(8 * Iterator::piece() + row, k / 8) + k % 8 * 2) =
          words;
    }
  }

  Iterator iterator_;
  uint4 held_[Iterator::kPasses];
};

// The same for its scales along K, if there are any.
template <class C>
class ScaleRegisterStage {
  static constexpr int kPasses = kSlotWords<C> ? ScaleIterator<C>::kPasses : 0;

 public:
  GS_DEVICE ScaleRegisterStage(const ScaleIterator<C>& iterator, int k) : iterator_(iterator) {
    load((k - 1) / C::tile_k * C::tile_k);
  }

  GS_DEVICE void fetch() {
    load(next_k_);
    next_k_ += C::tile_k;
  }

  GS_DEVICE void store(uint8_t* stage) const {
#pragma unroll
    for (int i = 0; i < kPasses; ++i)
      if (iterator_.wanted(i)) *reinterpret_cast<uint32_t*>(stage + iterator_.place(i)) = held_[i];
  }

 private:
  GS_DEVICE void load(uint32_t k) {
#pragma unroll
    for (int i = 0; i < kPasses; ++i) held_[i] = *iterator_.from(i, k);
  }

  const ScaleIterator<C> iterator_;
  uint32_t next_k_ = 0, held_[ScaleIterator<C>::kPasses];
};

template <class C>
class Pipeline {
 public:
  static constexpr bool kStoresOnRelease = true;

  GS_DEVICE Pipeline(uint8_t* memory, const Source& x, const Source& w, const ScaleIterator<C>& scales, int k)
      : memory_(memory), x_(x, k), w_(w, k), scales_(scales, k), left_(ceil_div(k, C::tile_k) - 1) {
    refill();
  }

  GS_DEVICE const uint8_t* stage() const { return memory_ + stage_; }

  GS_DEVICE void prefetch() {}

  // A large tile has room for one stage only, which every wave must have read before it is written again.
  GS_DEVICE void release() {
    if constexpr (C::stages == 1) __syncthreads();
    stage_ = (C::stages - 1) * kStageBytes<C> - stage_;
    refill();
  }

  GS_DEVICE void acquire() { __syncthreads(); }

 private:
  GS_DEVICE void refill() {
    x_.store(memory_ + stage_);
    w_.store(memory_ + stage_);
    scales_.store(memory_ + stage_);
    if (left_-- <= 0) return;
    x_.fetch();
    w_.fetch();
    scales_.fetch();
  }

  uint8_t* const memory_;
  RegisterStage<C, X<C>> x_;
  RegisterStage<C, W<C>> w_;
  ScaleRegisterStage<C> scales_;
  int left_, stage_ = 0;
};

}  // namespace gemmsmith::tiled
