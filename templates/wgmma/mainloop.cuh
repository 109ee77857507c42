// Multiplies one tile, stage by stage.
#pragma once

#include "wgmma/batched_loop.cuh"
#include "wgmma/narrow_loop.cuh"
#include "wgmma/promoted_loop.cuh"
#include "wgmma/widened_loop.cuh"

namespace gemmsmith::wgmma {

template <class Accumulator, int Atoms, int Count, class Visit>
GS_DEVICE void for_each(Accumulator (&acc)[Atoms][Count], Visit visit) {
#pragma unroll
  for (int i = 0; i < Atoms * Count; ++i) visit(acc[i / Count][i % Count]);
}

template <class C>
class MainLoop {
  using T = Traits<C>;

 public:
  GS_DEVICE MainLoop(const WgmmaParams& p, SharedStorage<C>& shared, int first_atom)
      : p_(p), stages_(shared, first_atom) {}

  // Passes over a tile of the other consumer.
  GS_DEVICE void skip(const Tile& tile) { stages_.state.advance(ceil_div(tile.k_size, C::tile_k)); }

  // `issued` runs once the last instruction is under way.
  template <class Issued>
  GS_DEVICE void run(typename T::Accumulators& acc, const Tile& tile, Issued issued) {
    const int k_tiles = ceil_div(tile.k_size, C::tile_k);
    constexpr int kStep = C::swap ? C::row_step : T::b_rows;
    if (C::promote || k_tiles == 0) {
      for_each(acc, [](auto& value) { value = 0; });
    } else {
      // Else the compiler would carry the old accumulators through the loop of every narrower width.
      for_each(acc, [](auto& value) { mark_dead(value); });
    }
    if (k_tiles == 0) return issued();
    if constexpr (kBits<C::w_type> == 4 && kStep == 2 * kNarrowRows)
      if (tile.rows <= kNarrowRows) {
        has_one_word() ? run_narrow<true>(p_, stages_, acc, k_tiles) : run_narrow<false>(p_, stages_, acc, k_tiles);
        issued();
        return restore<kNarrowRows>(acc);
      }
    run_narrowest<kStep, T::b_rows, kStep>(acc, tile, k_tiles, issued);
  }

 private:
  static constexpr bool kReduced = kIsReduced<C::x_type, C::w_type>;

  // Whether a word of scales serves a row of packed weights for a whole stage.
  GS_DEVICE bool has_one_word() const { return (C::tile_k - 1) >> word_shift<C::w_type>(p_.blocks.group_shift) == 0; }

  template <int Width>
  GS_DEVICE static void restore(typename T::Accumulators& acc) {
    if constexpr (kReduced)
#pragma unroll
      for (int i = 0; i < T::atoms * Width / 2; ++i) acc[i % T::atoms][i / T::atoms] *= kReduction;
  }

  // Bisects for the narrowest instruction that covers the tile's rows.
  template <int Low, int High, int Step, class Issued>
  GS_DEVICE void run_narrowest(typename T::Accumulators& acc, const Tile& tile, int k_tiles, Issued issued) {
    if constexpr (Low < High) {
      constexpr int kMiddle = (Low + High) / 2 / Step * Step;
      if (tile.rows <= kMiddle) return run_narrowest<Low, kMiddle, Step>(acc, tile, k_tiles, issued);
      return run_narrowest<kMiddle + Step, High, Step>(acc, tile, k_tiles, issued);
    } else if constexpr (C::promote) {
      run_promoted<Low / C::passes>(p_, stages_, acc, tile, k_tiles);
      issued();
    } else if constexpr (kReduced) {
      has_one_word() ? run_reduced<Low, true>(acc, k_tiles, issued) : run_reduced<Low, false>(acc, k_tiles, issued);
      restore<Low>(acc);
    } else if constexpr (C::drains) {
      run_draining<Low>(p_, stages_, acc, k_tiles);
      issued();
    } else if constexpr (T::widens) {
      run_widened<Low>(p_, stages_, acc, k_tiles, issued);
    } else {
      run_fast<Low>(acc, k_tiles, issued);
    }
  }

  // A batch does not overlap its own multiplication. A wide one of one atom makes up for that only beside a second
  // consumer, and only if it has few scales to read.
  template <int Width, bool OneWord, class Issued>
  GS_DEVICE void run_reduced(typename T::Accumulators& acc, int k_tiles, Issued issued) {
    if constexpr (T::atoms > 1 || Width <= 32 || (OneWord && (C::consumers > 1 || Width <= 64))) {
      run_batched<Width, OneWord>(p_, stages_, acc, k_tiles);
      issued();
    } else {
      run_widened<Width>(p_, stages_, acc, k_tiles, issued);
    }
  }

  // Accumulates in the tensor cores, with one commit group always in flight.
  template <int Width, class Issued>
  GS_DEVICE void run_fast(typename T::Accumulators& acc, int k_tiles, Issued issued) {
    uint32_t previous = 0;
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile, stages_.state.advance()) {
      stages_.wait();
      wgmma_fence();
#pragma unroll
      for (int atom = 0; atom < T::atoms; ++atom)
        stages_.template multiply<Width>(acc[atom], stages_.operands(), atom, k_tile);
      commit_group();
      wait_group<1>();
      if (k_tile) stages_.release(previous);
      previous = stages_.state.index;
    }
    stages_.template finish<Width>(acc, previous, issued);
  }

  const WgmmaParams& p_;
  StageReader<C> stages_;
};

}  // namespace gemmsmith::wgmma
