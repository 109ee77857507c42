// The constants of a wgmma instance, from codegen/families/wgmma.py. traits.cuh derives the rest from them.
//
// The instruction multiplies 64 rows of its operand A by any multiple of 8 rows of B. A is x, or w in a swapped tile.
//   atom:    the 64 rows of A that one instruction takes. A consumer has accumulators for one or more.
//   span:    128 bytes of a row in shared memory, which is the width of the swizzle.
//   subtile: 64 x 64 results, which the epilogue passes through shared memory together.
//   box:     what one TMA instruction copies.
#pragma once

#include "common/epilogue_op.cuh"
#include "common/scheduler.h"
#include "wgmma/params.h"

namespace gemmsmith {

// Cooperative: all consumers share each tile. Pingpong: two take tiles in turn, one storing while the other
// multiplies. SplitK: a cluster shares out the K of one tile.
enum class Schedule { Cooperative, Pingpong, SplitK };

// What becomes of a tile. Store: it is the result. Quantize: it is stored as FP8, with a scale for each row.
// HiddenGradient: it is the gradient of an expert's hidden rows, which another warp group takes through the activation.
enum class Epilogue { Store, Quantize, HiddenGradient };

}  // namespace gemmsmith

namespace gemmsmith::wgmma {

constexpr int kWarpGroup = 128;  // threads

// IsTiling has groups, tile_m, tile_cols, tile_k, row_step, cluster_m and cluster_n.
template <class C>
concept IsConfig = IsTiling<C> && requires {
  // The operands.
  { C::x_type } -> Constant<Type>;
  { C::w_type } -> Constant<Type>;     // if narrower than x_type, w is widened in registers
  { C::x_k_major } -> Constant<bool>;  // K is the contiguous dimension of x
  { C::w_k_major } -> Constant<bool>;
  { C::gather } -> Constant<bool>;  // it obeys WgmmaParams::gather, and so one operand comes by cp.async
  { C::tile_n } -> Constant<int>;   // rows of w in a tile
  { C::x_box } -> Constant<int>;    // rows of x in a box
  { C::w_box } -> Constant<int>;

  // The main loop.
  { C::schedule } -> Constant<Schedule>;
  { C::dynamic } -> Constant<bool>;           // it obeys WgmmaParams::drawn_units
  { C::swap } -> Constant<bool>;              // A is w and B is x, so that a tile can narrow to the rows that it has
  { C::promote } -> Constant<bool>;           // each stage's FP8 product is added to float32 accumulators
  { C::blockwise } -> Constant<bool>;         // and is first multiplied by block scales
  { C::passes } -> Constant<int>;             // over an atom of a promoted stage, each with a share of B
  { C::rows_per_scale } -> Constant<int>;     // rows of w that share a block scale wherever the tile lies
  { C::scales_in_stages } -> Constant<bool>;  // each stage has its block scales, or those of its packed weights
  { C::drains } -> Constant<bool>;  // whatever weights it widens, it waits for each commit group before the next

  // The epilogue. Any op but IdentityOp needs a result that TMA can store.
  { C::epilogue } -> Constant<Epilogue>;
  requires IsEpilogueOp<typename C::EpilogueOp, WgmmaParams>;
  { C::gated } -> Constant<bool>;          // the boxes of w alternate between the op's two inputs, gate and up
  { C::scatters } -> Constant<bool>;       // it obeys WgmmaParams::scatter
  { C::stores_floats } -> Constant<bool>;  // TMA also takes a float32 result, through a plain map
  { C::clears_rest } -> Constant<bool>;    // it obeys Output::zero_rest

  // The resources.
  { C::consumers } -> Constant<int>;  // warp groups that multiply and store
  { C::threads } -> Constant<int>;
  { C::stages } -> Constant<int>;              // K tiles in shared memory
  { C::scale_bias_stages } -> Constant<int>;   // tiles whose scales and bias it can hold
  { C::store_buffers } -> Constant<int>;       // subtiles that each consumer can hold
  { C::store_rows } -> Constant<int>;          // of each of those, which may be fewer than 64 in a low tile
  { C::shared_bytes } -> Constant<int>;        // of all those, which is the size of SharedStorage
  { C::producer_registers } -> Constant<int>;  // for each thread, after setmaxnreg
  { C::gradient_registers } -> Constant<int>;  // likewise, in the warp group of Epilogue::HiddenGradient
  { C::consumer_registers } -> Constant<int>;  // likewise, or zero to leave all as they were launched

  requires C::EpilogueOp::kInputs == 1 + C::gated;
  requires C::tile_cols == C::tile_n / C::EpilogueOp::kInputs;
  requires !C::gated || C::swap != (C::epilogue == Epilogue::Quantize);
  requires C::schedule != Schedule::SplitK || kIsSame<typename C::EpilogueOp, IdentityOp>;
  requires C::threads == (1 + C::consumers + (C::epilogue == Epilogue::HiddenGradient)) * kWarpGroup;
};

}  // namespace gemmsmith::wgmma
