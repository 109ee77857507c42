// What an epilogue computes, apart from how a family stores it. codegen/epilogue.py picks an instance's op.
//
// An op is elementwise. It takes products that already have their scales and bias, four at a time and in no stated
// order, and gives the values to store. With kInputs == 2 the weights have two halves, and it gets the product of each.
#pragma once

#include "activation_dispatch.cuh"

namespace gemmsmith {

template <class Op, class Params>
concept IsEpilogueOp = (Op::kInputs == 1 && requires(const Params& p, float4 v) { v = Op::apply(p, v); }) ||
                       (Op::kInputs == 2 && requires(const Params& p, float4 v) { v = Op::apply(p, v, v); });

// An instance is either compiled for one activation, or told it by each launch.
template <Activation kind>
struct FixedActivation {
  template <class Params, class Visit>
  GS_DEVICE static float4 dispatch(const Params&, Visit visit) {
    return visit(kind);
  }
};

struct RuntimeActivation {
  template <class Params, class Visit>
  GS_DEVICE static float4 dispatch(const Params& p, Visit visit) {
    return dispatch_activation(p.activation, visit);
  }
};

struct IdentityOp {
  static constexpr int kInputs = 1;

  template <class Params>
  GS_DEVICE static float4 apply(const Params&, const float4& value) {
    return value;
  }
};

template <class Op>
constexpr bool kActivates = true;

template <>
inline constexpr bool kActivates<IdentityOp> = false;

// Whether an instance can also store its op's inputs, as the first GEMM of an expert must for a training step.
template <class C>
constexpr bool kKeepsInputs = C::gather && kActivates<typename C::EpilogueOp> && kIsHalf<C::w_type>;

template <class Which>
struct ActivationOp {
  static constexpr int kInputs = 1;

  template <class Params>
  GS_DEVICE static float4 apply(const Params& p, const float4& v) {
    return Which::dispatch(p, [&](Activation kind) {
      return float4{activate(kind, p.clamp, v.x), activate(kind, p.clamp, v.y), activate(kind, p.clamp, v.z),
                    activate(kind, p.clamp, v.w)};
    });
  }
};

template <class Which>
struct GatedActivationOp {
  static constexpr int kInputs = 2;

  template <class Params>
  GS_DEVICE static float4 apply(const Params& p, const float4& gate, const float4& up) {
    return Which::dispatch(p, [&](Activation kind) {
      return float4{activate(kind, p.clamp, gate.x, up.x), activate(kind, p.clamp, gate.y, up.y),
                    activate(kind, p.clamp, gate.z, up.z), activate(kind, p.clamp, gate.w, up.w)};
    });
  }
};

}  // namespace gemmsmith
