"""Profiles, selection on the GPUs that are not at hand, and how a card finds its kernels. None of it needs a GPU."""

import json
import random
from types import SimpleNamespace

import pytest
import torch
from support import BF16, E4M3, assert_same_bits, dequantize, operand

import gemmsmith as gs
from codegen.platforms import PLATFORMS
from gemmsmith._core import device
from gemmsmith._core.device import profile
from gemmsmith._core.manifest import shipped
from gemmsmith._core.profiles import PROFILES
from gemmsmith._core.query import Query
from gemmsmith._core.vocabulary import PACKED
from gemmsmith._select.choose import choose
from gemmsmith._select.rank import legal_choices

FNUZ = torch.float8_e4m3fnuz
OTHERS = [name for name, each in PROFILES.items() if each.arch != "sm_90a"]


def test_profiles_and_the_generator_agree_on_the_limits():
    limits = {arch: limit for platform in PLATFORMS.values() for arch, limit in platform.archs.items()}
    assert {(each.arch, each.shared_bytes) for each in PROFILES.values()} == set(limits.items())


@pytest.mark.parametrize("name", PROFILES)
def test_explain_answers_for_every_profile(name):
    for m, keywords in ((1, {}), (4096, {}), (4096, {"groups": 8, "dtype": BF16})):
        explanation = gs.explain(m, 4096, 4096, device=name, **keywords)
        instance = shipped().instances[explanation.instance]
        assert PROFILES[name].arch in instance.archs and instance.shared_bytes <= PROFILES[name].shared_bytes
        assert f"{PROFILES[name].sms} SMs" in str(explanation)
        assert instance.tile[0] <= 32 if m == 1 else instance.tile[0] >= 64


@pytest.mark.parametrize("name", OTHERS)
def test_every_gpu_serves_all_that_hopper_does(name):
    """Plain 8-bit weights beside 16-bit x are only a short cut, which `linear` can spare. So are the fused
    kernels of training, and training in FP8 is refused by name."""
    for kind in sorted({kind for each in profile("h100").instances if each.family == "wgmma" for kind in each.kinds()}):
        groups, dtype, w_dtype, layout, blockwise, activation, gated, gather, _, epilogue = kind
        if dtype in ("bf16", "f16") and w_dtype not in (dtype, *PACKED):
            continue
        if epilogue != "store" or (groups == "k_grouped" and (gather or blockwise)):
            continue
        for _ in range(3):
            m, n, k = (round(2 ** random.uniform(0, 22)) for _ in range(3))
            count, sms = 1 if groups == "dense" else random.choice([1, 7, 4096]), random.choice([None, 1, 999])
            query = Query(
                groups, count, m, n, random.choice([0, k]), dtype, w_dtype, layout, False, False, sms, activation, gated
            )._replace(blockwise=blockwise, gather=gather)
            choice = choose(query, profile(name))
            assert 0 < choice.micros < float("inf") and choice.instance.is_accurate


def test_an_a10_is_offered_only_what_fits():
    query = Query("dense", 1, 4096, 4096, 4096, "bf16", "bf16")
    a100, a10 = (
        max(each.instance.shared_bytes for each in legal_choices(query, profile(name))) for name in ("a100", "a10")
    )
    assert a10 <= 101376 < a100


@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        (1024, 7168, 8192),
        (2048, 7168, 8192),
        (4096, 7168, 8192),
        (1024, 8192, 3584),
        (1000, 7168, 8192),
        (1000, 8192, 3584),
    ],
)
def test_an_mi300x_fills_its_compute_units_with_large_tiles(m, n, k):
    rows, cols = shipped().instances[gs.explain(m, n, k, device="mi300x").instance].tile
    tiles = -(-m // rows) * -(-n // cols)
    assert rows * cols >= 256 * 96
    assert tiles / (-(-tiles // 304) * 304) >= 0.8


@pytest.fixture
def card_with(monkeypatch, tmp_path):
    """A made-up card with 100 SMs, and a library that was built for some architectures."""

    def make(own, built, **held):
        amd = own.startswith("gfx")
        entry = {"family": "sort", "step": "count", "params": "", "threads": 32, "shared_bytes": 0}
        entries = [entry | {"name": arch, "archs": [arch]} for arch in built]
        text = json.dumps({"version": 1, "enums": {}, "structs": {}, "instances": entries})
        properties = SimpleNamespace(name="Card", multi_processor_count=100, gcnArchName=f"{own}:xnack-")
        if not amd:
            vars(properties).update(major=int(own[3:-1]), minor=int(own[-1]), shared_memory_per_block_optin=123456)
        for arch in built:
            (tmp_path / f"libgemmsmith_{'hip' if arch.startswith('gfx') else 'cuda'}.so").touch()
        monkeypatch.setattr(torch.version, "hip", "7.0" if amd else None)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
        monkeypatch.setattr(device, "PACKAGE", tmp_path)
        monkeypatch.setattr(device, "held", held)
        monkeypatch.setattr(device, "library", lambda: SimpleNamespace(manifest=lambda: text))
        return device.card.__wrapped__(0)

    return make


@pytest.mark.parametrize(
    ("own", "built", "runs"),
    [
        ("sm_89", ["sm_80", "sm_86", "sm_89", "sm_90a"], "sm_89"),
        ("sm_89", ["sm_80", "sm_86"], "sm_86"),
        ("sm_103", ["sm_100", "sm_120"], "sm_100"),
        ("sm_90", ["sm_80", "sm_80@sm_90"], "sm_80@sm_90"),
        ("gfx942", ["gfx90a", "gfx942", "gfx950"], "gfx942"),
    ],
)
def test_a_card_runs_the_nearest_build_with_its_own_limits(card_with, own, built, runs):
    card = card_with(own, built)
    assert (card.arch, card.sms, card.shared_bytes) == (runs, 100, 65536 if card.is_amd else 123456)
    assert not card.starts_early


@pytest.mark.parametrize(
    ("own", "built", "advice"),
    [
        ("sm_86", ["sm_89"], "GEMMSMITH_ARCHS=sm_86"),
        ("sm_90", ["sm_80"], "GEMMSMITH_ARCHS=sm_90a"),
        ("sm_121", ["sm_100"], "GEMMSMITH_ARCHS=sm_120"),
        ("gfx950", ["sm_90a"], "GEMMSMITH_ARCHS=gfx950"),
        ("sm_75", ["sm_80"], "supports only gfx90a"),
        ("sm_87", ["sm_80", "sm_86"], r"no kernels for Card \(sm_87\): no build has any"),
        ("sm_101", ["sm_100"], r"no kernels for Card \(sm_101\): no build has any"),
        ("gfx1100", ["gfx942"], "supports only gfx90a"),
    ],
)
def test_a_card_without_kernels_is_told_which_build_has_them(card_with, own, built, advice):
    with pytest.raises(RuntimeError, match=advice):
        card_with(own, built)


def test_selection_can_be_held_to_a_stand_in_and_a_limit(card_with):
    card = card_with("sm_90", ["sm_90a", "sm_80@sm_90"], arch="sm_80@sm_90", shared_bytes=101376)
    assert (card.arch, card.shared_bytes) == ("sm_80@sm_90", 101376)
    with pytest.raises(ValueError, match="runs sm_90a on Card, not sm_80@sm_90"):
        card_with("sm_90", ["sm_90a"], arch="sm_80@sm_90")


@pytest.mark.parametrize("scale", [None, torch.tensor(60000.0).half(), torch.arange(1.0, 17)[:, None].bfloat16()])
def test_converting_to_fnuz_keeps_every_value(scale):
    codes = torch.arange(256, dtype=torch.uint8).view(16, 16)
    w = codes.clone().view(E4M3)
    converted, new_scale = gs.fp8.convert(w, scale, dtype=FNUZ)
    assert converted.dtype == FNUZ and torch.equal(w.view(torch.uint8), codes)
    torch.testing.assert_close(dequantize(converted, new_scale), dequantize(w, scale), rtol=0, atol=0, equal_nan=True)


def test_converted_weights_give_the_same_product():
    (x, x_scale), (w, w_scale) = operand((5, 64), E4M3, "cpu"), operand((7, 64), E4M3, "cpu")
    (x2, x_scale2), (w2, w_scale2) = gs.fp8.convert(x, x_scale, dtype=FNUZ), gs.fp8.convert(w, w_scale, dtype=FNUZ)
    assert_same_bits(gs.gemm(x2, w2, x_scale2, w_scale2), gs.gemm(x, w, x_scale, w_scale))


def test_weights_that_have_the_format_are_left_alone():
    w, scale = operand((4, 4), E4M3, "cpu")
    assert all(a is b for a, b in zip(gs.fp8.convert(w, scale), (w, scale), strict=True))


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"w": torch.ones(2)}, "w"),
        ({"w": None}, "w"),
        ({"w": torch.ones(2).to(FNUZ), "dtype": E4M3}, "w"),
        ({"scale": 2.0}, "scale"),
        ({"dtype": BF16}, "dtype"),
    ],
)
def test_convert_refuses_bad_arguments(changes, name):
    with pytest.raises(TypeError, match=rf"^{name}\b"):
        gs.fp8.convert(**{"w": torch.ones(2).to(E4M3), "dtype": FNUZ} | changes)
