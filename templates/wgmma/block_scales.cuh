// The feeding warps bring each stage's block scales along with it. TMA would need them in one order and aligned.
#pragma once

#include "common/blocks.cuh"
#include "wgmma/shared.cuh"

namespace gemmsmith::wgmma {

// One thread's share of a tile's scales: a few rows of x, and perhaps one run of w.
template <class C>
class BlockScaleLoader {
  static constexpr int kThreads = kFeederWarps * kWarp, kRows = (C::tile_m + kThreads - 1) / kThreads;

 public:
  GS_DEVICE BlockScaleLoader(const WgmmaParams& p, const Tile& tile, int thread) : blocks_(p.blocks), thread_(thread) {
    const int first = tile.k_begin / kBlock;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int row = thread + i * kThreads;
      x_[i] = nullptr;
      if (row < tile.rows)
        x_[i] = x_scales(blocks_, tile.group, C::gather ? p.gather.tokens[tile.row + row] : tile.row + row) +
                first * blocks_.x.block_stride;
    }
    const int col = tile.col + (C::gated ? thread / 2 : thread) * C::scale_run;
    w_ = w_scales(blocks_, tile.group, col, p.problem.n, C::gated && thread % 2) + first * blocks_.w.block_stride;
  }

  // The caller arrives on the stage's barrier after its copies.
  GS_DEVICE void load(StageScales<C>& to) {
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      if (x_[i]) copy(to.x + thread_ + i * kThreads, x_[i], blocks_.x);
    if (thread_ < C::tile_n / C::scale_run) copy(to.w + thread_, w_, blocks_.w);
  }

 private:
  GS_DEVICE static void copy(float* to, const float*& from, const BlockScales& scales) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from) : "memory");
    from += scales.block_stride;
  }

  const Blocks& blocks_;
  const int thread_;
  const float *x_[kRows], *w_;
};

}  // namespace gemmsmith::wgmma
