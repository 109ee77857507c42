"""Int8 and block scales under the wave64 emulation. test_emulated.py runs each of their plain GEMMs."""

import functools
import itertools
from unittest import mock

import pytest
import torch
from moe_support import FP8_ERROR, HALF_ERROR, expected_layer, routed_tokens
from packed_support import I8
from support import (
    BF16,
    F16,
    F32,
    assert_exact,
    assert_same_bits,
    block_scales,
    counts,
    dequantize,
    expected_quantized,
    relative_error,
)

import gemmsmith as gs
from gemmsmith._core.manifest import shipped
from gemmsmith._families.gemm import GemmInstance
from gemmsmith._ops.moe import experts_plan, sorted_path
from native.wave64 import ARCHS

INT8_ERROR = 0.025  # relative, of a layer whose inputs are rounded to int8 twice


@pytest.mark.parametrize(
    "name", ["cdna_dense_i8_nt_t16x16x128_direct/4", "cdna_dense_i8_nt_t32x32x512_w1x1x4_s2"], ids=["direct", "tiled"]
)
def test_int8_sums_are_exact_across_waves(emulate, name):
    """Each wave's part is too large for float32, and the parts cancel."""
    x, w = (torch.randint(100, 128, (rows, 8192), dtype=I8) for rows in (3, 5))
    w.view(5, -1, 4, 128)[:, :, 2:].neg_()  # four waves take 128 elements in turn
    with emulate("gfx942"):
        y = gs.gemm(x, w, out_dtype=F32, instance=name)
    assert_exact(y, x.double() @ w.double().T)


@pytest.mark.parametrize(("arch", "dtype", "width"), [("gfx90a", BF16, 1048), ("gfx942", F16, 131)])
def test_int8_bytes_equal_the_formula(emulate, arch, dtype, width):
    x = (torch.randn(9, width) * torch.randn(9, 1).mul(3).exp().clamp(max=1e3)).to(dtype)
    x[0] = 0
    x[0, :6] = torch.tensor([127, 0.5, 1.5, -2.5, -126.5, -0.0])  # ties, as the scale is one
    x[1, -1], x[2, 5], x[3] = torch.inf, torch.nan, 0
    for limit in (None, 2.5):
        with emulate(arch):
            result = gs.quantize_rowwise(x, dtype=I8, scale_ub=limit)
        for actual, expected in zip(result, expected_quantized(x, I8, limit or torch.inf), strict=True):
            assert_same_bits(actual, expected)


def in_blocks(values, rows, dtype):
    """The formula of the rowwise quantizer, for each block of `rows` x 128."""
    q, scale = torch.empty(values.shape, dtype=dtype), block_scales(values, rows)
    for *matrix, band, block in itertools.product(*map(range, scale.shape)):
        part = (*matrix, slice(rows * band, rows * (band + 1)), slice(128 * block, 128 * (block + 1)))
        codes, scale[(*matrix, band, block)] = expected_quantized(values[part].flatten(), dtype)
        q[part] = codes.view(values[part].shape)
    return q, scale


@pytest.mark.parametrize(
    ("arch", "shape", "rows"),
    [("gfx942", (5, 1160), 1), ("gfx90a", (5, 259), 1), ("gfx942", (2, 131, 140), 128)],
    ids=["aligned", "strided", "weights"],
)
def test_blockwise_bytes_equal_the_formula(emulate, arch, shape, rows):
    x = (torch.randn(shape) * torch.randn(shape).mul(2).exp()).to(BF16)
    x[..., 0, :128] = 0
    with emulate(arch) as gpu:
        result = gs.quantize_blockwise(x, block=(rows, 128))
    for actual, expected in zip(result, in_blocks(x, rows, gpu.fp8[0]), strict=True):
        assert_same_bits(actual, expected)


def check_layer(gpu, blockwise, tokens, limit, inner=192, gated=True, **options):
    """Every row or block has a magnitude of its own, so that a wrong scale shows."""
    stored, plain = {}, {}
    for name, shape in (("gate_up", (3, inner * (1 + gated), 272)), ("down", (3, 272, inner))):
        values = torch.randn(shape) / shape[2] ** 0.5
        if blockwise:
            pair = in_blocks(dequantize(values, block_scales(values, 128)).float(), 128, gpu.fp8[0])
        else:
            pair = expected_quantized(values * (0.25 + 2 * torch.rand(*shape[:2], 1)), I8)
        stored[name], stored[f"{name}_scale"], plain[name] = *pair, dequantize(*pair)
    x, ids, weights = routed_tokens(tokens, 272, 3, 2, "cpu")
    x *= torch.randint(-1, 2, (tokens, 1)).exp2()
    y = gs.moe.experts(x, ids, weights, **stored, **options, valid_tokens=counts([tokens - 1], "cpu"))
    assert relative_error(y[:-1], expected_layer(x, ids, weights, **plain, **options)[:-1]) < limit
    assert not y[-1].any()


def taking(path):
    return mock.patch.object(experts_plan, "_path", lambda *_: path)


FIRST_GEMMS = [
    each
    for each in shipped().instances.values()
    if isinstance(each, GemmInstance) and "gfx942" in each.archs
    if each.gated and (each.blockwise or each.dtype == "i8")
]


@pytest.mark.parametrize(
    ("instance", "arch", "interleaved"),
    [
        pytest.param(each, arch, interleaved, id=each.name)
        for each, arch, interleaved in zip(FIRST_GEMMS, itertools.cycle(ARCHS), itertools.cycle([False, True]))
    ],
)
def test_layer_with_each_first_gemm(emulate, instance, arch, interleaved):
    named = mock.Mock(wraps=functools.partial(sorted_path.first_gemm, instance=instance.name))
    with emulate(arch) as gpu, taking("sorted"), mock.patch.object(sorted_path, "first_gemm", named):
        limit = FP8_ERROR if instance.blockwise else INT8_ERROR
        check_layer(gpu, instance.blockwise, 30, limit, interleaved=interleaved)
    named.assert_called_once()


@pytest.mark.parametrize("blockwise", [False, True], ids=["int8", "blocks"])
def test_layer_that_gathers_and_activates_apart(emulate, blockwise):
    with emulate("gfx942") as gpu, taking("sorted"):
        check_layer(gpu, blockwise, 30, FP8_ERROR if blockwise else INT8_ERROR, 144, gated=False, activation="gelu")


@pytest.mark.parametrize("blockwise", [False, True], ids=["int8", "blocks"])
def test_decode_layer(emulate, blockwise):
    with emulate("gfx942") as gpu, taking("decode"):
        check_layer(gpu, blockwise, 3, HALF_ERROR, 144)
