// The constants of a tiled instance, from codegen/families/tiled.py.
#pragma once

#include "common/epilogue_op.cuh"
#include "common/scheduler.h"
#include "tiled/params.h"

namespace gemmsmith::tiled {

// Its tile neither narrows nor has a cluster.
template <class C>
concept IsConfig = IsTiling<C> && requires {
  { C::x_type } -> Constant<Type>;
  { C::w_type } -> Constant<Type>;
  { C::x_k_major } -> Constant<bool>;  // K is the contiguous dimension of x
  { C::w_k_major } -> Constant<bool>;
  { C::gather } -> Constant<bool>;     // the rows of x are picked by TiledParams::tokens
  { C::blockwise } -> Constant<bool>;  // both operands have block scales
  { C::fast } -> Constant<bool>;       // FP8 goes to NVIDIA's FP8 instruction as it is, and is not widened

  { C::tile_n } -> Constant<int>;   // rows of w in a tile
  { C::warps_m } -> Constant<int>;  // warps along each dimension of the tile
  { C::warps_n } -> Constant<int>;
  { C::warps_k } -> Constant<int>;
  { C::stages } -> Constant<int>;  // K tiles in shared memory

  requires IsEpilogueOp<typename C::EpilogueOp, TiledParams>;
  { C::gated } -> Constant<bool>;  // the second half of the tile's rows of w are the op's second input

  { C::threads } -> Constant<int>;
  { C::shared_bytes } -> Constant<int>;

  requires C::EpilogueOp::kInputs == 1 + C::gated;
  requires C::tile_cols == C::tile_n / C::EpilogueOp::kInputs;
  requires C::threads == C::warps_m* C::warps_n* C::warps_k* kWarp;
  requires C::row_step == C::tile_m&& C::cluster_m == 1 && C::cluster_n == 1;
};

}  // namespace gemmsmith::tiled
