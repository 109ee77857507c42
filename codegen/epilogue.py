"""From a GEMM's axes to the op of templates/common/epilogue_op.cuh that its epilogue computes."""

from .spec import CppType, enumerator


def epilogue_op(activation: str, gated: bool) -> CppType:
    """`activation` is "none", a row of the vocabulary, or "any" for whichever a launch names."""
    if activation == "none":
        return CppType("IdentityOp")
    which = "RuntimeActivation" if activation == "any" else f"FixedActivation<{enumerator('Activation', activation)}>"
    return CppType(f"{'GatedActivationOp' if gated else 'ActivationOp'}<{which}>")
