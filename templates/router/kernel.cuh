// A router's product and its top-k in one launch, for a few tokens.
//
// A cluster takes 8 tokens, and its blocks share out K, so that each reads only its part of the tokens. Their warps
// send the partial logits of token t to the shared memory of block t. There a thread for each expert adds them up in
// order, and one warp routes. The grid's x counts the blocks of a cluster, and its y the clusters.
//
// The time is that of one chain of instructions, so whatever can be is done while a load or a message is under way.
#pragma once

#include "direct_atom.cuh"
#include "route/kernel.cuh"
#include "router/config.h"
#include "router/params.h"
#include "wgmma/barrier.cuh"

namespace gemmsmith::router {

using wgmma::Barrier;

GS_DEVICE void send(int block, const float* to, float first, float second, const Barrier& barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];" ::"r"(
                   wgmma::address_in(block, wgmma::shared_address(to))),
               "f"(first), "f"(second), "r"(wgmma::address_in(block, barrier.address()))
               : "memory");
}

// What a warp multiplies at a time: a tile of experts by a part of K. The parts are interleaved.
template <class C>
struct Job {
  using Mma = direct::Atom<C::type, C::type>;
  static constexpr int kStepBytes = 64 * C::unroll;

  int part, expert;  // a lane's two weight rows are neighbours, so that its sums travel in pairs
  int at;            // the byte of each row that it loads next
  const uint8_t *w[2], *x;
  uint4 w_pieces[C::unroll][2], x_pieces[C::unroll];

  GS_DEVICE Job(const RouterParams& p, int index)
      : part((blockIdx.x << p.part_shift) + (index & ((1 << p.part_shift) - 1))),
        expert((index >> p.part_shift) * kTileExperts + 2 * Mma::row()),
        at(part * kStepBytes + Mma::piece() * 16),
        w{row_of(p.w, expert, p.route.experts), row_of(p.w, expert + 1, p.route.experts)},
        x(row_of(p.x, blockIdx.y * kTokens + Mma::row(), p.route.tokens)) {}

  // Rows past the edge repeat the last one.
  GS_DEVICE static const uint8_t* row_of(const Operand& operand, uint32_t row, uint32_t rows) {
    return operand.data + uint64_t(lesser(row, rows - 1)) * uint32_t(operand.row_bytes);
  }

  GS_DEVICE void load(const RouterParams& p) {
#pragma unroll
    for (int u = 0; u < C::unroll; ++u) {
      const bool wanted = 64 * u < p.row_bytes - at;
#pragma unroll
      for (int i = 0; i < 2; ++i) w_pieces[u][i] = direct::load_streaming(w[i] + uint32_t(at) + 64 * u, wanted);
      x_pieces[u] = direct::load_cached(x + uint32_t(at) + 64 * u, wanted);
    }
  }

  // Adds what was loaded, and says whether K goes on.
  GS_DEVICE bool multiply(const RouterParams& p, float (&acc)[Mma::kParts][4], int parts) {
#pragma unroll
    for (int u = 0; u < C::unroll; ++u)
#pragma unroll
      for (int i = 0; i < Mma::kParts; ++i) Mma::multiply(acc[i], w_pieces[u], &x_pieces[u], i);
    at += parts * kStepBytes;
    return at - Mma::piece() * 16 < p.row_bytes;
  }
};

GS_DEVICE float rounded(Type type, float value) {
  const float bf16 = unpack<Type::BF16>(pack<Type::BF16>(value, 0.f), 0);
  const float f16 = unpack<Type::F16>(pack<Type::F16>(value, 0.f), 0);
  const uint32_t half = __float_as_uint(type == Type::BF16 ? bf16 : f16), keeps = -uint32_t(type == Type::F32);
  return __uint_as_float((__float_as_uint(value) & keeps) | (half & ~keeps));
}

// Adds up `parts` values that lie `pitch` apart. There are a multiple of 8.
GS_DEVICE float sum_parts(const float* from, int parts, int pitch) {
  float sum = 0.f;
#pragma unroll 1
  for (int first = 0; first < parts; first += 16) {
    float values[16];
#pragma unroll
    for (int i = 0; i < 16; ++i) values[i] = i < 8 || first + 8 < parts ? from[(first + i) * pitch] : 0.f;
#pragma unroll
    for (int i = 4; i < 16; ++i) values[i % 4] += values[i];
    sum += (values[0] + values[1]) + (values[2] + values[3]);
  }
  return sum;
}

// A block has a thread for each of C::experts, and its last warps may have no job.
template <IsConfig C>
GS_DEVICE void run(const RouterParams& p) {
  extern __shared__ __align__(16) float inbox[];  // a row of experts for each part
  __shared__ float logits[C::experts];
  __shared__ uint32_t keys[C::experts];
  __shared__ Barrier full;
  const RouteParams& r = p.route;
  const int parts = gridDim.x << p.part_shift, jobs = p.tiles << p.part_shift, pitch = p.tiles * kTileExperts;
  const int tokens = lesser<int>(r.tokens - blockIdx.y * kTokens, kTokens), token = blockIdx.y * kTokens + blockIdx.x;
  const bool has_token = blockIdx.x < tokens;

  int index = threadIdx.x / kWarp;
  Job<C> job(p, index);
  wait_for_previous_kernel();
  if (index < jobs) job.load(p);
  start_next_kernel();

  if (threadIdx.x == 0) {
    full.init(1);
    full.arrive_expecting(parts * pitch * sizeof(float));
    wgmma::fence_barrier_init();
  }
  __syncwarp();
  wgmma::cluster_arrive();
  const int expert = lesser<int>(threadIdx.x, r.experts - 1);
  const uint32_t logit_bias = load_bits(p.logit_bias, offset_of(p.logit_bias, 0, expert));
  const uint32_t bias = load_bits(r.bias, offset_of(r.bias, 0, expert));
  const bool valid = token < read_count(r.valid, 0, r.tokens);
  wgmma::cluster_wait();  // every block's barrier is ready

#pragma unroll 1
  while (index < jobs) {
    float acc[2][4] = {};
#pragma unroll 1
    while (job.multiply(p, acc, parts)) job.load(p);
#pragma unroll
    for (int i = 0; i < 2; ++i)
      if (const int owner = Job<C>::Mma::token_of(i); owner < tokens)
        send(owner, inbox + job.part * pitch + job.expert, acc[0][i] + acc[1][i], acc[0][i + 2] + acc[1][i + 2], full);
    if (C::experts <= 16 * kTileExperts || (index += blockDim.x / kWarp) >= jobs) break;
    job = Job<C>(p, index);
    job.load(p);
  }
  if (!has_token || threadIdx.x >= C::experts) return;

  route::Slot slot(r, token);
  float shifts[] = {route::widened(p.logit_bias.type, logit_bias), route::widened(r.bias.type, bias)};
  asm volatile("" : "+l"(slot.id), "+l"(slot.weight), "+f"(shifts[0]), "+f"(shifts[1]));  // now, and not after the wait
  full.wait(0);
  const float logit = rounded(r.logits.type, sum_parts(inbox + expert, parts, pitch) + shifts[0]);
  const float score = r.method == Method::GroupedSigmoid ? route::sigmoid(logit) + shifts[1] : logit;
  logits[threadIdx.x] = logit;
  keys[threadIdx.x] = threadIdx.x < r.experts ? route::key_of(score) : route::kGone;
  wgmma::named_barrier_sync(1, C::experts);
  if (threadIdx.x >= kWarp) return;

  route::Candidates<C::experts / kWarp> candidates;
#pragma unroll
  for (int i = 0; i < C::experts / kWarp; ++i) candidates.keys[i] = keys[candidates.expert(i)];
  const route::Choice choice = route::choose(r, candidates, [&](int chosen) { return logits[chosen]; });
  if (valid || r.zero_rest) slot.store(r, valid ? choice : route::Choice{});
}

}  // namespace gemmsmith::router
