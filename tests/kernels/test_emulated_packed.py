"""The weight-only formats under the wave64 emulation.

Instances that differ only in their types share all but their codec. So each tile takes two of the ten pairs of a format
and a type of x, in turn.
"""

import functools
import itertools
from unittest import mock

import pytest
import torch
from moe_support import HALF_ERROR, expected_layer, routed_tokens
from packed_support import FP4_GROUPS, GROUP_SIZES, every_fp4_value, packed
from support import (
    BF16,
    F16,
    F32,
    assert_exact,
    counts,
    expected_grouped,
    integer_bias,
    integers,
    label,
    relative_error,
)

import gemmsmith as gs
from gemmsmith._core.manifest import shipped
from gemmsmith._core.vocabulary import DTYPES
from gemmsmith._families.gemm import GemmInstance
from gemmsmith._formats.weights import WEIGHT_ONLY
from gemmsmith._ops.moe import experts_plan, sorted_path
from native.wave64 import ARCHS

FORMATS = {name: each.short_name for name, each in WEIGHT_ONLY.items()}


def sampled(gated):
    tiles = {}
    for each in shipped().instances.values():
        if (
            isinstance(each, GemmInstance)
            and "gfx942" in each.archs
            and each.w_dtype in FORMATS
            and each.gated == gated
        ):
            tiles.setdefault((each.family, each.groups, tuple(each.tile)), []).append(each)
    turn = itertools.count(0, 3)
    chosen = [alike[next(turn) % len(alike)] for alike in tiles.values() for _ in range(2)]
    cases = [pytest.param(each, arch, id=each.name) for each, arch in zip(chosen, itertools.cycle(ARCHS))]
    return pytest.mark.parametrize(("instance", "arch"), cases)


@sampled(gated=False)
def test_products_are_exact_on_whole_numbers(emulate, instance, arch):
    format, dtype, rows = FORMATS[instance.w_dtype], DTYPES[instance.dtype], instance.tile[0] + 5
    n, k, sizes = instance.tile[1] + 13, 256 + (8 if instance.family == "direct" else 19), counts([0, rows - 2], "cpu")
    for group_size in [None] if format in FP4_GROUPS else GROUP_SIZES[:3]:
        x = integers((2, rows, k) if instance.groups == "padded" else (rows, k), dtype, "cpu")[0]
        w = packed((n, k) if instance.groups == "dense" else (2, n, k), format, dtype, "cpu", group_size, whole=True)
        bias = integer_bias(w.shape[:-1], "cpu")
        keywords = {"bias": bias, "out_dtype": F32, "instance": instance.name}
        if instance.groups == "dense":
            with emulate(arch):
                y = gs.gemm(x, w, **keywords)
            assert_exact(y, x.double() @ w.expected.double().T + bias)
        else:
            with emulate(arch):
                y = gs.grouped_gemm(x, w, group_sizes=sizes, **keywords)
            assert_exact(y, expected_grouped(x, w.expected, None, None, group_sizes=sizes, bias=bias)[0])


@pytest.mark.parametrize("format", FP4_GROUPS)
@pytest.mark.parametrize("dtype", [BF16, F16], ids=label)
def test_every_fp4_code_is_exact_under_every_scale(emulate, format, dtype):
    """On an MI200, whose matrix instruction would read the least weights as zero."""
    w, answer = every_fp4_value(format, dtype, "cpu", k=160)
    with emulate("gfx90a"):
        name = f"cdna_dense_{label(dtype)}_{format}_nt_t16x16x128_direct/2".replace("float", "f")
        y = gs.gemm(torch.eye(160, dtype=dtype), w, out_dtype=F32, instance=name)
    torch.testing.assert_close(y, answer, rtol=0, atol=0, equal_nan=True)


def check_layer(emulated, path, format, dtype, tokens):
    shapes = {"gate_up": (3, 2 * 72, 272), "down": (3, 272, 72)}
    stored = {name: packed(shape, format, dtype, "cpu", 32, gain=shape[2] ** -0.5) for name, shape in shapes.items()}
    options = {f"{name}_bias": torch.randn(shape[:2]).to(dtype) for name, shape in shapes.items()}
    options |= {"activation": "swiglu_clamped", "interleaved": True}
    inputs = routed_tokens(tokens, 272, 3, 2, "cpu", dtype)
    with emulated, mock.patch.object(experts_plan, "_path", lambda *_: path):
        y = gs.moe.experts(*inputs, **stored, **options)
    answer = expected_layer(*inputs, **{name: each.expected for name, each in stored.items()}, **options)
    assert relative_error(y, answer) < HALF_ERROR


@sampled(gated=True)
def test_layer_with_each_first_gemm(emulate, instance, arch):
    named = mock.Mock(wraps=functools.partial(sorted_path.first_gemm, instance=instance.name))
    with mock.patch.object(sorted_path, "first_gemm", named):
        check_layer(emulate(arch), "sorted", FORMATS[instance.w_dtype], DTYPES[instance.dtype], 30)
    named.assert_called_once()


@pytest.mark.parametrize(
    ("format", "dtype", "arch"),
    list(zip(FORMATS.values(), itertools.cycle([BF16, F16]), itertools.cycle(ARCHS))),
    ids=label,
)
def test_decode_layer(emulate, format, dtype, arch):
    check_layer(emulate(arch), "decode", format, dtype, 3)
