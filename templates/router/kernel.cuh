// A router's product and its top-k in one launch, for a few tokens.
//
// A cluster takes 8 tokens, and its blocks share out K, so that each reads only its part of the tokens. Their warps
// send the partial logits of token t to the shared memory of block t. There one more warp adds them up in order and
// routes. Nothing in between waits for a whole block.
#pragma once

#include "direct/dot.cuh"
#include "route/kernel.cuh"
#include "router/config.h"
#include "router/params.h"
#include "wgmma/barrier.cuh"

namespace gemmsmith::router {

using wgmma::Barrier;

// The grid's x counts the blocks of a cluster, and its y the clusters.
template <class C>
struct Work {
  int first_token, tokens;
  int tiles;  // of experts
  int parts;  // of K, in the whole cluster

  GS_DEVICE explicit Work(const RouterParams& p)
      : first_token(blockIdx.y * C::tile_m),
        tokens(lesser(p.route.tokens - first_token, C::tile_m)),
        tiles(ceil_div(p.route.experts, C::tile_n)),
        parts(gridDim.x * p.parts) {}

  GS_DEVICE int pitch() const { return tiles * C::tile_n; }  // of the inbox, which has a row for each part
};

GS_DEVICE void send(int block, const float* to, float first, float second, const Barrier& barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];" ::"r"(
                   wgmma::address_in(block, wgmma::shared_address(to))),
               "f"(first), "f"(second), "r"(wgmma::address_in(block, barrier.address()))
               : "memory");
}

// As warp `worker` of `workers`. A lane's two weight rows are neighbours, so that its sums travel in pairs.
template <class C>
GS_DEVICE void multiply(const RouterParams& p, const float* inbox, const Barrier& full, int worker, int workers) {
  using Dot = direct::Dot<C>;
  const Work<C> work(p);
#pragma unroll 1
  for (int job = worker; job < work.tiles * p.parts; job += workers) {
    const int part = blockIdx.x * p.parts + job % p.parts, expert = job / p.parts * C::tile_n + 2 * Dot::row(0);
    Dot dot;
#pragma unroll
    for (int i = 0; i < 2; ++i) dot.w[i] = p.w.data + lesser(expert + i, p.route.experts - 1) * p.w.row_bytes;
    dot.x[0] = p.x.data + (work.first_token + lesser(Dot::row(0), work.tokens - 1)) * p.x.row_bytes;
    wait_for_previous_kernel();
    start_next_kernel();
    dot.run(p.k, part, work.parts, [] {}, nullptr);
    if (job == worker) wgmma::cluster_wait();  // every block's barrier is ready
#pragma unroll
    for (int i = 0; i < 2; ++i)
      if (const int token = Dot::Mma::token_of(i); token < work.tokens)
        send(token, inbox + part * work.pitch() + expert, dot.acc[0][0][i], dot.acc[0][0][i + 2], full);
  }
}

// What the routing warp keeps for its token.
template <class C>
struct alignas(16) Row {
  float logit_bias[C::experts];
  float bias[C::experts];
  uint32_t logits[C::experts];  // of 16 or 32 bits

  GS_DEVICE void load_biases(const RouterParams& p) {
    uint32_t bits[C::experts / kWarp][2];
#pragma unroll
    for (int i = 0; i < C::experts / kWarp; ++i) {
      const int expert = lesser(i * kWarp + warp::lane(), p.route.experts - 1);
      bits[i][0] = load_bits(p.logit_bias, offset_of(p.logit_bias, 0, expert));
      bits[i][1] = load_bits(p.route.bias, offset_of(p.route.bias, 0, expert));
    }
#pragma unroll
    for (int i = 0; i < C::experts / kWarp; ++i) {
      logit_bias[i * kWarp + warp::lane()] = to_float(p.logit_bias, bits[i][0], 0.f);
      bias[i * kWarp + warp::lane()] = to_float(p.route.bias, bits[i][1], 0.f);
    }
    __syncwarp();
  }

  // Adds up `parts` rows that lie `pitch` apart, of which there are a multiple of 8.
  GS_DEVICE void sum(const float* rows, int parts, int pitch, int experts, Type type) {
#pragma unroll 1
    for (int expert = 4 * warp::lane(); expert < experts; expert += 4 * kWarp) {
      float4 total = {};
      const auto add = [&](const float* from) {
        const float4 v = *reinterpret_cast<const float4*>(from + expert);
        total = {total.x + v.x, total.y + v.y, total.z + v.z, total.w + v.w};
      };
#pragma unroll 1
      for (int first = 0; first < parts; first += 8)
#pragma unroll
        for (int i = 0; i < 8; ++i) add(rows + (first + i) * pitch);
      add(logit_bias);
      if (type == Type::F32) {
        *reinterpret_cast<float4*>(logits + expert) = total;
      } else {
        *reinterpret_cast<uint2*>(logits + expert / 2) = {pack(type, total.x, total.y), pack(type, total.z, total.w)};
      }
    }
    __syncwarp();
  }
};

// Fetching this code takes longer than running it. So while the others load, the warp rehearses on a row of zeros.
template <class C>
GS_DEVICE void route_token(const RouterParams& p, const float* inbox, Barrier& full) {
  __shared__ Row<C> row;
  const Work<C> work(p);
  const int token = work.first_token + blockIdx.x;
  RouteParams routing = p.route;
  routing.logits = {row.logits, 1, 0, p.route.logits.type};
  routing.bias = {row.bias, 1, 0, Type::F32};
  for (int expert = warp::lane(); expert < C::experts; expert += kWarp) row.logit_bias[expert] = row.bias[expert] = 0.f;
  __syncwarp();

  bool valid = false;
#pragma unroll 1
  for (int pass = !p.rehearse; pass < 2; ++pass) {
    asm volatile("" : "+r"(pass));  // or the compiler would give each pass code of its own
    if (pass) {
      wait_for_previous_kernel();
      valid = token < read_count(p.route.valid, 0, p.route.tokens);
      if (p.logit_bias.data || p.route.bias.data) row.load_biases(p);
      full.wait(0);
    }
    row.sum(pass ? inbox : row.logit_bias, pass ? work.parts : 8, pass ? work.pitch() : 0, p.route.experts,
            p.route.logits.type);
    routing.top_k = pass ? p.route.top_k : 1;
    const route::Choice choice = route::choose<C::experts / kWarp>(routing, 0);
    if (pass && (valid || p.route.zero_rest)) route::store_choice(p.route, token, valid ? choice : route::Choice{});
    __syncwarp();
  }
}

template <IsConfig C>
GS_DEVICE void run(const RouterParams& p) {
  extern __shared__ __align__(16) float inbox[];
  __shared__ Barrier full;
  const Work<C> work(p);
  const int warp = warp::index();
  const bool has_token = blockIdx.x < work.tokens;
  // Unlike a load, this is right even if the kernel before still writes the weights.
  if (threadIdx.x == kWarp) prefetch_share(p.prefetch, 0, blockIdx.y * gridDim.x + blockIdx.x);
  if (threadIdx.x == 0 && has_token) {
    full.init(1);
    full.arrive_expecting(work.parts * work.pitch() * sizeof(float));
    wgmma::fence_barrier_init();
  }
  __syncwarp();
  wgmma::cluster_arrive();
  if (warp) return multiply<C>(p, inbox, full, warp - 1, blockDim.x / kWarp - 1);
  if (has_token) route_token<C>(p, inbox, full);
  wgmma::cluster_wait();
}

}  // namespace gemmsmith::router
