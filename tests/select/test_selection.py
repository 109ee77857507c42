"""Selection, `explain` and the demo. None of it needs a GPU."""

import random
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from support import BF16, E4M3, operand
from target import TARGET

import gemmsmith as gs
from gemmsmith._core import plan
from gemmsmith._core.device import profile
from gemmsmith._core.query import Query
from gemmsmith._select.choose import choose
from gemmsmith._select.rank import legal_choices

H100 = profile("h100")
KINDS = sorted({kind for each in H100.instances if each.family == "wgmma" for kind in each.kinds()})


def dense(m, n, k, **more):
    return Query("dense", 1, m, n, k, "e4m3", "e4m3", **more)


@pytest.mark.parametrize("axes", KINDS, ids=lambda axes: "-".join(map(str, axes)))
def test_every_kind_serves_any_shape_and_option(axes):
    groups, dtype, w_dtype, layout, blockwise, activation, gated, gather, gather_w, epilogue = axes
    for _ in range(25):
        m, n, k = (round(2 ** random.uniform(0, 22)) for _ in range(3))
        count = 1 if groups == "dense" else random.choice([1, 7, 4096])
        fast, sms = random.random() < 0.5, None if activation != "none" else random.choice([None, 1, 3, 120, 999])
        tma_store = gather or k % 2  # an expert's first GEMM writes to padded scratch
        query = Query(
            groups, count, m, n, random.choice([0, k]), dtype, w_dtype, layout, fast, tma_store, sms, activation, gated
        )
        choice = choose(query._replace(blockwise=blockwise, gather=gather, gather_w=gather_w, epilogue=epilogue), H100)
        assert list(choice.instance.kinds()) == [axes] and 0 < choice.micros < float("inf")
        assert fast or choice.instance.is_accurate


def test_an_experts_first_gemm_refuses_a_result_that_tma_cannot_store():
    query = Query("stacked", 8, 300, 512, 512, "bf16", "bf16", activation="silu", gated=True, gather=True)
    name = choose(query, H100).instance.name
    with pytest.raises(ValueError, match="TMA can store"):
        choose(query._replace(tma_store=False), H100, name)


def test_a_narrow_layer_has_an_instance_for_every_m():
    assert all(legal_choices(dense(m, 32, 4096), H100) for m in range(1, 301))


def test_only_instances_that_fit_the_card_are_considered():
    small = replace(H100, shared_bytes=101376)
    assert max(choice.instance.shared_bytes for choice in legal_choices(dense(16, 4096, 4096), H100)) > 101376
    for m in (1, 16, 300, 4096):
        assert 0 < max(choice.instance.shared_bytes for choice in legal_choices(dense(m, 4096, 4096), small)) <= 101376
    with pytest.raises(ValueError, match="shared memory"):
        choose(dense(4096, 4096, 4096), small, gs.explain(4096, 4096, 4096, device="h100").instance)


@pytest.mark.parametrize(("n", "k"), [(7168, 8192), (4096, 4096), (1280, 8192)])
@pytest.mark.parametrize("m", [128, 8192])
def test_one_more_row_is_predicted_to_cost_little(m, n, k):
    before, after = (choose(dense(rows, n, k), H100).micros for rows in (m, m + 1))
    assert after < 1.2 * before


def test_tiles_are_chosen_to_fill_the_waves():
    """Tiles 128 wide would leave a seventh of the SMs idle."""
    tile = choose(dense(512, 7168, 8192), H100).instance.tile
    tiles = -(-512 // tile[0]) * -(-7168 // tile[1])
    assert tiles / (-(-tiles // 132) * 132) > 0.95


def test_a_very_long_sum_is_always_promoted():
    assert not choose(dense(4096, 4096, 8192), H100).instance.is_accurate
    assert choose(dense(4096, 4096, 65536), H100).instance.is_accurate


def test_explain_shows_the_choice_and_its_rivals():
    explanation = gs.explain(2048, 7168, 8192, device="h100")
    heading, _, _, chosen, *rivals = str(explanation).splitlines()
    assert "2048 x 7168 x 8192" in heading and "132 SMs" in heading
    assert chosen.split()[:2] == ["*", explanation.instance]
    times = [float(chosen.split()[2]), *(float(line.split()[1]) for line in rivals)]
    assert len(times) > 3 and times == sorted(times)
    assert gs.explain(1, 7168, 8192, device="h100").instance.endswith("direct")
    assert "_stacked_bf16_" in gs.explain(512, 1024, 1024, groups=8, dtype=BF16, device="h100").instance


@pytest.mark.parametrize(
    ("changes", "error", "name"),
    [
        ({"m": -1}, ValueError, "m"),
        ({"n": 2.5}, TypeError, "n"),
        ({"groups": 0}, ValueError, "groups"),
        ({"dtype": torch.float32}, TypeError, "dtype"),
        ({"device": "tpu"}, ValueError, "h100"),
    ],
)
def test_explain_refuses_bad_arguments(changes, error, name):
    with pytest.raises(error, match=rf"\b{name}\b"):
        gs.explain(**{"m": 8, "n": 8, "k": 8} | changes)


@pytest.mark.parametrize(
    ("name", "keywords", "reason"),
    [
        ("sm90_dense_e4m3_nt_t128x128x128_pingpong", {"fast_accum": False}, "promote"),
        ("sm90_dense_bf16_nt_t128x128x64_pingpong", {}, "bf16"),
        ("sm90_dense_e4m3_nt_t8x16x128_direct", {"max_sms": 100}, "max_sms"),
        ("sm90_dense_e4m3_nt_t8x16x128_direct/17", {}, "1 to 16"),
        ("sm90_quantize_bf16_e4m3_p4_aligned", {}, "no GEMM"),
    ],
)
def test_an_unsuitable_instance_is_refused_with_the_reason(device, name, keywords, reason):
    if device == "cuda" and (TARGET.arch, TARGET.shared_bytes) != (H100.arch, H100.shared_bytes):
        pytest.skip("the instances are Hopper's")
    x, w = (operand((8, 128), E4M3, device)[0] for _ in range(2))
    with pytest.raises(ValueError, match=reason):
        gs.gemm(x, w, instance=name, **keywords)
    with pytest.raises(ValueError, match=reason):
        gs.gemm(x[:0], w, instance=name, **keywords)


def test_remembered_plans_are_bounded(monkeypatch):
    monkeypatch.setattr(plan, "MAX_PLANS", 5)
    for rows in range(1, 20):
        assert gs.quantize_rowwise(torch.ones(rows, 9))[1].shape == (rows,)
        assert len(plan._plans) <= 5


@pytest.mark.slow
def test_the_demo_runs_and_says_what_it_did(tmp_path):
    text = subprocess.run(
        [sys.executable, "-m", "gemmsmith", "demo"], cwd=tmp_path, check=True, capture_output=True, text=True
    ).stdout
    assert text.count("_dense_e4m3") == 16
    assert ("no kernel ran" in text) != torch.cuda.is_available()
    assert ("torch µs" in text) == torch.cuda.is_available()
