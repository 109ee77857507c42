// The usual way out: scale, activate, round to 16 bits, and hand chunks of 64 x 64 to TMA or scatter.cuh.
//
// Of every 8 columns of a slab a thread holds four sums: two neighbouring columns, in two rows that lie 8 apart.
#pragma once

#include "common/epilogue_op.cuh"
#include "common/numeric.cuh"
#include "wgmma/scatter.cuh"

namespace gemmsmith::wgmma {

template <class C>
class TmaEpilogue {
  using S = Shape<C>;

 public:
  GS_DEVICE TmaEpilogue(const WgmmaParams& p, Shared<C>& shared, int consumer, int first_slab)
      : p_(p), shared_(shared), consumer_(consumer), first_slab_(first_slab) {}

  GS_DEVICE void run(const typename S::Sums& sums, const Tile& tile, const Factors<C>& factors) {
    if constexpr (kScaled)
      if (p_.problem.out.type == Type::BF16 && !p_.problem.bias.data) return write<true>(sums, tile, factors);
    write<false>(sums, tile, factors);
  }

  // Shared memory must stay until the last store has read it.
  GS_DEVICE void drain() {
    if (is_sender()) wait_for_stores<0>();
  }

 private:
  static constexpr bool kScaled = C::blockwise && !C::swap;  // by the main loop

  // A `Plain` tile needs only rounding to bfloat16.
  template <bool Plain>
  GS_DEVICE void write(const typename S::Sums& sums, const Tile& tile, const Factors<C>& factors) {
    constexpr int kSlabsPerOutput = C::gated ? 2 : 1;
#pragma unroll
    for (int slab = 0; slab < S::slabs; slab += kSlabsPerOutput) {
      const int a = (first_slab_ + slab) / kSlabsPerOutput * kSlab;
      const RowFactors first = row_factors(factors, slab), second = row_factors(factors, slab + kSlabsPerOutput - 1);
#pragma unroll
      for (int chunk = 0; chunk < S::chunks; ++chunk) {
        const int row = C::swap ? chunk * kSlab : a, col = C::swap ? a : chunk * kSlab;
        if (row >= tile.rows) break;
        const int blocks = lesser(8, S::b_rows / 8 - chunk * 8);
        const bool tail = !C::swap && blocks < 8;
        const Scatterer scatterer(C::scatters ? p_.scatter : Scatter{}, tile, row);
        float4 values[8];
#pragma unroll
        for (int i = 0; i < blocks; ++i) {
          values[i] = scale<Plain>(sums[slab], chunk * 8 + i, first, factors);
          if constexpr (C::gated) {
            values[i] =
                C::EpilogueOp::apply(p_, values[i], scale<Plain>(sums[slab + 1], chunk * 8 + i, second, factors));
          } else {
            values[i] = C::EpilogueOp::apply(p_, values[i]);
          }
        }
        const uint32_t buffer = shared_.staging(consumer_) + buffer_.index * kChunkBytes;
        const bool bf16 = Plain || (kBytes<C::x_type> == 2 ? C::x_type : p_.problem.out.type) == Type::BF16;
        bf16 ? stage<Type::BF16>(buffer, values, blocks, tail) : stage<Type::F16>(buffer, values, blocks, tail);
        if (C::scatters && p_.scatter.tokens) {
          sync_threads(1 + consumer_, kWarpGroup);
          // Beside 8-bit weights, only a bfloat16 result is scattered.
          scatterer.store<C::x_type == Type::F16 ? Type::F16 : Type::BF16>(p_.problem, buffer, tile.col + col);
        } else {
          send(buffer, tail ? p_.out_tail : p_.out, tile, row, col);
        }
        buffer_.next();
      }
    }
  }

  struct RowFactors {
    float scale[2], bias[2];
  };

  GS_DEVICE static bool is_sender() { return threadIdx.x % kWarpGroup == 0; }

  GS_DEVICE RowFactors row_factors(const Factors<C>& f, int slab) const {
    const int row = (first_slab_ + slab) * kSlab + fragment_row();
    if constexpr (C::swap) return {{f.w_scale[row], f.w_scale[row + 8]}, {f.bias[row], f.bias[row + 8]}};
    return {{f.x_scale[row], f.x_scale[row + 8]}, {}};
  }

  template <bool Plain>
  GS_DEVICE static float4 scale(const typename S::Sum* sums, int block, const RowFactors& row, const Factors<C>& f) {
    const auto* s = sums + 4 * block;
    const auto pair = [&](const float* all) {
      return *reinterpret_cast<const float2*>(all + 8 * block + fragment_col());
    };
    if constexpr (Plain) {
      return {s[0], s[1], s[2], s[3]};
    } else if constexpr (kScaled) {
      const float2 bias = pair(f.bias);
      return {s[0] + bias.x, s[1] + bias.y, s[2] + bias.x, s[3] + bias.y};
    } else if constexpr (C::swap) {
      const float2 x = pair(f.x_scale);
      return {scaled(s[0], x.x, row.scale[0], row.bias[0]), scaled(s[1], x.y, row.scale[0], row.bias[0]),
              scaled(s[2], x.x, row.scale[1], row.bias[1]), scaled(s[3], x.y, row.scale[1], row.bias[1])};
    } else {
      const float2 w = pair(f.w_scale), bias = pair(f.bias);
      return {scaled(s[0], row.scale[0], w.x, bias.x), scaled(s[1], row.scale[0], w.y, bias.y),
              scaled(s[2], row.scale[1], w.x, bias.x), scaled(s[3], row.scale[1], w.y, bias.y)};
    }
  }

  // Writes a chunk as rows of the output: swizzled rows of 128 bytes, or tight ones in a tail.
  template <Type type>
  GS_DEVICE static void stage(uint32_t buffer, const float4 (&values)[8], int blocks, bool tail) {
    const int lane = warp::lane();
#pragma unroll
    for (int i = 0; i < blocks; ++i) {
      const uint32_t upper = pack<type>(values[i].x, values[i].y), lower = pack<type>(values[i].z, values[i].w);
      const int row = C::swap ? 8 * i + lane % 8 : warp_in_group() * 16 + lane % 16;
      const int piece = C::swap ? warp_in_group() * 2 + lane / 8 % 2 : i;
      const uint32_t to = buffer + (tail ? row * blocks + piece : row * 8 + (piece ^ lane % 8)) * 16;
      if constexpr (C::swap) {
        asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(to), "r"(upper),
                     "r"(lower));
      } else {
        asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1, %2};" ::"r"(to), "r"(upper), "r"(lower));
      }
    }
  }

  // One barrier says both that this buffer is written and that the next is free.
  GS_DEVICE void send(uint32_t buffer, const TensorMap& map, const Tile& tile, int row, int col) {
    fence_async();
    if (is_sender()) wait_for_stores<C::store_buffers - 2>();
    sync_threads(1 + consumer_, kWarpGroup);
    const int group = C::groups == Groups::Stacked ? 0 : tile.group;
    if (is_sender())
      store_box(map, buffer, group, tile.row + row, lesser(tile.rows - row, kSlab), tile.col + col, p_.out_policy);
  }

  const WgmmaParams& p_;
  Shared<C>& shared_;
  const int consumer_, first_slab_;
  Slot<C::store_buffers> buffer_;
};

}  // namespace gemmsmith::wgmma
