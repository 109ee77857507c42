"""The benchmarks' problems, checks and arithmetic, with tiny sizes and a stand-in for CUDA graphs."""

import json
import os
from dataclasses import replace
from functools import partial

import pytest
import torch
from support import require_caching_allocator, require_torchs_grouped_mm

import gemmsmith as gs
from benchmarks import report, timing
from benchmarks.__main__ import main
from benchmarks.cases import Cases, read_tables
from benchmarks.contenders import load, ours, pytorch
from benchmarks.measure import measure, relative_error
from benchmarks.problems import four_bit, grouped
from benchmarks.run import run_suite, warm_suite
from benchmarks.suites import SUITES, Suite, two_steps

TINY = Cases(
    {
        "dense": {"rows": [4, 20], "four_bit_rows": [3], "layers": {"narrow": [64, 256], "wide": [256, 128]}},
        "block": {"rows": [4], "layers": {"tiny": [256, 384]}},
        "moe": {
            "tokens": [2, 20],
            "skewed_tokens": [20],
            "gradient_tokens": [6],
            "padded_tokens": [64],
            "layers": {"tiny": [8, 2, 128, 128]},
        },
        "moe-int4": {"tokens": [2, 20], "layers": {"tiny": [8, 2, 128, 256]}},
        "moe-4-bit": {
            "tokens": [20],
            "like_gpt_oss": ["ragged"],
            "layers": {"tiny": [8, 2, 128, 256], "ragged": [4, 2, 192, 64]},
        },
        "stages": {"tokens": [20], "layers": {"tiny": [8, 2, 128, 64]}},
        "train": {"layers": {"tiny": [40, 8, 2, 64, 32]}},
        "train-dense": {"rows": [40], "layers": {"tiny": [64, 256]}},
        "router": {"tokens": [20], "layers": {"tiny": [8, 2, 128]}},
        "sort": {"tokens": [20], "layers": {"tiny": [8, 2, 128, 64]}},
        "quantize": {"rows": [4, 20], "widths": [256]},
    },
    device="cpu",
    cold_bytes=100_000,
)


def first_problem(suite, cases=TINY):
    return next(SUITES[suite].problems(cases))


# Problems


@pytest.mark.parametrize("suite", SUITES)
def test_gemmsmith_solves_every_problem(suite):
    problems = list(SUITES[suite].problems(TINY))
    assert problems
    for problem in problems:
        for inputs in [*problem.inputs, *problem.hard_inputs]:
            assert relative_error(SUITES[suite].ours(inputs)(), problem.solve(inputs)) < problem.tolerance


@pytest.mark.parametrize("suite", ["dense-bf16", "grouped-bf16", "grouped-dgrad", "grouped-wgrad", "train"])
def test_torch_solves_the_16_bit_problems(suite):
    require_torchs_grouped_mm("cpu")
    for problem in SUITES[suite].problems(TINY):
        inputs = problem.inputs[0]
        assert relative_error(SUITES[suite].peers["torch"](inputs)(), problem.solve(inputs)) < problem.tolerance


def test_padded_problems_have_the_answer_of_their_valid_part():
    for problem in SUITES["padding"].problems(TINY):
        inputs = problem.inputs[0]
        assert len(inputs.padded[0]) == 8 * len(inputs.exact[0])
        assert relative_error(SUITES["padding"].peers["unpadded"](inputs)(), problem.solve(inputs)) < problem.tolerance


def test_a_step_is_as_wrong_as_its_worst_part():
    problem = first_problem("train")
    (step,) = problem.inputs
    answer, interleaved = problem.solve(step), torch.stack(step.gate_up.chunk(2, 1), 2).flatten(1, 2)
    layer = partial(gs.moe.experts, interleaved=True)
    found = step._replace(gate_up=interleaved).through(lambda x, *others: layer(x, step.ids, *others), interleaved=True)
    assert relative_error(found, answer) < problem.tolerance
    for place in range(len(found)):
        for factor in (1.1, torch.nan):
            spoiled = [part * factor if i == place else part for i, part in enumerate(found)]
            assert not relative_error(spoiled, answer) < problem.tolerance


def test_a_linear_layer_in_two_steps():
    problem = first_problem("linear")
    call = two_steps(ours.quantize, ours.gemm)(problem.inputs[0])
    assert 0.01 < relative_error(call(), problem.solve(problem.inputs[0])) < problem.tolerance


def test_weights_rotate_through_the_cold_bytes():
    problem = first_problem("dense")
    assert len({inputs.w.data_ptr() for inputs in problem.inputs}) == 7  # of 16384 bytes each
    assert (problem.flops, problem.bytes) == (2 * 4 * 64 * 256, (4 + 64) * 256 + 2 * 4 * 64)


def test_only_the_experts_with_rows_count_towards_the_floor():
    problem = first_problem("grouped", replace(TINY, row_counts=(1,)))
    assert problem.bytes == 2 * 256 * 128 + 2 * 128 + 2 * 2 * 256


@pytest.mark.parametrize("format", [four_bit.INT4_G128, four_bit.INT4_G32, four_bit.MXFP4, four_bit.NVFP4])
def test_padding_4_bit_weights_for_a_peer_keeps_their_product(format):
    torch.manual_seed(0)
    w = four_bit.weights(format, 2, 24, 192, device="cpu")
    wide, padded = w.widen(), w.padded(32, 256).widen()
    assert torch.equal(padded[:, :24, :192], wide)
    assert not padded[:, 24:].any()
    assert 0.8 < wide.norm(dim=-1).mean() < 1.25


def test_only_the_named_layers_are_like_gpt_oss():
    assert [(each.name, each.inputs[0].gpt_oss) for each in SUITES["moe-mxfp4"].problems(TINY)] == [
        ("tiny", False),
        ("ragged", True),
    ]


def test_hard_inputs_are_positive():
    (hard,) = first_problem("dense-accurate").hard_inputs
    assert min(hard.x.float().min(), hard.w.float().min()) >= 0


def test_skewed_sizes_give_one_group_half():
    sizes = grouped.skewed_sizes(64, 8, 2, "cpu")
    assert (len(sizes), sizes.sum(), sizes.max()) == (8, 128, 64)


def test_occupied_sizes_leave_no_group_empty():
    sizes = grouped.occupied_sizes(9, 16, 2, "cpu")
    assert (len(sizes), sizes.sum(), sizes.min()) == (16, 18, 1)


def test_a_selected_shape_is_routed_as_in_the_full_suite():
    (selected,) = SUITES["grouped"].problems(replace(TINY, only="down", row_counts=(20,)))
    *_, last = SUITES["grouped"].problems(TINY)
    assert (selected.name, selected.shape) == (last.name, last.shape)
    assert torch.equal(selected.inputs[0].sizes, last.inputs[0].sizes)


def test_a_cases_file_replaces_only_what_it_names(tmp_path):
    (tmp_path / "cases.toml").write_text("[dense.layers]\nmine = [8, 16]\n")
    shipped, tables = read_tables(), read_tables(tmp_path / "cases.toml")
    assert tables == shipped | {"dense": shipped["dense"] | {"layers": {"mine": [8, 16]}}}


# Timing


def test_graphs_make_whole_turns_of_two_milliseconds():
    assert timing.launch_count(0, 1, 1) == 200
    assert timing.launch_count(0, 300e6, 3) == 21
    assert timing.launch_count(1e13, 0, 2) == 2


def test_race_takes_the_median_and_subtracts_the_spacer(monkeypatch):
    monkeypatch.setattr("gemmsmith._tools.timing.replay_us", next)
    graphs = {"a": iter([50, 900, 40]), "b": iter([70, 80, 10])}
    assert timing.race(graphs, 10, timing.Spacer(None, 1.5), rounds=3) == {"a": 3.5, "b": 5.5}


@pytest.mark.gpu
def test_measuring_on_a_gpu():
    require_caching_allocator()
    problem = first_problem("dense", replace(TINY, device="cuda"))

    def wasteful(inputs):
        call = pytorch.gemm(inputs)
        return lambda: call().clone()

    results = measure(problem, {"ours": ours.gemm, "wasteful": wasteful}, chained=False)
    assert [sorted(result) for result in results.values()] == [["error", "extra_bytes", "host_us", "us"]] * 2
    assert results["ours"]["extra_bytes"] == 0
    assert results["wasteful"]["extra_bytes"] >= 2 * 4 * 64


class EagerGraph:
    """Replays by calling again, and copying the new result into the captured one."""

    def __init__(self, calls, launches, between=None):
        self.call = calls[0]
        self.call()

    def replay(self):
        (results,) = (cell.cell_contents for cell in self.call.__closure__ if isinstance(cell.cell_contents, list))
        self.call()
        results[0].copy_(results[-1])


@pytest.fixture
def no_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "CPU")
    monkeypatch.setattr(timing, "capture", EagerGraph)
    monkeypatch.setattr("gemmsmith._tools.timing.replay_us", lambda graph: 2000.0)
    monkeypatch.setattr(timing, "spacer", lambda: timing.NO_SPACER)
    monkeypatch.setattr(timing, "reclaim_memory", lambda: None)
    monkeypatch.setattr(timing, "extra_bytes", lambda call: 0)


def absent(inputs):
    return load("a_peer_that_is_not_installed").gemm


def test_only_right_contenders_are_timed(no_cuda):
    def right_only_eagerly(inputs):
        results = iter([inputs.solve(), inputs.solve(), inputs.solve() * torch.nan])
        return partial(next, results)

    adapters = {
        "right": lambda inputs: inputs.solve,
        "inexact": lambda inputs: lambda: inputs.solve() * 1.004,
        "signed-only": lambda inputs: lambda: inputs.solve() * (inputs.x.float().min() < 0),
        "eager-only": right_only_eagerly,
        "one-row": lambda inputs: lambda: inputs.solve()[0],
        "absent": absent,
    }
    results = measure(first_problem("dense-accurate"), adapters, chained=False)
    assert [name for name, result in results.items() if "us" in result] == ["right"]
    assert "0.004 eagerly" in results["inexact"]["failed"]
    assert "1 eagerly" in results["signed-only"]["failed"]
    assert "nan replayed" in results["eager-only"]["failed"]
    assert "not [4, 64]" in results["one-row"]["failed"]
    assert "a_peer_that_is_not_installed" in results["absent"]["missing"]


def test_a_run_is_written_and_reported(no_cuda, monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(SUITES, "dense", replace(SUITES["dense"], peers={"plain": lambda inputs: inputs.solve}))
    output = tmp_path / "results.jsonl"
    rows = run_suite("dense", TINY, output, chained=False)
    assert "speed-up 1.000 on 4 shapes" in capsys.readouterr().out
    assert report.read([output]) == rows
    main(["report", str(output)])
    assert "| wide | 20 x 256 x 128 | 10.00 | 10.00 | 1.8 | 1.00 |" in capsys.readouterr().out


def test_each_contender_gets_the_rounds_that_were_asked_for(no_cuda, monkeypatch):
    replayed = []
    monkeypatch.setattr("gemmsmith._tools.timing.replay_us", lambda graph: replayed.append(graph) or 2000.0)
    measure(first_problem("dense-bf16"), {"a": ours.plain_gemm, "b": pytorch.plain_gemm}, chained=False, rounds=5)
    assert sorted(map(replayed.count, set(replayed))) == [5, 5]


def test_warming_calls_only_the_peers_and_stores_no_tuning(no_cuda, monkeypatch, capsys):
    calls = []
    peers = {"present": lambda inputs: partial(calls.append, inputs), "absent": absent}
    monkeypatch.setitem(SUITES, "dense", Suite(SUITES["dense"].problems, pytest.fail, peers))
    monkeypatch.setenv("TRITON_CACHE_AUTOTUNING", "1")
    warm_suite("dense", TINY)
    assert len(calls) == 4
    assert os.environ["TRITON_CACHE_AUTOTUNING"] == "0"
    assert "absent: a_peer_that_is_not_installed" in capsys.readouterr().out


def test_the_parts_of_a_warming_cover_each_shape_once(no_cuda, monkeypatch):
    shapes = []
    peers = {"present": lambda inputs: partial(shapes.append, (len(inputs.x), len(inputs.w)))}
    monkeypatch.setitem(SUITES, "dense", Suite(SUITES["dense"].problems, pytest.fail, peers))
    monkeypatch.setenv("TRITON_CACHE_AUTOTUNING", "1")
    for part in range(3):
        warm_suite("dense", TINY, part, 3)
    assert sorted(shapes) == [(4, 64), (4, 256), (20, 64), (20, 256)]


# Reports


def row(m, **times):
    """Each contender has a time, or is "failed" or "missing"."""
    results = {
        name: {us: "why"} if isinstance(us, str) else {"us": us, "error": 0.002, "host_us": 9.0, "extra_bytes": 2**21}
        for name, us in times.items()
    }
    about = {"suite": "dense", "gpu": "H100", "chained": False, "name": "layer", "dtype": "float8_e4m3fn"}
    return about | {"shape": {"m": m, "n": 8}, "flops": 3e9, "bytes": 3.15e6, "results": results}


def test_the_figure_is_the_geometric_mean_over_each_shapes_fastest_peer():
    rows = [row(1, a=8, b=20, gemmsmith=1), row(2, a=9, b=5, gemmsmith=10), row(3, a="failed", b=4, gemmsmith=2)]
    assert report.verdict(rows) == "speed-up 2.000 on 3 shapes, worst 0.50 (layer 2x8)"


def test_a_repeated_shape_counts_once_at_its_median():
    runs = [row(1, a=us, gemmsmith=10) for us in (12, 8, 9)]
    assert report.verdict(runs).startswith("speed-up 0.900 on 1 shapes")
    assert report.verdict(runs[:2]).startswith("speed-up 0.800 on 1 shapes")


@pytest.mark.parametrize(
    ("rows", "reason"),
    [
        ([row(1, a=2, gemmsmith=1), row(2, a=2, gemmsmith="failed")], "gemmsmith failed on 1 of 2 shapes"),
        ([row(1, a=2, b="missing", gemmsmith=1)], "b is missing"),
        ([row(1, a=2, b="failed", gemmsmith=1)], "b failed on 1 of 1 shapes"),
        ([row(1, a=2, gemmsmith=1), row(2, a="failed", gemmsmith=1)], "no peer ran on 1 of 2 shapes"),
        ([], "no shape was selected"),
    ],
)
def test_void_suites(rows, reason):
    assert report.verdict(rows) == f"VOID: {reason}"


def test_the_floor_is_the_slower_of_memory_and_arithmetic():
    assert report.floor_us(row(1)) == pytest.approx(1.8 + 2)
    assert report.floor_us(row(1) | {"dtype": "bfloat16"}) == pytest.approx(1.8 + 3.75)
    assert report.floor_us(row(1) | {"flops": 0}) == pytest.approx(1.8 + 1)


def test_the_summary_keeps_chained_runs_and_cards_apart(tmp_path, capsys):
    rows = [row(1, a=2, gemmsmith=1), row(1, a=3, gemmsmith=1) | {"chained": True}]
    rows.append(row(1, a=2, gemmsmith="failed") | {"gpu": "H200"})
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    main(["report", str(tmp_path / "rows.jsonl"), "--summary"])
    assert capsys.readouterr().out.splitlines()[2:] == [
        "| dense (H100) | speed-up 2.000 on 1 shapes, worst 2.00 (layer 1x8) | 0.0020 | 9.0 | 2.0 |",
        "| dense, chained (H100) | speed-up 3.000 on 1 shapes, worst 3.00 (layer 1x8) | 0.0020 | 9.0 | 2.0 |",
        "| dense (H200) | VOID: gemmsmith failed on 1 of 1 shapes | - | - | - |",
    ]
