// Which unit of work a cluster takes next.
//
// As a rule the clusters take units in turn. Where groups make the units unequal, some clusters then end late, and
// those that share an operand drift apart and no longer meet in L2. A dynamic schedule draws from a counter instead. It
// only decides where a tile is computed, so the results have the same bits.
#pragma once

#include "wgmma/storage.cuh"

namespace gemmsmith::wgmma {

// The whole of kTmaWarp calls it.
template <class C>
class UnitSource {
  static constexpr int kCluster = Traits<C>::cluster;

 public:
  GS_DEVICE UnitSource(const WgmmaParams& p, SharedStorage<C>& shared, uint32_t rank)
      : p_(p), shared_(shared), rank_(rank) {}

  GS_DEVICE static void init(Mailbox& mailbox) { mailbox.full.init(1), mailbox.empty.init(greater(kCluster - 1, 1)); }

  // Called as a unit begins, if another will be asked for.
  GS_DEVICE void expect() {
    if constexpr (C::dynamic && kCluster > 1)
      if (p_.drawn_units && rank_ && elect_one())
        shared_.mailbox().full.arrive_expecting(sizeof(uint32_t)), shared_.mailbox().empty.arrive_in(0);
  }

  GS_DEVICE uint32_t after(uint32_t unit) {
    const uint32_t clusters = gridDim.x / kCluster;
    if (!C::dynamic || !p_.drawn_units) return unit + clusters;
    Mailbox& mailbox = shared_.mailbox();
    if (rank_) {
      mailbox.full.wait(phase_);
      unit = warp::uniform(mailbox.unit);
    } else {
      if (warp::lane() == 0) unit = clusters + atomicAdd(p_.drawn_units, 1);
      unit = warp::uniform(unit);
      if constexpr (kCluster > 1) {
        mailbox.empty.wait(phase_);
        if (const uint32_t other = warp::lane(); other > 0 && other < kCluster) send(other, unit, mailbox);
      }
    }
    phase_ ^= 1;
    return unit;
  }

 private:
  GS_DEVICE static void send(uint32_t rank, uint32_t unit, Mailbox& mailbox) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];" ::"r"(
                     address_in(rank, shared_address(&mailbox.unit))),
                 "r"(unit), "r"(address_in(rank, mailbox.full.address()))
                 : "memory");
  }

  const WgmmaParams& p_;
  SharedStorage<C>& shared_;
  const uint32_t rank_;
  uint32_t phase_ = 0;
};

}  // namespace gemmsmith::wgmma
