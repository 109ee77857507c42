// One warp's accumulators. While it multiplies one step's fragments it reads the next's, across the end of a stage too.
#pragma once

#include "atom.cuh"
#include "pipeline.cuh"

namespace gemmsmith::tiled {

template <class C>
class MainLoop {
 public:
  static constexpr int kRows = C::tile_m / C::warps_m / 16, kCols = C::tile_n / C::warps_n / 16;  // in atoms
  static constexpr int kSteps = kRowBytes<C> / Atom<C>::kStepBytes / C::warps_k;                  // of a stage
  static_assert(kSteps % 2 == 0);

  using Accumulators = typename Atom<C>::Accumulators[kRows][kCols];
  Accumulators acc = {};
  const uint32_t warp_m, warp_n, warp_k;

  GS_DEVICE MainLoop(uint32_t warp, int group_shift)
      : warp_m(warp % C::warps_m),
        warp_n(warp / C::warps_m % C::warps_n),
        warp_k(warp / (C::warps_m * C::warps_n) % C::warps_k),
        group_shift_(word_shift<C::w_type>(group_shift)) {}

  // The true value of a finished accumulator.
  GS_DEVICE static float restore(AccumulatorOf<C::x_type> value) {
    return C::blockwise ? value : Atom<C>::restore(value);
  }

  GS_DEVICE void run(Pipeline<C>& pipeline, int k_tiles) {
    constexpr int kEarly = Pipeline<C>::kStoresOnRelease ? kRows / 2 : 0;  // rows of atoms that hide those stores
    Fragments fragments[2];
    k_ = (k_tiles - 1) * C::tile_k;  // the last K tile comes first
    uint32_t next_k = 0;
    pipeline.acquire();
    read(fragments[0], pipeline.stage(), 0);
#pragma unroll 1
    for (; k_tiles > 0; --k_tiles) {
      // With block scales, a stage's products are summed apart and then scaled.
      Accumulators products = {};
      Accumulators& into = C::blockwise ? products : acc;
      Scales scales;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const bool last = step == kSteps - 1;
        if (last) {
          if constexpr (C::blockwise) read(scales, pipeline.stage());
          pipeline.release();
          multiply(into, fragments[step % 2], 0, kEarly);
          pipeline.acquire();
          k_ = next_k, next_k += C::tile_k;
        }
        read(fragments[(step + 1) % 2], pipeline.stage(), (step + 1) % kSteps);
        if (step == 0) pipeline.prefetch();
        Atom<C>::schedule_barrier();
        multiply(into, fragments[step % 2], last ? kEarly : 0, kRows);
      }
      if constexpr (C::blockwise) add_scaled(products, scales);
    }
  }

 private:
  struct Fragments {
    uint4 x[kRows], w[kCols];
  };

  using Scales = float[kRows][Atom<C>::kRowsOfLane];

  GS_DEVICE void read(Fragments& to, const uint8_t* stage, int step) const {
    step += warp_k * kSteps;
#pragma unroll
    for (int j = 0; j < kCols; ++j) {
      if constexpr (kIsPacked<C::w_type>) {
        to.w[j] = Atom<C>::read_packed(stage, 16 * (warp_n * kCols + j), step, group_shift_, k_);
      } else {
        to.w[j] = Atom<C>::template read<W<C>>(stage + W<C>::offset, 16 * (warp_n * kCols + j), step);
      }
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) to.x[i] = Atom<C>::template read<X<C>>(stage, 16 * (warp_m * kRows + i), step);
  }

  // A warp's part of a stage lies within one scale block of K, and its rows of w within one block of those.
  GS_DEVICE void read(Scales& to, const uint8_t* stage) const {
    const uint32_t slot = warp_k * (C::tile_k / C::warps_k) / kScaleBlock;
    const float* words = reinterpret_cast<const float*>(stage + scale_place<C>(slot, 0));
#pragma unroll
    for (int i = 0; i < kRows; ++i)
#pragma unroll
      for (int r = 0; r < Atom<C>::kRowsOfLane; ++r)
        to[i][r] = words[16 * (warp_m * kRows + i) + Atom<C>::x_row_of(r)] * words[C::tile_m + warp_n];
  }

  GS_DEVICE void add_scaled(const Accumulators& products, const Scales& scales) {
#pragma unroll
    for (int i = 0; i < kRows; ++i)
#pragma unroll
      for (int j = 0; j < kCols; ++j) Atom<C>::add_scaled(acc[i][j], products[i][j], scales[i]);
  }

  GS_DEVICE static void multiply(Accumulators& into, const Fragments& from, int begin, int end) {
#pragma unroll
    for (int part = 0; part < Atom<C>::kParts; ++part)
#pragma unroll
      for (int i = 0; i < kRows; ++i)
#pragma unroll
        for (int j = 0; j < kCols; ++j)
          if (begin <= i && i < end) Atom<C>::multiply(into[i][j], from.x[i], from.w[j], part);
  }

  const int group_shift_;
  uint32_t k_;  // at which the stage that is being read begins
};

}  // namespace gemmsmith::tiled
