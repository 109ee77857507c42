// Writes a window of quantized weights in 16 bits, for the products of a backward pass. A thread takes a piece of
// codes.
#pragma once

#include "common/output.cuh"
#include "common/scales.cuh"
#include "dequantize/config.h"
#include "dequantize/params.h"
#include "formats/dequantizer.cuh"

namespace gemmsmith::dequantize {

// Where a piece begins in the weights.
struct Place {
  int group, row, col;
};

// Stores eight values, each times `scale`.
template <Type out_type, class Value>
GS_DEVICE void store_scaled(uint4* to, float scale, Value value) {
  const auto pair = [&](int i) { return pack<out_type>(value(2 * i) * scale, value(2 * i + 1) * scale); };
  *to = uint4{pair(0), pair(1), pair(2), pair(3)};
}

template <Type w_type, Type out_type>
GS_DEVICE void write_packed(const DequantizeParams& p, Place at, const uint8_t* codes, float scale, uint4* to) {
  const uint4 piece = *reinterpret_cast<const uint4*>(codes);
  const uint32_t words[4] = {piece.x, piece.y, piece.z, piece.w};
  const Dequantizer<out_type, w_type> dequantizer(*w_scale_at<w_type>(p.blocks, at.col, at.group, at.row, p.n), at.col);
#pragma unroll
  for (int index = 0; index < dequantizer.kPairs; ++index) {
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = dequantizer.pair(words[i], index);
    store_scaled<out_type>(to + index, scale, [&](int i) { return unpack<out_type>(pairs[i / 2], i % 2); });
  }
}

template <Type w_type, Type out_type>
GS_DEVICE void write_plain(const DequantizeParams& p, Place at, const uint8_t* codes, float scale, uint4* to) {
  uint32_t words[4] = {};
  if (at.col + 16 <= p.k) {
    const uint4 piece = *reinterpret_cast<const uint4*>(codes);
    words[0] = piece.x, words[1] = piece.y, words[2] = piece.z, words[3] = piece.w;
  } else {
#pragma unroll
    for (int i = 0; i < 16; ++i)
      if (at.col + i < p.k) words[i / 4] |= uint32_t(codes[i]) << i % 4 * 8;
  }
  if (p.blocks.w.data) scale = w_scale_at<w_type>(p.blocks, at.col, at.group, at.row, p.n);
#pragma unroll
  for (int half = 0; half < 2; ++half)
    store_scaled<out_type>(to + half, scale, [&](int i) {
      const uint32_t code = words[2 * half + i / 4] >> i % 4 * 8 & 0xFF;
      return w_type == Type::I8 ? float(int8_t(code)) : decode_e4m3(code);
    });
}

template <Type w_type, Type out_type>
GS_DEVICE void write_window(const DequantizeParams& p) {
  constexpr int kPerPiece = 128 / kBits<w_type>;
  const uint64_t pieces = uint64_t(p.groups) * p.rows * p.pieces, step = uint64_t(gridDim.x) * blockDim.x;
#pragma unroll 1
  for (uint64_t piece = uint64_t(blockIdx.x) * blockDim.x + threadIdx.x; piece < pieces; piece += step) {
    const uint64_t line = piece / uint32_t(p.pieces);
    const int group = line / uint32_t(p.rows), row = line - uint64_t(group) * p.rows;
    const int col = (piece - line * p.pieces) * kPerPiece;
    const Place at = {group, p.first_row + row, p.first_col + col};
    const uint8_t* codes = p.w.data + group * p.w.group_bytes + at.row * p.w.row_bytes + at.col / kPerPiece * 16;
    const float scale = load_value(p.row_scale, offset_of(p.row_scale, group, at.row), 1.f);
    uint4* to = reinterpret_cast<uint4*>(static_cast<uint16_t*>(p.out.data) + offset_of(p.out, group, row, col));
    if constexpr (kIsPacked<w_type>) {
      write_packed<w_type, out_type>(p, at, codes, scale, to);
    } else {
      write_plain<w_type, out_type>(p, at, codes, scale, to);
    }
  }
}

template <IsConfig C>
GS_DEVICE void run(const DequantizeParams& p) {
  p.out.type == Type::BF16 ? write_window<C::w_type, Type::BF16>(p) : write_window<C::w_type, Type::F16>(p);
}

}  // namespace gemmsmith::dequantize
