#pragma once

#include "common/params.h"
#include "hidden_gradient/params.h"

namespace gemmsmith {

// Encoded by the driver at each launch.
struct alignas(64) TensorMap {
  uint8_t opaque[128];
};

// Row r of the product is row tokens[r] of x, times weights[r] if given. Where groups divide K, it is instead element k
// of the operand A that comes from row tokens[k] of this x.
struct Gather {
  Operand x;
  const int32_t* tokens;
  const float* weights;
};

// Row r of the product goes to row tokens[r] of the result, times weights[r] if given. Null tokens mean row r itself.
struct Scatter {
  const int32_t* tokens;
  const float* weights;
  const int32_t* positions;  // negative for a valid token that gets no row, and so is cleared
  Counts valid;              // of the tokens
};

// Whether a training step keeps what the activation takes, and how gate and up then lie in its rows.
enum class Keep : int32_t { Nothing, Halves, Interleaved };

// What Epilogue::Quantize writes beside the codes.
struct Quantized {
  float* scales;  // of each row's blocks of 128 columns
  int64_t scale_row_stride;
  float min_amax;  // the floor under a block's maximum
  Output kept;     // the op's inputs in bfloat16, gate before up, or null data
};

struct WgmmaParams {
  Problem problem;
  int32_t band_strips;   // in a band; see common/scheduler.h
  int32_t band_columns;  // of a band, that are walked down together
  int32_t splits;        // blocks of a cluster that share out K
  int32_t x_edge_rows;   // of the box of x_edge, or zero if there is no such map
  int32_t w_edge_rows;
  bool tma_store;      // the output maps are valid
  bool early_weights;  // w and the counts are final when this kernel may start
  int64_t w_policy;    // of eviction from L2, as createpolicy encodes it
  int64_t out_policy;
  ActivationConstants clamp;
  Gating gating;
  Gather gather;
  Scatter scatter;
  Prefetch prefetch;  // of the first expert, while the tokens are sorted
  ScalesAlongK blocks;
  TensorMap x;
  TensorMap w;
  TensorMap x_edge;  // with a box of fewer rows, for the last rows of x
  TensorMap w_edge;
  TensorMap up;  // with gating, where `w` is the gate half
  TensorMap out;
  TensorMap out_tail;  // for the columns that remain of a tile after its whole subtiles
  TensorMap kept;      // the gate half, or whole interleaved rows
  TensorMap kept_up;   // the up half, or the same rows
  Keep keep;
  Quantized quantized;
  HiddenGradientParams hidden_gradient;  // its d_weights has a row for each column of tiles
  uint32_t* drawn_units;                 // zero at the start, or null if the clusters take units in turn
};

}  // namespace gemmsmith
