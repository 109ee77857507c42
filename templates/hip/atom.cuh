// The MMA atom of tiled/: 16 rows of x by 16 rows of w by 64 bytes of K. templates/cuda/atom.cuh explains its
// members.
#pragma once

#include "packed_mfma.cuh"
#include "tiled/stage.cuh"

namespace gemmsmith::tiled {

// In LDS K is always contiguous. Lanes that transpose write rows which lie 8 apart, so those are spread out too.
template <class C, class Side>
GS_DEVICE uint32_t place_in_lds(uint32_t row, uint32_t piece) {
  return swizzled<Side::bytes / Side::rows>(row, Side::k_major ? piece : piece ^ row / 8 % 8);
}

template <class C>
struct Atom {
  using Instruction = Mfma<C::x_type, C::w_type>;
  using Accumulators = typename Instruction::Accumulators;
  static constexpr int kStepBytes = 64, kParts = Instruction::kParts, kPadding = 4, kRowsOfLane = 1;

  GS_DEVICE static int x_row_of(int) { return Instruction::row(); }
  GS_DEVICE static float restore(AccumulatorOf<C::x_type> acc) { return Instruction::restore(acc); }

  template <class Side>
  GS_DEVICE static uint4 read(const uint8_t* stage, int row, int step) {
    const int whole = Side::k_major ? row : row / 64 * 64;  // rows that leave the swizzle as it is
    const uint32_t place = place_in_lds<C, Side>(row - whole + Instruction::row(), 4 * step + Instruction::piece());
    return *reinterpret_cast<const uint4*>(stage + whole * kRowBytes<C> + place);
  }

  // Lane i widens word i / 16 of its row's pieces. pipeline.cuh stores x in the order that this gives K.
  GS_DEVICE static uint4 read_packed(const uint8_t* stage, int row, uint32_t step, int group_shift, uint32_t k) {
    using Converter = Dequantizer<C::x_type, C::w_type>;
    const auto word_at = [&](uint32_t place) { return *reinterpret_cast<const uint32_t*>(stage + place); };
    row += Instruction::row();
    const Converter group(word_at(scale_place<C>(step * 32 >> group_shift, scale_word_of(row))), k + step * 32);
    uint4 widened;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const uint32_t piece = step * (4 / Converter::kPairs) + j / Converter::kPairs;
      const uint32_t codes = word_at(W<C>::offset + place_in_lds<C, W<C>>(row, piece) + 4 * Instruction::piece());
      widened[j] = group.pair(codes, j % Converter::kPairs);
    }
    return widened;
  }

  // Left alone, the compiler moves each read down to its use, where the wave then waits for it.
  GS_DEVICE static void schedule_barrier() { __builtin_amdgcn_sched_barrier(0); }

  GS_DEVICE static void multiply(Accumulators& acc, uint4 x, uint4 w, int part) {
    acc = Instruction::multiply(acc, &w, &x, part);
  }

  GS_DEVICE static void add_scaled(Accumulators& acc, const Accumulators& products, const float* scales) {
#pragma unroll
    for (int i = 0; i < 4; ++i) acc[i] = fmaf(products[i], scales[0], acc[i]);
  }

  GS_DEVICE static void save(const Accumulators& acc, AccumulatorOf<C::x_type>* to, int pitch) {
    *reinterpret_cast<Accumulators*>(to + Instruction::row() * pitch + Instruction::w_row_of(0)) = acc;
  }
};

}  // namespace gemmsmith::tiled
