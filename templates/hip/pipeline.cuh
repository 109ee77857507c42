// The loader of tiled/: while one block of K is multiplied from LDS, the next is on its way to registers.
// templates/cuda/pipeline.cuh explains its members.
#pragma once

#include "atom.cuh"
#include "tiled/scales.cuh"
#include "tiled/walk.cuh"

namespace gemmsmith::tiled {

// A thread's pieces of one operand, between memory and LDS.
template <class C, class Side>
class Carrier {
  // To transpose, a thread takes the same 8 rows of 2 or 4 neighbouring K.
  static constexpr int kRun = Side::k_major ? 1 : lesser(4, Side::rows* kRowBytes<C> / 16 / C::threads);
  using Path = Walk<C, Side, kRun>;

 public:
  GS_DEVICE Carrier(const Source& source, int k) : walk_(source) {
#pragma unroll
    for (int i = 0; i < Path::kPasses; ++i) {
      held_[i] = 0;
      if (Path::last_bytes(i, k)) held_[i] = *reinterpret_cast<const uint4*>(walk_.last(i, k));
    }
    if constexpr (Side::k_major) {
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const uint32_t kept = (uint64_t(1) << 8 * clamp(Path::last_bytes(0, k) - 4 * word, 0, 4)) - 1;
#pragma unroll
        for (uint4& piece : held_) piece[word] &= kept;
      }
    }
  }

  GS_DEVICE void fetch() {
#pragma unroll
    for (int i = 0; i < Path::kPasses; ++i) held_[i] = *reinterpret_cast<const uint4*>(walk_.from[i]);
    walk_.advance();
  }

  GS_DEVICE void store(uint8_t* stage) const {
#pragma unroll
    for (int i = 0; i < Path::kPasses; i += kRun) {
      if constexpr (Side::k_major) {
        *reinterpret_cast<uint4*>(stage + Side::offset + place_in_lds<C, Side>(Path::line(i), Path::piece())) =
            held_[i];
      } else {
        store_transposed(stage + Side::offset, Path::line(i), held_ + i);
      }
    }
  }

 private:
  GS_DEVICE static void store_transposed(uint8_t* to, uint32_t k, const uint4* lines) {
#pragma unroll
    for (int row = 0; row < 8; ++row) {
      VectorOf<uint32_t, kRun / 2> run;
#pragma unroll
      for (int j = 0; j < kRun / 2; ++j)
        run[j] = __byte_perm(lines[2 * j][row / 2], lines[2 * j + 1][row / 2], row % 2 ? 0x7632 : 0x5410);
      *reinterpret_cast<decltype(run)*>(to + place_in_lds<C, Side>(8 * Path::piece() + row, k / 8) + k % 8 * 2) = run;
    }
  }

  Path walk_;
  uint4 held_[Path::kPasses];
};

// The same for its block scales, if there are any.
template <class C>
class ScaleCarrier {
  static constexpr int kPasses = C::blockwise ? ScaleWalk<C>::kPasses : 0;

 public:
  GS_DEVICE ScaleCarrier(const ScaleWalk<C>& walk, int k) : walk_(walk) { load((k - 1) / C::tile_k * C::tile_k); }

  GS_DEVICE void fetch() {
    load(next_k_);
    next_k_ += C::tile_k;
  }

  GS_DEVICE void store(uint8_t* stage) const {
#pragma unroll
    for (int i = 0; i < kPasses; ++i)
      if (walk_.wanted(i)) *reinterpret_cast<uint32_t*>(stage + walk_.place(i)) = held_[i];
  }

 private:
  GS_DEVICE void load(uint32_t k) {
#pragma unroll
    for (int i = 0; i < kPasses; ++i) held_[i] = *walk_.from(i, k);
  }

  const ScaleWalk<C> walk_;
  uint32_t next_k_ = 0, held_[ScaleWalk<C>::kPasses];
};

template <class C>
class Pipeline {
 public:
  static constexpr bool kStoresOnRelease = true;

  GS_DEVICE Pipeline(uint8_t* memory, const Source& x, const Source& w, const ScaleWalk<C>& scales, int k)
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
  Carrier<C, X<C>> x_;
  Carrier<C, W<C>> w_;
  ScaleCarrier<C> scales_;
  int left_, stage_ = 0;
};

}  // namespace gemmsmith::tiled
