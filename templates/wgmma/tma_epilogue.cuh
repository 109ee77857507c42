// The usual epilogue: applies scales, bias and the op, rounds to 16 bits, and hands subtiles to TMA or to scatter.cuh.
#pragma once

#include "common/numeric.cuh"
#include "wgmma/float_tma_epilogue.cuh"
#include "wgmma/scatter.cuh"
#include "wgmma/subtile.cuh"
#include "wgmma/tma.cuh"

namespace gemmsmith::wgmma {

template <class C>
class TmaEpilogue {
  using T = Traits<C>;

 public:
  GS_DEVICE TmaEpilogue(const WgmmaParams& p, SharedStorage<C>& shared, int consumer, int first_atom)
      : p_(p), shared_(shared), consumer_(consumer), first_atom_(first_atom) {}

  GS_DEVICE void run(const typename T::Accumulators& acc, const Tile& tile, const ScaleBias<C>& scale_bias) {
    if constexpr (C::stores_floats)
      if (p_.problem.out.type == Type::F32)
        return store_floats_by_tma<C>(p_, shared_.epilogue_buffers(consumer_), buffer_, acc[0], tile, first_atom_);
    if constexpr (T::k_grouped && kIsHalf<C::x_type>) return write<true>(acc, tile, scale_bias);
    if constexpr (kKeepsInputs<C>) {
      const Problem& problem = p_.problem;
      if (!(problem.x_scale.data || problem.w_scale.data || problem.bias.data || p_.gather.weights))
        return keep_and_write<true>(acc, tile, scale_bias);
      return keep_and_write<false>(acc, tile, scale_bias);
    }
    if constexpr (kPrescaled)
      if (p_.problem.out.type == Type::BF16 && !p_.problem.bias.data) return write<true>(acc, tile, scale_bias);
    write<false>(acc, tile, scale_bias);
  }

  // Shared memory must stay until the last store has read it.
  GS_DEVICE void drain() {
    if (C::stores_floats || issues_stores()) wait_for_stores<0>();
  }

 private:
  static constexpr bool kPrescaled = C::blockwise && !C::swap;  // by the main loop

  template <bool Plain>
  GS_DEVICE void keep_and_write(const typename T::Accumulators& acc, const Tile& tile, const ScaleBias<C>& scale_bias) {
    if (p_.keep != Keep::Nothing) keep_inputs<Plain>(acc, tile, scale_bias);
    write<Plain>(acc, tile, scale_bias);
  }

  // A `Plain` tile needs no scales and no bias. If x has 8 bits, its type is bfloat16.
  template <bool Plain>
  GS_DEVICE void write(const typename T::Accumulators& acc, const Tile& tile, const ScaleBias<C>& scale_bias) {
    constexpr int kInputs = C::EpilogueOp::kInputs;  // each is an atom
#pragma unroll
    for (int atom = 0; atom < T::atoms; atom += kInputs) {
      const int a_row = (first_atom_ + atom) / kInputs * kAtomRows;
      const RowScaleBias first = row_scale_bias(scale_bias, atom),
                         second = row_scale_bias(scale_bias, atom + kInputs - 1);
#pragma unroll
      for (int subtile = 0; subtile < T::subtiles; ++subtile) {
        const int row = C::swap ? subtile * kSubtile : a_row, col = C::swap ? a_row : subtile * kSubtile;
        if (row >= tile.rows) break;
        const int fragments = lesser(8, T::b_rows / 8 - subtile * 8);
        const bool tail = !C::swap && fragments < 8;  // a last subtile of fewer columns
        const Scatterer scatterer(C::scatters ? p_.scatter : Scatter{}, tile, row);
        float4 values[8];
        if (kWeighsRows<C> && p_.problem.out.weighted) {
#pragma unroll
          for (int i = 0; i < fragments; ++i)
            values[i] = scale<Plain, true>(acc[atom], subtile * 8 + i, first, scale_bias);
        } else {
#pragma unroll
          for (int i = 0; i < fragments; ++i) {
            values[i] = scale<Plain>(acc[atom], subtile * 8 + i, first, scale_bias);
            if constexpr (C::gated) {
              values[i] =
                  C::EpilogueOp::apply(p_, values[i], scale<Plain>(acc[atom + 1], subtile * 8 + i, second, scale_bias));
            } else {
              values[i] = C::EpilogueOp::apply(p_, values[i]);
            }
          }
        }
        const uint32_t buffer = shared_.epilogue_buffers(consumer_) + buffer_.index * T::subtile_bytes;
        const bool bf16 = kBytes<C::x_type> == 2 ? C::x_type == Type::BF16 : Plain || p_.problem.out.type == Type::BF16;
        bf16 ? subtile_to_shared<C, Type::BF16>(buffer, values, fragments, tail)
             : subtile_to_shared<C, Type::F16>(buffer, values, fragments, tail);
        if (C::scatters && p_.scatter.tokens) {
          sync_consumer(consumer_);
          // Beside 8-bit weights, only a bfloat16 result is scattered.
          scatterer.store<C::x_type == Type::F16 ? Type::F16 : Type::BF16, C::store_rows>(p_.problem, buffer,
                                                                                          tile.col + col);
        } else {
          store_by_tma(buffer, tail ? p_.out_tail : p_.out, tile, row, col);
        }
        buffer_.advance();
      }
    }
  }

  // Stores the op's inputs. For each subtile of the result, a gated tile has two subtiles of them.
  template <bool Plain>
  GS_DEVICE void keep_inputs(const typename T::Accumulators& acc, const Tile& tile, const ScaleBias<C>& scale_bias) {
    static_assert(C::swap && kIsHalf<C::x_type>);
    constexpr int kInputs = C::EpilogueOp::kInputs;
    const bool interleaved = C::gated && p_.keep == Keep::Interleaved;
#pragma unroll
    for (int atom = 0; atom < T::atoms; atom += kInputs) {
      const int col = (first_atom_ + atom) / kInputs * kAtomRows;
#pragma unroll
      for (int subtile = 0; subtile < T::subtiles; ++subtile) {
        if (subtile * kSubtile >= tile.rows) break;
        const int fragments = lesser(8, T::b_rows / 8 - subtile * 8);
        const auto input = [&](int half, int i) {
          return scale<Plain>(acc[atom + half], subtile * 8 + i, row_scale_bias(scale_bias, atom + half), scale_bias);
        };
#pragma unroll
        for (int half = 0; half < kInputs; ++half) {
          const uint32_t buffer = shared_.epilogue_buffers(consumer_) + buffer_.index * T::subtile_bytes;
          if (!interleaved) {
            float4 values[8];
#pragma unroll
            for (int i = 0; i < fragments; ++i) values[i] = input(half, i);
            subtile_to_shared<C, C::x_type>(buffer, values, fragments, false);
          } else if (warp_in_group() / 2 == half) {
#pragma unroll
            for (int i = 0; i < fragments; ++i) interleave_to_shared(buffer, i, input(0, i), input(kInputs - 1, i));
          }
          store_by_tma(buffer, half ? p_.kept_up : p_.kept, tile, subtile * kSubtile,
                       interleaved ? tile.col + 2 * col + half * kSubtile : col);
          buffer_.advance();
        }
      }
    }
  }

  // A swizzled row of a subtile holds the 32 pairs of gate and up that two warps have.
  GS_DEVICE static void interleave_to_shared(uint32_t buffer, int fragment, const float4& gate, const float4& up) {
    const auto put = [&](int later_row, int later_pair, float gate, float up) {
      const int row = fragment_col() + later_row, pair = fragment_row() % 32 + later_pair;
      store_shared(buffer + (8 * fragment + row) * kSpanBytes + (pair / 4 ^ row) * 16 + pair % 4 * 4,
                   int32_t(pack<C::x_type>(gate, up)));
    };
    put(0, 0, gate.x, up.x), put(1, 0, gate.y, up.y), put(0, 8, gate.z, up.z), put(1, 8, gate.w, up.w);
  }

  // Of this thread's two rows of A.
  struct RowScaleBias {
    float scale[2], bias[2];
  };

  GS_DEVICE static bool issues_stores() { return threadIdx.x % kWarpGroup == 0; }

  GS_DEVICE RowScaleBias row_scale_bias(const ScaleBias<C>& scale_bias, int atom) const {
    const int row = (first_atom_ + atom) * kAtomRows + fragment_row();
    if constexpr (C::swap)
      return {{scale_bias.w_scale[row], scale_bias.w_scale[row + 8]}, {scale_bias.bias[row], scale_bias.bias[row + 8]}};
    return {{scale_bias.x_scale[row], scale_bias.x_scale[row + 8]}, {}};
  }

  // This thread's four values of a fragment, which is 8 rows of B. `Weighted` is Output::weighted.
  template <bool Plain, bool Weighted = false>
  GS_DEVICE static float4 scale(const typename T::Accumulator* acc, int fragment, const RowScaleBias& row,
                                const ScaleBias<C>& scale_bias) {
    const auto* s = acc + 4 * fragment;
    const auto pair = [&](const float* all) {
      return *reinterpret_cast<const float2*>(all + 8 * fragment + fragment_col());
    };
    const auto affine = [](float sum, float x_scale, float w_scale, float bias) {
      return scaled(sum, x_scale, w_scale, Weighted ? bias * x_scale : bias);
    };
    if constexpr (Plain) {
      return {s[0], s[1], s[2], s[3]};
    } else if constexpr (kPrescaled) {
      const float2 bias = pair(scale_bias.bias);
      return {s[0] + bias.x, s[1] + bias.y, s[2] + bias.x, s[3] + bias.y};
    } else if constexpr (C::swap) {
      const float2 x = pair(scale_bias.x_scale);
      return {affine(s[0], x.x, row.scale[0], row.bias[0]), affine(s[1], x.y, row.scale[0], row.bias[0]),
              affine(s[2], x.x, row.scale[1], row.bias[1]), affine(s[3], x.y, row.scale[1], row.bias[1])};
    } else {
      const float2 w = pair(scale_bias.w_scale), bias = pair(scale_bias.bias);
      return {affine(s[0], row.scale[0], w.x, bias.x), affine(s[1], row.scale[0], w.y, bias.y),
              affine(s[2], row.scale[1], w.x, bias.x), affine(s[3], row.scale[1], w.y, bias.y)};
    }
  }

  // One barrier says both that this buffer is written and that the next is free. A single buffer needs a second.
  GS_DEVICE void store_by_tma(uint32_t buffer, const TensorMap& map, const Tile& tile, int row, int col) {
    fence_async_proxy();
    if (C::store_buffers > 1 && issues_stores()) wait_for_stores<greater(C::store_buffers - 2, 0)>();
    sync_consumer(consumer_);
    const int group = C::groups == Groups::Stacked ? 0 : tile.group;
    if (issues_stores())
      store_box(map, buffer, group, tile.row + row, lesser(tile.rows - row, kSubtile), tile.col + col, p_.out_policy);
    if constexpr (C::store_buffers == 1) {
      if (issues_stores()) wait_for_stores<0>();
      sync_consumer(consumer_);
    }
  }

  const WgmmaParams& p_;
  SharedStorage<C>& shared_;
  const int consumer_, first_atom_;
  PipelineState<C::store_buffers> buffer_;
};

}  // namespace gemmsmith::wgmma
