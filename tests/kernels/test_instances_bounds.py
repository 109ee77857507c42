"""Runs every GEMM instance on operands that end where their allocations do, so that memcheck sees any read past them.

Instances of a kind share their operands, because allocating is most of the time under the sanitizer.
"""

import functools
from types import SimpleNamespace

import pytest
import torch
from instance_support import DTYPES, gemms
from packed_support import plain
from support import BF16, F32, counts, expected_gemm, expected_grouped, expected_wgrad, integer_bias, integers

import gemmsmith as gs
from gemmsmith._tools.check.gemms import fuses_quantizing, run_fused, variants
from gemmsmith._tools.check.kinds import operands

pytestmark = pytest.mark.gpu

# M, N, K, the size of packed groups, and whether the result is float32. Odd sizes need K contiguous.
RAGGED = [(264, 328, 1168, 32, False), (8, 136, 48, None, True)]
ODD = (37, 77, 400, 128, False)


def tight(tensor, k_major=True):
    if not isinstance(tensor, torch.Tensor):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format) if k_major else tight(tensor.mT).mT


@functools.lru_cache(maxsize=6)
def product(groups, dtype, w_dtype, layout, blockwise, m, n, k, group_size, wide):
    """The call, which takes `out` and an instance's keywords, and its exact result."""
    kind = SimpleNamespace(dtype=dtype, w_dtype=w_dtype, layout=layout, blockwise=blockwise)
    out_dtype = F32 if wide else DTYPES[dtype] if dtype in ("bf16", "f16") else BF16
    sizes = counts([m // 3 + 1, 0, m], "cuda")  # the last group reaches the last row
    if groups == "k_grouped":
        dy, x = (integers((m, width), DTYPES[dtype], "cuda")[0] for width in (n, k))
        run = functools.partial(gs.grouped_gemm_wgrad, dy, x, group_sizes=sizes)
        return run, expected_wgrad(dy, x, group_sizes=sizes).to(out_dtype)

    stack = () if groups == "dense" else (3,)
    x, w, x_scale, w_scale = operands(kind, (*stack * (groups == "padded"), m, k), (*stack, n, k), group_size)
    x, w, bias = tight(x, layout[0] == "n"), tight(w, layout[1] == "t"), integer_bias((*stack, n), "cuda")
    if stack:
        run = functools.partial(gs.grouped_gemm, x, w, x_scale, w_scale, bias=bias, group_sizes=sizes)
        return run, expected_grouped(x, plain(w), x_scale, w_scale, bias=bias, group_sizes=sizes)[0].to(out_dtype)
    if fuses_quantizing(kind):
        return functools.partial(run_fused, x, w, w_scale, bias), expected_gemm(x, w, None, w_scale, bias).to(out_dtype)
    run = functools.partial(gs.gemm, x, w, x_scale, w_scale, bias=bias)
    return run, expected_gemm(x, plain(w), x_scale, w_scale, bias).to(out_dtype)


@gemms("dense", "stacked", "padded", "k_grouped")
def test_operands_that_end_with_their_allocations(instance):
    kind = (instance.groups, instance.dtype, instance.w_dtype, instance.layout, instance.blockwise)
    for shape in [*RAGGED, *[ODD] * (instance.layout == "nt")]:
        run, answer = product(*kind, *shape)
        out = torch.empty_like(answer)
        for keywords in variants(instance)[-2:]:
            run(out=out.zero_(), **keywords)
            assert torch.equal(out, answer), (shape, keywords)
