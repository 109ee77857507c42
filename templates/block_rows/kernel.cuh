// Quantizes activations and gradients for FP8 training, with scales along the rows, along the columns, or both.
//
// A block of threads copies 128 x 128 tiles of its inputs to shared memory, all at once, replaces them there by what is
// to be quantized, and passes over that once for each layout.
#pragma once

#include "block_rows/config.h"
#include "block_rows/tile.cuh"
#include "common/hidden_gradient_op.cuh"
#include "common/launch.cuh"
#include "instructions.cuh"

namespace gemmsmith::block_rows {

// While it loads and computes, a thread has one pack of a few neighbouring rows.
constexpr int kSteps = kScaleBlock * kPacksAcross / kThreads;
static_assert(kRun % kSteps == 0, "so that they lie at the same place in each row of a tile");

GS_DEVICE uint32_t own_row(int step) { return threadIdx.x / kPacksAcross * kSteps + step; }
GS_DEVICE uint32_t own_pack() { return threadIdx.x % kPacksAcross; }

template <Type type>
GS_DEVICE Pack<type>& own_place(Tile<type>& tile, int step) {
  return (&tile.at(own_row(0), own_pack()))[step * kPacksAcross];
}

// The rows of the input that this thread reads.
struct SourceRows {
  int count;
  uint32_t rows[kSteps];

  GS_DEVICE SourceRows(const RowBlock& block, const int32_t* tokens, bool inside)
      : count(inside ? block.rows - int(own_row(0)) : 0) {
    const uint32_t first = block.first_row + own_row(0);
    const int listed = tokens ? count : 0;
    tokens += first;
#pragma unroll
    for (int i = 0; i < kSteps; ++i) rows[i] = i < listed ? tokens[i] : first + i;
  }

  // What lies outside the block, or past the width, becomes zero.
  template <Type type>
  GS_DEVICE void load(Tile<type>& tile, const Operand& from, uint32_t first_col) const {
    const uint8_t* const first = from.data + uint64_t(first_col + own_pack() * kPack) * kBytes<type>;
#pragma unroll
    for (int i = 0; i < kSteps; ++i)
      copy_if(i < count, reinterpret_cast<uint8_t*>(&own_place(tile, i)),
              first + uint64_t(rows[i]) * uint32_t(from.row_bytes));
#pragma unroll 1
    for (int i = greater(count, 0); i < kSteps; ++i) own_place(tile, i) = {};
  }
};

GS_DEVICE float weight_of(const BlockRowsParams& p, const RowBlock& block, int row) {
  return row >= block.rows ? 0.f : p.weights ? p.weights[block.first_row + row] : 1.f;
}

template <Type type>
GS_DEVICE void weigh(const BlockRowsParams& p, const RowBlock& block, Tile<type>& tile) {
#pragma unroll 1
  for (int i = 0; i < kSteps; ++i) {
    const float weight = weight_of(p, block, own_row(i));
    const Pack<type> values = own_place(tile, i);
    own_place(tile, i) = Pack<type>::of([&](int j) { return values[j] * weight; });
  }
}

// From gate and up to the hidden rows, in the first tile.
template <Type type>
GS_DEVICE void activate(const BlockRowsParams& p, Tile<type>* tiles) {
  dispatch_activation(p.activation, [&](Activation kind) {
#pragma unroll 2
    for (int i = 0; i < kSteps; ++i) {
      const Pack<type> gate = own_place(tiles[0], i), up = own_place(tiles[1], i);
      own_place(tiles[0], i) =
          Pack<type>::of([&](int j) { return gemmsmith::activate(kind, p.clamp, gate[j], up[j]); });
    }
  });
}

// From gate, up and the gradient of the hidden rows to the gradients of gate and up and the weighted hidden rows.
// Of the lanes that share a row, lane i brings the `weight` of step i.
template <Type type>
GS_DEVICE void differentiate(const BlockRowsParams& p, const RowBlock& block, Tile<type>* tiles, float weight,
                             float* d_weights) {
  dispatch_activation(p.activation, [&](Activation kind) {
#pragma unroll 1
    for (int i = 0; i < kSteps; ++i) {
      const auto place = [&](int tile) -> Pack<type>& { return own_place(tiles[tile], i); };
      const Pack<type> gate = place(0), up = place(1), d_hidden = place(2);
      const float own_weight = warp::shuffle(weight, warp::lane() - own_pack() + i);
      HiddenGradient each[kPack];
      float d_weight = 0.f;
#pragma unroll
      for (int j = 0; j < kPack; ++j) {
        each[j] = differentiate_hidden(kind, p.clamp, true, gate[j], up[j], d_hidden[j], own_weight);
        d_weight += each[j].d_weight;
      }
      place(0) = Pack<type>::of([&](int j) { return each[j].d_gate; });
      place(1) = Pack<type>::of([&](int j) { return each[j].d_up; });
      place(2) = Pack<type>::of([&](int j) { return each[j].weighted_hidden; });
#pragma unroll
      for (int bit = 1; bit < kPacksAcross; bit *= 2) d_weight += warp::shuffle_xor(d_weight, bit);
      if (own_pack() == 0 && own_row(i) < block.rows) d_weights[own_row(i)] = d_weight;
    }
  });
}

template <IsConfig C>
GS_DEVICE void run(const BlockRowsParams& p) {
  constexpr bool kCopies = C::source == BlockSource::Copy, kDifferentiates = C::source == BlockSource::HiddenGradient;
  extern __shared__ __align__(128) uint8_t memory[];
  Tile<C::type>* const tiles = reinterpret_cast<Tile<C::type>*>(memory);
  const uint32_t across = ceil_div(p.width, kScaleBlock);
  const int entry = blockIdx.x / across, tile_col = blockIdx.x % across, col = tile_col * kScaleBlock;
  wait_for_previous_kernel();
  const RowBlock block = p.table
                             ? p.table[entry]
                             : RowBlock{entry, entry * kScaleBlock, lesser(p.rows - entry * kScaleBlock, kScaleBlock)};
  if (block.rows == 0) return;

  const SourceRows source(block, kCopies ? p.tokens : nullptr, col + own_pack() * kPack < p.width);
  source.load(tiles[0], p.in, col);
  if constexpr (!kCopies) source.load(tiles[1], p.in, p.width + col);
  if constexpr (kDifferentiates) source.load(tiles[2], p.d_hidden, col);
  commit_copies();
  const float weight = kDifferentiates ? weight_of(p, block, own_row(own_pack() % kSteps)) : 0.f;
  wait_for_copies<0>();

  if constexpr (kCopies) {
    if (p.weights) weigh(p, block, tiles[0]);
  } else if constexpr (kDifferentiates) {
    differentiate(p, block, tiles, weight, p.d_weights + int64_t(tile_col) * p.rows + block.first_row);
  } else {
    activate(p, tiles);
  }
  __syncthreads();

#pragma unroll 1
  for (int half = 0; half < (kDifferentiates ? 2 : 1); ++half) {
    quantize_rows(tiles[half], p.out, block, half * p.width + col, p.rows);
    quantize_columns(tiles[half], p.out, block, half * p.width + col);
  }
  if constexpr (kDifferentiates) quantize_columns(tiles[2], p.weighted_hidden, block, col);
}

}  // namespace gemmsmith::block_rows
