"""The cost model against recorded times, and the tools that record and fit it. None of it needs a GPU."""

import itertools
import random
import statistics

import numpy as np
import pytest

from benchmarks import fit, steps
from benchmarks.selector import calls, gaps, records, regret, shapes
from gemmsmith._core.device import card, profile
from gemmsmith._core.profiles import PROFILES, profile_key
from gemmsmith._core.query import Query
from gemmsmith._families import direct_cost
from gemmsmith._families.gemm import GemmInstance
from gemmsmith._select import choose, hopper_cost, rank
from gemmsmith._select.legal import by_kind, has_kind, objection
from gemmsmith._select.tiling import Candidates

H100 = profile("h100")
LAYER = Query("dense", 1, 300, 4096, 4096, "e4m3", "e4m3")
A, B, C = (f"sm90_dense_e4m3_nt_t{tile}x128_cooperative/1" for tile in ("64x64", "64x128", "128x64"))


@pytest.fixture(scope="module")
def sweeps():
    return records.read(records.stored())


def written(path, *races):
    path.write_text("".join(records.Row(*race).line() for race in races))
    return path


@pytest.mark.slow
def test_the_shipped_calibration_chooses_well_on_every_kind(sweeps):
    losses = {}
    for each in regret.regrets(sweeps):
        losses.setdefault((each.card, regret.kind_name(each.query)), []).append(each.loss)
    assert len(losses) >= 12
    assert max(map(statistics.mean, losses.values())) < 0.03


def test_the_calibration_names_only_instances_that_ship():
    names = {each.calibration_name for each in H100.instances if isinstance(each, GemmInstance)}
    assert not set(hopper_cost.calibration()["instances"]) - names, "run `python -m benchmarks.fit`"
    assert not set(direct_cost.RESIDENT_WARPS) - names


@pytest.mark.slow
def test_a_short_fit_chooses_well_on_layers_left_out(sweeps):
    """Among so many noisy times the very worst choice is a matter of luck, so a quantile stands for it."""
    losses = [each.loss for each in fit.held_out(sweeps, fold=1, steps=800)]
    assert len(losses) > 1000
    assert statistics.mean(losses) < 0.015
    assert np.quantile(losses, 0.99) < 0.12


@pytest.mark.slow
def test_the_layers_of_the_steps_are_outside_the_fit(sweeps):
    assert not {(each.n, each.k) for each in steps.LAYERS} & {
        (each.n, each.k) for own in sweeps.values() for each in own
    }


def test_no_recorded_step_of_one_row_costs_much_more_than_it_costs_the_best():
    excesses = steps.excesses("h100", records.read([records.STEPS])["h100"])
    assert len(excesses) > 100
    assert max(excesses.values()) < 0.15


@pytest.mark.slow
@pytest.mark.parametrize("layer", steps.LAYERS, ids=lambda layer: f"{layer.n}x{layer.k}")
def test_the_model_has_no_cliff_that_would_make_a_choice_jump(layer):
    """A row more never helps a kernel much, so a prediction that falls is a fault of the model."""
    for m in steps.STEPS:
        before, after = (rank.fastest(layer._replace(m=rows), H100).micros for rows in (m, m + 1))
        assert after > 0.93 * before, m


def test_a_step_is_blamed_only_for_what_the_best_instance_does_not_pay(monkeypatch):
    monkeypatch.setattr(regret, "regrets", lambda own: [regret.Regret("", query, A, B, 0, False) for query in own[""]])
    times = [{A: 10, B: 10}, {A: 15, B: 12}, {A: 15, B: 9}]
    found = steps.excesses("", {LAYER._replace(m=m): each for m, each in enumerate(times, 7)})
    assert {query.m: excess for query, excess in found.items()} == pytest.approx({7: 0.25, 8: 0})


@pytest.mark.parametrize("name", PROFILES)
def test_predicting_all_instances_at_once_equals_predicting_each(name):
    device = profile(name)
    for kind in shapes.KINDS:
        query = next(shapes.queries(kind))._replace(fast_accum=random.random() < 0.5, max_sms=random.choice([None, 50]))
        choices = rank.legal_choices(query, device)
        legal = {each for each in by_kind(device).get(query.kind, ()) if not objection(each, query, device)}
        assert {each.instance for each in choices} == legal
        assert rank.fastest(query, device) == (choices[0] if legal else None)
        for instance, splits, micros in choices[:2]:
            assert rank.choice_of(instance, splits, query, device).micros == pytest.approx(micros, rel=1e-3)


def test_k_is_shared_only_among_clusters_that_run_at_once_and_have_work():
    instance = H100.manifest.instances["sm90_dense_e4m3_nt_t64x64x128_split_k"]
    for tiles, k, sizes in (
        (4, 8192, {6, 7, 8}),
        (22, 8192, {3, 4, 5}),
        (4, 300, {2, 3}),
        (67, 8192, {1}),
        (4, 0, {1}),
    ):
        query = LAYER._replace(m=64, n=64 * tiles, k=k)
        assert {each.splits for each in rank.choices_of(instance, query, H100)} == sizes


@pytest.mark.parametrize(("groups", "m"), [(8, 5000), (64, 4000), (64, 9000), (256, 700), (128, 16)])
def test_expected_strips_are_those_of_random_routing(monkeypatch, groups, m):
    monkeypatch.setattr(calls, "PLACE", "cpu")
    instance = H100.manifest.instances["sm90_stacked_e4m3_nt_t128x128x128_pingpong_swapped"]
    tiling = Candidates([(instance, 1)], H100, None).tiling(LAYER._replace(groups="stacked", group_count=groups, m=m))
    drawn = statistics.mean(float((calls._sizes(m, groups) / 128).ceil().sum()) for _ in range(50))
    assert tiling.strips[0] == pytest.approx(drawn, rel=0.05)


def test_the_model_bounds_strips_as_the_launch_does():
    for kind in ("dense", "grouped", "padded", "wgrad"):
        for query in itertools.islice(shapes.queries(kind), 20):
            candidates, _ = regret.candidates_of_kind(query.kind)
            launched = [query.most_strips(int(rows)) for rows in candidates.tile_m * candidates.cluster_m]
            assert candidates.tiling(query).most_strips.tolist() == launched


def test_what_selection_remembers_is_bounded():
    memos = [each for module in (rank, choose) for each in vars(module).values() if hasattr(each, "cache_info")]
    assert all(each.cache_info().maxsize for each in memos if each is not by_kind)  # which has an entry for each GPU
    most = rank._model_of_kind.cache_info().maxsize
    for sms in range(1, most + 10):
        assert rank.fastest(LAYER._replace(dtype="e5m2", max_sms=sms), H100)
    assert rank._model_of_kind.cache_info().currsize == most


@pytest.mark.parametrize("kind", shapes.KINDS)
def test_the_sweep_makes_the_calls_that_its_queries_describe(monkeypatch, kind):
    """On the CPU too, a call refuses an instance of another kind. An expert's first GEMM has no form there."""
    monkeypatch.setattr(calls, "PLACE", "cpu")
    monkeypatch.setattr(calls, "POOL_BYTES", 2**20)
    for pool in ("pool", "_ones", "_results"):
        monkeypatch.setattr(calls, pool, getattr(calls, pool).__wrapped__)
    for drawn in itertools.islice(shapes.queries(kind), 6):
        query = drawn._replace(m=16, n=64, k=256, group_count=min(drawn.group_count, 3))
        assert has_kind(query, H100)
        first, _ = calls.calls(query, 2)
        if query.activation == "none":
            assert first(instance=choose.name_of(rank.fastest(query, H100))).shape[-2:] == (16, 64)


def test_races_of_one_shape_are_scaled_to_each_other_and_give_medians(tmp_path):
    path = written(
        tmp_path / "new", (LAYER, {A: 10, B: 20, "gone/1": 1}), (LAYER, {A: 20, C: 30}), (LAYER, {A: 9, B: 72})
    )
    assert records.read([path]) == {"h100": {LAYER: pytest.approx({A: 10, B: 800**0.5, C: 15})}}


def test_merging_drops_only_stale_times_and_adds_a_race_once(tmp_path):
    stored = tmp_path / "sweep.jsonl.gz"
    records.merge(stored, [records.Row(LAYER, {A: 10, B: 20})])
    new = records.Row(LAYER, {A: 11, B: 5.5})
    records.merge(stored, [new], stale="t64x128")
    records.merge(stored, [new])
    assert list(records.rows([stored])) == [records.Row(LAYER, {A: 10}), records.Row(LAYER, {A: 11, B: 5.5})]


def test_of_two_equal_instances_only_one_is_spare():
    sweep = {LAYER: {A: 10, B: 10.1, C: 20}, LAYER._replace(m=9): {A: 10.2, B: 10, C: 12}, LAYER._replace(m=5): {C: 5}}
    assert [line.split()[-1] + "/1" for line in gaps.spare_instances(sweep).splitlines()[2:]] == [A]


def test_a_missing_tile_is_found_where_the_catalog_has_only_wide_ones():
    queries = {Query("padded", 2, 8, 128, k, "bf16", "bf16", "nn"): {} for k in (8192, 16384)}
    assert "_split_k" in gaps.missing_tiles(queries).splitlines()[2]


def test_each_cards_races_stay_apart(tmp_path):
    path = written(
        tmp_path / "new", (LAYER, {A: 10}), (LAYER, {A: 7}, "NVIDIA H200"), (LAYER, {A: 16}, "NVIDIA H100 PCIe")
    )
    found = {key: round(sweep[LAYER][A]) for key, sweep in records.read([path]).items()}
    assert found == {"h100": 10, "h200": 7, "h100pcie": 16}


def test_times_follow_the_cards_bandwidth_and_its_sms():
    def slowdown(query, key):
        return rank.fastest(query, profile(key)).micros / rank.fastest(query, H100).micros

    streaming, multiplying = LAYER._replace(m=8, n=16384, k=16384), LAYER._replace(m=8192, n=16384)
    for key in ("h200", "h100pcie"):
        assert slowdown(streaming, key) == pytest.approx(H100.terabytes / profile(key).terabytes, rel=0.12)
    assert slowdown(multiplying, "h200") == pytest.approx(1, rel=0.1)
    assert slowdown(multiplying, "h100pcie") > 1.1


@pytest.mark.gpu
def test_a_card_tells_the_bandwidth_of_its_profile():
    own = card(0)
    like = PROFILES.get(profile_key(own.name))
    if not like or (like.arch, like.sms) != (own.arch, own.sms) or "NVL" in own.name:
        pytest.skip("no profile describes this card")
    assert own.terabytes == pytest.approx(like.terabytes, rel=0.03)
