"""Runs every quantizing instance of the manifest against the documented formula, between guard bands."""

import pytest
import torch
from instance_support import DTYPES, instances
from support import (
    F32,
    assert_same_bits,
    expected_blocks,
    expected_quantized,
    guarded,
)

from gemmsmith._core.plan import call
from gemmsmith._ops.quantize import blockwise, rowwise

pytestmark = pytest.mark.gpu


@instances(lambda each: each.family == "rows" and each.source == "quantize" and each.blockwise)
def test_quantized_blocks_equal_the_reference(instance):
    for rows, width in ((301, 136), (3, 8 * instance.packs * instance.threads + 1040)):
        x = torch.randn(rows, width + 3 * (not instance.aligned)).mul(2).exp().to(DTYPES[instance.dtype]).cuda()
        expected = expected_blocks(x, 1)
        outs, checks = zip(*(guarded(each.shape, each.dtype, "cuda", pad=8) for each in expected), strict=True)
        call(blockwise.plan, (x, *outs), (1, 1 / 512, instance.name))
        for actual, wanted, check_guards in zip(outs, expected, checks, strict=True):
            assert_same_bits(actual, wanted)
            check_guards()


@instances(lambda each: each.family == "rows" and each.source == "quantize" and not each.blockwise)
def test_quantized_bytes_equal_the_reference(instance):
    dtype, narrow = DTYPES[instance.dtype], DTYPES[instance.out_dtype]
    held = 8 * instance.packs * instance.threads
    for rows, width, limit in ((301, 136, None), (67, 4104, 2.5), (3, held + 1040, None)):
        width += 0 if instance.aligned else 3
        x = (torch.randn(rows, width) * torch.randn(rows, 1).mul(3).exp().clamp(max=1e3)).to(dtype)
        x[0, :4] = torch.tensor([0.0, -0.0, 1e-7, -1e-7])
        x[1, -1], x[2, 5] = torch.inf, torch.nan if rows > 3 else 1
        (q, check_q), (scale, check_scale) = guarded(x.shape, narrow, "cuda", pad=8), guarded((rows,), F32, "cuda")
        call(rowwise.plan, (x.cuda(), None, None, q, scale), (None, limit, 1 / 512, instance.name))
        for actual, expected in zip((q, scale), expected_quantized(x.cuda(), narrow, limit or torch.inf), strict=True):
            assert_same_bits(actual, expected)
        check_q()
        check_scale()
