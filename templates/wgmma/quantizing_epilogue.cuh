// Epilogue::Quantize, for an expert's first GEMM with block scales. A tile has gate and up for one block of 128 hidden
// columns, so four lanes hold all that a scale depends on. The bits are those of rounding the hidden rows to bfloat16
// and quantizing them in a kernel of their own.
#pragma once

#include "common/divider.cuh"
#include "common/fp8.cuh"
#include "wgmma/subtile.cuh"

namespace gemmsmith::wgmma {

template <class C>
class QuantizingWarp {
  using T = Traits<C>;
  static constexpr int kFragments = kScaleBlock / 8;  // of gate, and of up
  static constexpr int kWarpRows = kAtomRows / kWarpsPerGroup;
  static_assert(!C::swap && C::gated && T::atoms == 1 && C::tile_cols == kScaleBlock);

 public:
  GS_DEVICE QuantizingWarp(const WgmmaParams& p, SharedStorage<C>& shared, uint32_t thread)
      : p_(p),
        lane_(thread % kWarp),
        first_row_((thread / kWarp - kFirstConsumerWarp) * kWarpRows),
        buffer_(shared.epilogue_buffers(0) + first_row_ * kSpanBytes) {}

  GS_DEVICE void run(typename T::Accumulators& all, const Tile& tile, const ScaleBias<C>& scale_bias) const {
    float* acc = all[0];
    if (p_.problem.bias.data || p_.gather.weights) weigh_and_add_bias(acc, scale_bias);
    if (p_.quantized.kept.data) keep(acc, tile);

    uint32_t hidden[kFragments][2];  // pairs, in each of this thread's two rows
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const float4 h = C::EpilogueOp::apply(p_, fragment(acc, i), fragment(acc, kFragments + i));
      hidden[i][0] = pack<Type::BF16>(h.x, h.y), hidden[i][1] = pack<Type::BF16>(h.z, h.w);
    }
    const Divider divide[] = {Divider(store_scale(hidden, 0, tile)), Divider(store_scale(hidden, 1, tile))};
    const auto codes = [&](int i, int row) {
      const uint32_t pair = hidden[i][row];
      return pack<Type::E4M3>(divide[row](unpack<Type::BF16>(pair, 0)), divide[row](unpack<Type::BF16>(pair, 1)));
    };
    // Each word has a pair from each of two fragments, which the reader puts in order.
    to_shared([&](int piece, int row) { return codes(2 * piece, row) | codes(2 * piece + 1, row) << 16; });
    store<uint8_t>(p_.problem.out, tile, tile.col, [](uint4 v) {
      return uint4{__byte_perm(v.x, v.y, 0x5410), __byte_perm(v.z, v.w, 0x5410), __byte_perm(v.x, v.y, 0x7632),
                   __byte_perm(v.z, v.w, 0x7632)};
    });
  }

 private:
  GS_DEVICE static float4 fragment(const float* acc, int i) {
    return {acc[4 * i], acc[4 * i + 1], acc[4 * i + 2], acc[4 * i + 3]};
  }

  GS_DEVICE int own_row(int which) const { return first_row_ + lane_ / 4 + 8 * which; }

  GS_DEVICE void weigh_and_add_bias(float* acc, const ScaleBias<C>& scale_bias) const {
    const float weights[] = {scale_bias.x_scale[own_row(0)], scale_bias.x_scale[own_row(1)]};
#pragma unroll
    for (int i = 0; i < C::tile_n / 2; ++i)
      acc[i] = __fadd_rn(__fmul_rn(acc[i], weights[i % 4 / 2]), scale_bias.bias[i / 4 * 8 + lane_ % 4 * 2 + i % 2]);
  }

  GS_DEVICE void keep(const float* acc, const Tile& tile) const {
#pragma unroll
    for (int col = 0; col < C::tile_n; col += kSubtile) {
      to_shared([&](int piece, int row) {
        const float* pair = acc + col / 2 + 4 * piece + 2 * row;
        return pack<Type::BF16>(pair[0], pair[1]);
      });
      const int stored_col = col / C::tile_cols * p_.problem.n + tile.col + col % C::tile_cols;
      store<uint16_t>(p_.quantized.kept, tile, stored_col, [](uint4 v) { return v; });
    }
  }

  // Magnitudes are compared as integers, among which NaN is the largest.
  GS_DEVICE float store_scale(const uint32_t (&hidden)[kFragments][2], int row, const Tile& tile) const {
    uint32_t most = 0;
#pragma unroll
    for (int i = 0; i < kFragments; ++i) most = __vmaxu2(most, hidden[i][row] & 0x7FFF7FFF);
    most = greater(most << 16, most & 0xFFFF0000);
#pragma unroll
    for (int bit = 1; bit < 4; bit *= 2) most = greater(most, uint32_t(warp::shuffle(most, lane_ ^ bit)));
    const Quantized& q = p_.quantized;
    const float amax = __uint_as_float(most);
    const float scale = __fdiv_rn(amax < q.min_amax ? q.min_amax : amax, kLargest<Type::E4M3>);
    if (lane_ % 4 == 0 && own_row(row) < tile.rows)
      q.scales[(tile.row + own_row(row)) * q.scale_row_stride + tile.col / kScaleBlock] = scale;
    return scale;
  }

  // Each warp has rows of its own, and so needs no barrier. `word(piece, row)` is this thread's share of a piece.
  template <class Word>
  GS_DEVICE void to_shared(Word word) const {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; i += 2)
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       buffer_ + (lane_ % 16 * 8 + ((i + lane_ / 16) ^ lane_ % 8)) * 16),
                   "r"(word(i, 0)), "r"(word(i, 1)), "r"(word(i + 1, 0)), "r"(word(i + 1, 1))
                   : "memory");
    __syncwarp();
  }

  template <class Element, class Arrange>
  GS_DEVICE void store(const Output& out, const Tile& tile, int col, Arrange arrange) const {
#pragma unroll
    for (int i = 0; i < kWarpRows; i += 4) {
      const int row = i + lane_ / 8, piece = lane_ % 8;
      const uint4 values = arrange(load_piece(buffer_, row, piece));
      Element* to = static_cast<Element*>(out.data) + (tile.row + first_row_ + row) * out.row_stride + col;
      if (first_row_ + row < tile.rows) reinterpret_cast<uint4*>(to)[piece] = values;
    }
  }

  const WgmmaParams& p_;
  const int lane_, first_row_;
  const uint32_t buffer_;
};

template <class C>
struct QuantizingEpilogue {
  const WgmmaParams& p;
  SharedStorage<C>& shared;

  GS_DEVICE QuantizingEpilogue(const WgmmaParams& p, SharedStorage<C>& shared, int, int) : p(p), shared(shared) {}

  GS_DEVICE void run(typename Traits<C>::Accumulators& acc, const Tile& tile, const ScaleBias<C>& scale_bias) const {
    QuantizingWarp<C>(p, shared, late_thread_index()).run(acc, tile, scale_bias);
  }

  GS_DEVICE void drain() {}
};

}  // namespace gemmsmith::wgmma
