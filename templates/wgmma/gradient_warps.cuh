// The warps that take a stored tile of an expert's hidden gradient through the activation; see gradient_epilogue.cuh.
//
// Each has a scheduler almost to itself, and nothing else hides its latencies. So its loop has no branch, keeps several
// rows' loads in flight, and only adds to its addresses.
#pragma once

#include "common/hidden_gradient_op.cuh"
#include "common/numeric.cuh"
#include "wgmma/storage.cuh"

namespace gemmsmith::wgmma {

// Eight 16-bit values.
struct Piece {
  uint32_t words[4];

  GS_DEVICE void load_if(bool wanted, const uint16_t* from) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];}"
                 : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
                 : "l"(from), "r"(int(wanted))
                 : "memory");
  }

  GS_DEVICE void store_if(bool wanted, void* to) const {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.u32 [%4], {%0, %1, %2, %3};}" ::"r"(words[0]),
                 "r"(words[1]), "r"(words[2]), "r"(words[3]), "l"(to), "r"(int(wanted))
                 : "memory");
  }
};

GS_DEVICE void prefetch_if(bool wanted, const void* from) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p prefetch.global.L2 [%0];}" ::"l"(from), "r"(int(wanted)));
}

// The row of a tile whose routing weight this thread looks after: lane i has its warp's row i.
GS_DEVICE int own_row() { return warp::lane() * kWarpsPerGroup + warp_in_group(); }

// A warp's part of a tile, which is every fourth row. Each lane has eight hidden columns.
template <class C>
class GradientRows {
  static constexpr int kInFlight = 3;  // rows
  static_assert(C::tile_cols == 8 * kWarp && C::tile_m <= kWarp * kWarpsPerGroup);

 public:
  GS_DEVICE GradientRows(const HiddenGradientParams& p, const Tile& tile)
      : p_(p), count_((tile.rows + kWarpsPerGroup - 1 - warp::index() % kWarpsPerGroup) / kWarpsPerGroup) {
    const int first = tile.row + warp_in_group(), col = tile.col + 8 * warp::lane();
    const auto start = [&](const Output& matrix, int col) {
      return static_cast<uint16_t*>(matrix.data) + first * matrix.row_stride + col;
    };
    left_ = col < p.inner ? count_ : 0;
    preactivation_ = start(p.preactivation, col << p.interleaved);
    hidden_ = start(p.weighted_hidden, col);
    weight_ =
        p.weights.data && warp::lane() < count_ ? static_cast<const float*>(p.weights.data)[tile.row + own_row()] : 1.f;
#pragma unroll
    for (int i = 0; i < 2 * kInFlight; ++i) prefetch(i);
  }

  // Returns the gradient of this lane's weight, as far as the tile's columns give it.
  GS_DEVICE float run(Activation kind) {
    Row rows[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) load(rows[i], i);
    float own_sum = 0.f;
#pragma unroll 1
    for (int done = 0; done < count_; done += kInFlight) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        float sum = differentiate(kind, rows[i], warp::shuffle(weight_, done + i));
        load(rows[i], kInFlight);
        prefetch(2 * kInFlight);
#pragma unroll
        for (int bit = 1; bit < kWarp; bit *= 2) sum += warp::shuffle_xor(sum, bit);
        if (warp::lane() == done + i) own_sum = sum;
        preactivation_ += step(p_.preactivation);
        hidden_ += step(p_.weighted_hidden), --left_;
      }
    }
    return own_sum;
  }

 private:
  struct Row {
    Piece preactivation[2], d_hidden;  // in the order of memory
  };

  GS_DEVICE static int64_t step(const Output& matrix) { return kWarpsPerGroup * matrix.row_stride; }
  GS_DEVICE int second_piece() const { return p_.interleaved ? 8 : p_.inner; }

  GS_DEVICE void load(Row& row, int ahead) const {
    const uint16_t* from = preactivation_ + ahead * step(p_.preactivation);
    row.preactivation[0].load_if(ahead < left_, from);
    row.preactivation[1].load_if(ahead < left_ && p_.gated, from + second_piece());
    row.d_hidden.load_if(ahead < left_, hidden_ + ahead * step(p_.weighted_hidden));
  }

  GS_DEVICE void prefetch(int ahead) const {
    const uint16_t* from = preactivation_ + ahead * step(p_.preactivation);
    prefetch_if(ahead < left_, from), prefetch_if(ahead < left_ && p_.gated, from + second_piece());
  }

  // Stores a row's results, and returns this lane's share of its weight's gradient.
  GS_DEVICE float differentiate(Activation kind, const Row& row, float weight) const {
    const auto word = [&](int i) { return row.preactivation[i / 4].words[i % 4]; };
    const auto unzipped = [&](int half, int i) {
      const uint32_t selector = p_.interleaved ? half ? 0x7632 : 0x5410 : 0x3210;
      return __byte_perm(p_.interleaved ? word(2 * i) : word(4 * half + i), word(2 * i + 1), selector);
    };
    Piece halves[2], hidden;
    float sum = 0.f;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      HiddenGradient pair[2];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const auto value = [&](uint32_t bits) { return unpack<C::x_type>(bits, j); };
        pair[j] = differentiate_hidden(kind, p_.clamp, p_.gated, value(unzipped(0, i)), value(unzipped(1, i)),
                                       value(row.d_hidden.words[i]), weight);
        sum += pair[j].d_weight;
      }
      halves[0].words[i] = pack<C::x_type>(pair[0].d_gate, pair[1].d_gate);
      halves[1].words[i] = pack<C::x_type>(pair[0].d_up, pair[1].d_up);
      hidden.words[i] = pack<C::x_type>(pair[0].weighted_hidden, pair[1].weighted_hidden);
    }
    Piece zipped[2];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t selector = p_.interleaved ? i % 2 ? 0x7632 : 0x5410 : 0x3210;
      const uint32_t first = p_.interleaved ? halves[0].words[i / 2] : halves[i / 4].words[i % 4];
      zipped[i / 4].words[i % 4] = __byte_perm(first, halves[1].words[i / 2], selector);
    }
    // The gradient has the strides of the pre-activation.
    uint8_t* to = reinterpret_cast<uint8_t*>(preactivation_) +
                  (static_cast<uint8_t*>(p_.d_preactivation.data) - static_cast<uint8_t*>(p_.preactivation.data));
    zipped[0].store_if(left_ > 0, to);
    zipped[1].store_if(left_ > 0 && p_.gated, to + 2 * second_piece());
    hidden.store_if(left_ > 0, hidden_);
    return left_ > 0 ? sum : 0.f;
  }

  const HiddenGradientParams& p_;
  const int count_;                    // of the warp's rows
  int left_;                           // of those, from the current one on, or none if this lane has no columns
  uint16_t *preactivation_, *hidden_;  // in the current row
  float weight_;
};

template <class C>
GS_DEVICE void differentiate_tiles(const HiddenGradientParams& p, SharedStorage<C>& shared) {
  static_assert(C::cluster_n == 1, "every tile must have columns");
  PipelineState<kTileStages> tile_state;
  uint32_t phase = 0;
#pragma unroll 1
  for (Tile tile; (tile = shared.next_tile(tile_state)).rows >= 0; phase ^= 1) {
    GradientRows<C> rows(p, tile);
    shared.tile_stored().wait(phase);
    shared.tile_taken().arrive_as_warp();
    const float d_weight = dispatch_activation(p.activation, [&](Activation kind) { return rows.run(kind); });
    if (const int row = own_row(); row < tile.rows)
      p.d_weights[int64_t(tile.col / C::tile_cols) * p.rows + tile.row + row] = d_weight;
  }
}

}  // namespace gemmsmith::wgmma
