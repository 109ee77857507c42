"""What runs on Hopper when a driver refuses clipped tensor maps."""

import itertools
from dataclasses import replace

import pytest
import torch
from moe_support import FP8_ERROR, HALF_ERROR, expected_layer, expert_weights, routed_tokens
from soak_support import cases
from support import BF16, E4M3, F16, assert_close, assert_exact, counts, expected_gemm, expected_wgrad, integers
from target import TARGET
from tune_support import WEIGHTS

import gemmsmith as gs
from gemmsmith._core import device, plan
from gemmsmith._families import tensor_maps

on_hopper = pytest.mark.skipif(TARGET.arch != device.HOPPER, reason="only Hopper has tensor maps")


def is_documented(dims, strides, element_bytes, **_):
    """The rule of cuTensorMapEncodeTiled: each stride spans the dimension below it."""
    return all(
        above >= size * below
        for size, (below, above) in zip(dims, itertools.pairwise([element_bytes, *strides]), strict=False)
    )


@pytest.mark.slow
@pytest.mark.parametrize("plain", [False, True])
def test_every_operator_has_a_plan_with_documented_maps(request, monkeypatch, plain):
    every_case = cases(list(WEIGHTS), 300, [(256, 256)], torch.device("cpu"))
    gpu, maps = replace(request.getfixturevalue("pretended").device, plain_maps=plain), []

    def finish(builder, *results):
        maps.extend(each for launch in builder.launches for each in launch.maps.values())
        return lambda tensors, _: tensors[0]

    for module in (plan, gs._ops.gemm.launch):
        monkeypatch.setattr(module, "card", lambda _: gpu)
    monkeypatch.setattr(plan.Builder, "finish", finish)
    for case, rows in itertools.product(every_case, (1, 300)):
        if case.name.startswith(("gemm", "stacked", "padded", "linear", "experts", "wgrad")):
            case.call(slice(0, rows))
    assert len(maps) > 100 and all(is_documented(**each) for each in maps) == plain


@pytest.fixture
def refusing(monkeypatch):
    """Clipped maps get a stride that every driver refuses."""
    monkeypatch.setattr(tensor_maps, "WRAP", 2**41)
    plan._hold_plain_maps(False)
    yield
    plan._hold_plain_maps(False)


def dense():
    x, w = (integers((rows, 256), E4M3, "cuda")[0] for rows in (3000, 2048))
    assert_exact(gs.gemm(x, w), expected_gemm(x, w))


def weight_gradient():
    sizes = counts([0, 150, 1, 99], "cuda")
    for dtype in (BF16, F16):
        dy, x = (integers((300, width), dtype, "cuda")[0] for width in (136, 264))
        out = torch.ones(4, 136, 264, device="cuda")
        gs.grouped_gemm_wgrad(dy, x, group_sizes=sizes, out=out, accumulate=True)
        assert_exact(out, 1 + expected_wgrad(dy, x, group_sizes=sizes))


def layers():
    for fp8, top_k in itertools.product((False, True), (1, 2)):
        w, inputs = expert_weights(4, 256, 128, "cuda", fp8=fp8), routed_tokens(900, 256, 4, top_k, "cuda")
        assert_close(gs.moe.experts(*inputs, **w), expected_layer(*inputs, **w), FP8_ERROR if fp8 else HALF_ERROR)


@pytest.mark.gpu
@on_hopper
@pytest.mark.usefixtures("refusing")
@pytest.mark.parametrize("check", [dense, weight_gradient, layers])
def test_a_refused_call_is_repeated_without_them(caplog, check):
    check()
    assert not device.card(0).clips and caplog.text.count("refuses clipped tensor maps") == 1


@pytest.mark.gpu
@on_hopper
@pytest.mark.usefixtures("refusing")
def test_a_refusal_for_another_reason_is_raised_and_changes_nothing(monkeypatch):
    monkeypatch.setattr(tensor_maps, "_plain_strides", lambda _: [2**41, 2**41])
    with pytest.raises(RuntimeError, match="cuTensorMapEncodeTiled"):
        dense()
    assert device.card(0).clips
