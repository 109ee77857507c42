"""FBGEMM's functions against MSLK itself, on a GPU that has it."""

import importlib
import inspect

import pytest
import torch
from fbgemm_calls import examples, outcome, tensors_of
from support import (
    FAST,
    bits,
    counts,
    integers,
    operand,
    relative_error,
)

from gemmsmith.compat import fbgemm

# MSLK's release for CUDA lacks these.
LACKED = ("quantize_fp8_per_row", "fused_moe", "f8f8bf16_rowwise_grouped_mm", "scatter_add_along_first_dim")
SHARED = [name for name in fbgemm.__all__ if name not in LACKED]
QUANTIZING = ["gather_scale_quant_dense_tokens", "silu_mul_quant", "quantize_fp8_block", "quantize_fp8_group"]


def from_mslk(name):
    pytest.importorskip("mslk")
    modules = map(
        importlib.import_module, ("mslk.moe", "mslk.quantize.triton.fp8_quantize", "mslk.gemm.triton.fp8_gemm")
    )
    return next((getattr(each, name) for each in modules if hasattr(each, name)), None) or getattr(torch.ops.mslk, name)


@pytest.mark.gpu
@pytest.mark.parametrize("name", SHARED)
def test_arguments_are_mslks(name):
    theirs = from_mslk(name)
    if inspect.isfunction(theirs):
        parameters = inspect.signature(theirs).parameters.values()
        expected = [(each.name, each.default) for each in parameters]
    else:
        parameters = getattr(theirs, "_opoverload", None) or theirs.default
        expected = [
            (each.name, each.default_value if each.has_default_value() else inspect.Parameter.empty)
            for each in parameters._schema.arguments
        ]
    ours = inspect.signature(getattr(fbgemm, name)).parameters.values()
    assert [(each.name, each.default) for each in ours] == expected


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in SHARED if name not in ("index_shuffling", *QUANTIZING)])
def test_results_are_mslks(name):
    """To the bit where the sums are exact, and within rounding where their order matters."""
    for make in (integers, operand):
        arguments = examples("cuda", make)[name]
        ours, theirs = outcome(getattr(fbgemm, name), arguments), outcome(from_mslk(name), arguments)
        assert type(ours[0]) is type(theirs[0])
        for found, expected in zip(tensors_of(ours), tensors_of(theirs), strict=True):
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
            if name.endswith("quantize_fp8_row") or (make is integers and name != "silu_mul"):
                assert torch.equal(found.double(), expected.double())
            else:
                assert relative_error(found, expected) < FAST


@pytest.mark.gpu
@pytest.mark.parametrize("name", QUANTIZING)
def test_quantized_stages_are_mslks_but_for_ties(name):
    """MSLK multiplies by a reciprocal where gemmsmith divides."""
    arguments = examples("cuda")[name]
    (q, scale), (their_q, their_scale) = getattr(fbgemm, name)(*arguments), from_mslk(name)(*arguments)
    torch.testing.assert_close(scale, their_scale, rtol=1e-5, atol=0)
    steps = (bits(q).int() - bits(their_q).int()).abs()
    assert q.dtype == their_q.dtype and steps.max() <= 1 and steps.float().mean() < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("experts", "top_k", "start", "end", "valid"),
    [(16, 1, None, None, None), (128, 4, 32, 96, 170), (32, 2, 0, 8, 300)],
)
def test_index_shuffling_is_mslks_but_for_the_order_within_an_expert(experts, top_k, start, end, valid):
    arguments = (torch.randn(300, experts, device="cuda"), start, end, valid and counts([valid], "cuda"), top_k)
    ours, theirs = fbgemm.index_shuffling(*arguments), from_mslk("index_shuffling")(*arguments)
    assert [(each.shape, each.dtype) for each in ours] == [(each.shape, each.dtype) for each in theirs]
    assert ours[0].tolist() == theirs[0].tolist()
    pairs, their_pairs = (torch.stack(result[1:], 1)[: ours[0][-1]].tolist() for result in (ours, theirs))
    assert pairs == sorted(their_pairs)
