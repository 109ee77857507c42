// One warp's sums. While it multiplies one step's fragments it reads the next's, across the end of a stage too.
#pragma once

#include "atom.cuh"
#include "pipeline.cuh"

namespace gemmsmith::tiled {

template <class C>
class Mainloop {
 public:
  static constexpr int kRows = C::tile_m / C::warps_m / 16, kCols = C::tile_n / C::warps_n / 16;  // in atoms
  static constexpr int kSteps = kRowBytes<C> / Atom<C>::kStepBytes / C::warps_k;                  // of a stage
  static_assert(kSteps % 2 == 0);

  typename Atom<C>::Sums sums[kRows][kCols] = {};
  const uint32_t warp_m, warp_n, warp_k;

  GS_DEVICE explicit Mainloop(uint32_t warp)
      : warp_m(warp % C::warps_m),
        warp_n(warp / C::warps_m % C::warps_n),
        warp_k(warp / (C::warps_m * C::warps_n) % C::warps_k) {}

  GS_DEVICE void run(Pipeline<C>& pipeline, int blocks) {
    constexpr int kEarly = Pipeline<C>::kStoresOnRelease ? kRows / 2 : 0;  // rows that hide those stores
    Fragments fragments[2];
    pipeline.acquire();
    read(fragments[0], pipeline.stage(), 0);
#pragma unroll 1
    for (; blocks > 0; --blocks) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const bool last = step == kSteps - 1;
        if (last) {
          pipeline.release();
          multiply(fragments[step % 2], 0, kEarly);
          pipeline.acquire();
        }
        read(fragments[(step + 1) % 2], pipeline.stage(), (step + 1) % kSteps);
        if (step == 0) pipeline.prefetch();
        Atom<C>::keep_order();
        multiply(fragments[step % 2], last ? kEarly : 0, kRows);
      }
    }
  }

 private:
  struct Fragments {
    uint4 x[kRows], w[kCols];
  };

  GS_DEVICE void read(Fragments& to, const uint8_t* stage, int step) const {
    step += warp_k * kSteps;
#pragma unroll
    for (int j = 0; j < kCols; ++j)
      to.w[j] = Atom<C>::template read<W<C>>(stage + W<C>::offset, 16 * (warp_n * kCols + j), step);
#pragma unroll
    for (int i = 0; i < kRows; ++i) to.x[i] = Atom<C>::template read<X<C>>(stage, 16 * (warp_m * kRows + i), step);
  }

  GS_DEVICE void multiply(const Fragments& from, int begin, int end) {
#pragma unroll
    for (int part = 0; part < Atom<C>::kParts; ++part)
#pragma unroll
      for (int i = 0; i < kRows; ++i)
#pragma unroll
        for (int j = 0; j < kCols; ++j)
          if (begin <= i && i < end) Atom<C>::multiply(sums[i][j], from.x[i], from.w[j], part);
  }
};

}  // namespace gemmsmith::tiled
