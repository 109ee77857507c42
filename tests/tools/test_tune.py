"""The search and its table: with made-up times on a GPU that only plans, and for real on a card."""

import json
import math
import random
import shlex
import threading
import zlib

import pytest
import torch
from support import SAMPLES
from target import SERVED, TARGET
from tune_support import WEIGHTS, MadeUpBench, decisions, stored_entries, tune, work_of

import gemmsmith as gs
from gemmsmith.__main__ import main
from gemmsmith._core import settings
from gemmsmith._core.device import HOPPER
from gemmsmith._core.installation import ROOT
from gemmsmith._select import tuned_libraries
from gemmsmith._select.table import Entry, Gpu, Table
from gemmsmith._tools import timing
from gemmsmith._tools.tune import search
from gemmsmith._tools.tune.store import Store


def scrambled(name):
    """Times that no cost model foresees."""
    return 10 * 1.05 ** (zlib.crc32(name.encode()) % 101)


@pytest.fixture
def bench(pretended):
    return MadeUpBench(pretended, scrambled)


@pytest.fixture
def table(tmp_path):
    return tmp_path / "new folder" / "table.json"


def ran(bench, table, **columns):
    with gs.configure(table=table):
        return bench.gemms(work_of(**columns).calls[0])


@pytest.mark.parametrize("stored", WEIGHTS)
def test_the_fastest_instance_is_what_later_calls_run(bench, table, stored):
    tune(bench, "200x512x256", "--weights", stored, "--table", table)
    assert len(set(bench.timed)) > 1
    assert ran(bench, table, m=200, n=512, k=256, weights=stored) == [min(bench.timed, key=scrambled)]


@pytest.mark.parametrize(
    ("flags", "columns", "slow"),
    [
        ("--operator=linear", {"operator": "linear"}, "bf16_e4m3"),
        ("--groups=8 --top-k=2", {"groups": 8, "top_k": 2}, "decode"),
    ],
)
def test_paths_are_tuned_with_their_gemms(bench, table, flags, columns, slow):
    bench.micros = lambda name: scrambled(name) + 1e6 * (slow in name)
    untuned = bench.gemms(work_of(m=1, n=512, k=256, **columns).calls[0])
    tune(bench, "1x512x256", *flags.split(), "--table", table)
    tuned = ran(bench, table, m=1, n=512, k=256, **columns)
    assert all(slow in name for name in untuned) and len(tuned) == len(untuned)
    for name in tuned:
        rivals = [each for each in bench.timed if slow not in each and ("gated" in each) == ("gated" in name)]
        assert name == min(rivals, key=scrambled)


def test_a_tie_leaves_the_cost_models_choice(bench, table):
    (usual,) = bench.gemms(work_of(m=200, n=512, k=256).calls[0])
    bench.micros = lambda name: 10 + 0.05 * (name == usual)
    tune(bench, "200x512x256", "--table", table)
    assert ran(bench, table, m=200, n=512, k=256) == [usual]


def test_a_winner_must_win_twice(bench, table):
    (usual,) = bench.gemms(work_of(m=200, n=512, k=256).calls[0])
    honest = bench.race

    def race(work, entrants):
        lucky = not bench.timed
        bench.micros = lambda name: 10 if name == usual else 5 if lucky else 20
        return honest(work, entrants)

    bench.race = race
    tune(bench, "200x512x256", "--table", table)
    assert ran(bench, table, m=200, n=512, k=256) == [usual]


def test_a_wrong_candidate_is_never_timed(bench, table, capsys):
    (usual,) = bench.gemms(work_of(m=200, n=512, k=256).calls[0])
    bench.micros, bench.is_wrong = lambda name: 10 - 9 * (name == usual), usual.__eq__
    tune(bench, "200x512x256", "--table", table)
    assert usual not in bench.timed and ran(bench, table, m=200, n=512, k=256) != [usual]
    assert f"leaving out {usual}/" in capsys.readouterr().err


@pytest.mark.parametrize("error", [1, math.nan])
def test_the_check_sees_one_wrong_element(error):
    work = work_of(m=300, n=300, k=64)
    right = work.calls[0]
    assert work.fault() is None
    work.calls[0] = lambda: right()[7, 9].add_(error)
    assert "relative error" in work.fault()


def test_the_check_is_not_fooled_by_an_earlier_result():
    work = work_of(m=8, n=8, k=64)
    assert work.fault() is None
    work.calls[0] = lambda: None
    assert "relative error" in work.fault()


def test_a_shape_that_fails_names_its_line_and_spares_the_others(bench, table, tmp_path):
    (path := tmp_path / "shapes.csv").write_text("m,n,k,weights\n1,8,200000,int8\n8,64,64,bf16\n8,64,64,e4m3\n")
    bench.is_wrong = lambda name: "bf16" in name
    with pytest.raises(RuntimeError, match=r"2 of 3 shapes .*\n.*line 2 .*131071.*\n.*line 3 .*no candidate gave"):
        tune(bench, path, "--table", table)
    assert [each["problem"]["x"] for each in stored_entries(table)] == ["e4m3"]


def test_an_interrupted_run_keeps_its_work_and_resumes(bench, table, capsys):
    def micros(name):
        if len(bench.prepared) == 3:
            raise KeyboardInterrupt
        return scrambled(name)

    words, bench.micros = ("512x256", "--operator=linear", "--m=1,100,300", "--table", table), micros
    with pytest.raises(SystemExit, match="130"):
        tune(bench, *words)
    kept = stored_entries(table)
    assert {each["m"] for each in kept} == {1, 100} and "resumes" in capsys.readouterr().err

    bench.micros = scrambled
    tune(bench, *words)
    progress = capsys.readouterr().out.splitlines()[1:4]
    assert ["already" in line for line in progress] == [True, True, False] and progress[2].startswith(
        "[3/3] linear 300x"
    )
    assert [each for each in stored_entries(table) if each["m"] != 300] == kept != stored_entries(table)

    before, bench.micros = stored_entries(table), lambda name: 1 / scrambled(name)
    tune(bench, *words, "--again")
    assert stored_entries(table) != before and len(stored_entries(table)) == len(before)


def test_merging_loses_no_entry(bench, table):
    table.parent.mkdir()
    earlier = json.loads((SAMPLES / "table-v1.json").read_text())
    earlier["devices"].append(earlier["devices"][0] | {"name": "Another card", "note": "mine"})
    table.write_text(json.dumps(earlier))
    tune(bench, "64x512x256", "100x512x256", "--table", table)
    own, other = json.loads(table.read_text())["devices"]
    lost = [each["choice"] for each in earlier["devices"][0]["entries"] if each not in own["entries"]]
    assert other == earlier["devices"][1] and lost == ["sm90_dense_e4m3_nt_t999x999x128_dropped/1"]
    assert len(own["entries"]) == len(other["entries"]) + 1


def test_tuners_may_share_a_table(table):
    def add(name):
        store = Store(table)
        for m in range(1, 9):
            store.add(Gpu("card", "sm_80", 1), [Entry((("kind", name),), m, (m, m), "choice")], table)

    threads = [threading.Thread(target=add, args=[name]) for name in "abc"]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert len(stored_entries(table)) == 24


def test_a_failed_write_leaves_the_table_whole(bench, table, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    tune(bench, "8x64x64", "--table", table)
    before = table.read_bytes()
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        tune(bench, "9x64x64", "--table", table)
    assert table.read_bytes() == before and not any(each.is_dir() for each in table.parent.glob(".*"))


def test_another_file_is_never_overwritten(bench, tmp_path):
    (path := tmp_path / "config.json").write_text("{}")
    with pytest.raises(ValueError, match="is no tuned table"):
        tune(bench, "8x64x64", "--table", path)
    assert path.read_text() == "{}" and not bench.prepared


def test_the_mode_has_entries_of_its_own(bench, table):
    tune(bench, "8x512x256", "--table", table, "--batch-invariant")
    held = min(bench.timed, key=scrambled)
    assert not any("direct" in name or "split_k" in name or "promoted" in name for name in bench.timed)
    tune(bench, "8x512x256", "--table", table)
    with gs.configure(batch_invariant=True):
        assert ran(bench, table, m=8, n=512, k=256) == [held] and len(stored_entries(table)) == 2


def test_a_range_ends_where_the_choice_would_lose_ground():
    for _ in range(50):
        m = random.randint(1, 5000)
        first, last = random.randint(1, m), random.randint(m, 3 * m)
        low, high = search._rows(m, lambda rows: 1.3 if first <= rows <= last else 1.5)  # noqa: B023
        assert max(first, m / 2) <= low <= 1.05 * max(first, m / 2) + 2 and low <= m <= high
        assert min(last, 2 * m) / 1.05 - 2 <= high <= min(last, 2 * m)


def test_without_a_gpu_it_says_so(monkeypatch, table):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="error: tuning needs the GPU"):
        main(["tune", "8x8x8", "--table", str(table)])
    assert not table.parent.exists()


@pytest.fixture
def installed(monkeypatch):
    """A checkout that was not installed has no gemmsmith.codegen."""
    monkeypatch.setattr(gs, "__path__", [*gs.__path__, str(ROOT)])


@pytest.mark.slow
def test_a_further_tile_is_built_stored_and_chosen(bench, table, installed, capsys):
    bench.micros = lambda name: 1 if "t64x24" in name else 10
    words = ("64x512x256", "--dtype=e5m2", "--tile=64x24", "--tile=50x50", "--table", table)
    tune(bench, *words[:2], *words[-2:])
    tune(bench, *words)
    (entry,) = stored_entries(table)
    assert [path.name for path in tuned_libraries.folder_of(table).iterdir()] == [entry["library"]]
    moved = table.parent.rename(table.parent.with_name("moved")) / table.name
    assert "t64x24" in ran(bench, moved, m=64, n=512, k=256, dtype="e5m2")[0]
    assert "no new instance with a tile of 50x50: illegal wgmma" in capsys.readouterr().err
    tune(bench, *words[:-1], moved)
    assert "already" in capsys.readouterr().out
    for later in ("--again", "--tile=50x70"):
        tune(bench, *words[:2], later, "--table", moved)
        assert "t64x24" in ran(bench, moved, m=64, n=512, k=256, dtype="e5m2")[0]
    assert stored_entries(moved)[0]["tiles"] == ["64x24", "50x50", "50x70"]


def test_the_closing_advice_can_be_pasted_into_a_shell(bench, tmp_path, capsys):
    tune(bench, "8x64x128", "--batch-invariant", "--table", table := tmp_path / "my; $HOME.json")
    advice = capsys.readouterr().out.splitlines()[-1].removeprefix("Use it with ")
    assert shlex.split(advice) == ["GEMMSMITH_BATCH_INVARIANT=1", f"GEMMSMITH_TABLE={table}"]


# On a card

REAL = [
    {"m": 24, "n": 1024, "k": 2048},
    {"m": 3, "n": 1024, "k": 2048, "operator": "linear", "weights": "block"},
    {"m": 8, "n": 1024, "k": 2048, "operator": "linear", "weights": "int8", "dtype": "f16"},
    {"m": 200, "n": 1000, "k": 2048, "weights": "packed-int4"},
    {"m": 4, "n": 512, "k": 1024, "groups": 16, "top_k": 4},
    {"m": 8, "n": 512, "k": 1024, "groups": 8, "top_k": 2, "weights": "packed-fp8"},
    {"m": 300, "n": 512, "k": 1024, "groups": 8, "top_k": 2, "weights": "bf16", "layout": "nn"},
    {"m": 300, "n": 512, "k": 1024, "groups": 8, "max_sms": 60, "fast_accum": False},
    {"m": 40, "n": 512, "k": 1024, "groups": 8, "operator": "padded"},
    {"m": 900, "n": 512, "k": 1024, "groups": 8, "operator": "wgrad"},
]


@pytest.fixture
def brief(monkeypatch):
    """Short races, as the times themselves are not tested."""
    for name, value in {"timing.GRAPH_US": 20, "timing.MAX_COPIES": 2, "tune.search.MOST_RIVALS": 3}.items():
        monkeypatch.setattr(f"gemmsmith._tools.{name}", value)
    monkeypatch.setattr(timing, "race", lambda graphs, *more, race=timing.race: race(graphs, *more[:2], rounds=1))


def assert_follows(path, columns):
    work = work_of("cuda", **columns)
    with gs.configure(table=path):
        taken = decisions(work.calls[0])
        assert taken and work.fault() is None
    for each in taken:
        assert Table.read(path).find(Gpu.of(TARGET), each.problem, each.m).choice == each.choice


@pytest.mark.gpu
@pytest.mark.parametrize("columns", REAL, ids=lambda columns: "-".join(map(str, columns.values())))
def test_tuning_a_recording(brief, tmp_path, table, columns, capsys, caplog):
    if WEIGHTS[columns.get("weights", "e4m3")].w_dtype not in SERVED:
        pytest.skip("this GPU lacks the format")
    with gs.configure(record=tmp_path / "run.csv"):
        work_of("cuda", **columns).calls[0]()
    main(["tune", str(tmp_path / "run.csv"), "--table", str(table)])
    assert_follows(table, columns)
    assert not capsys.readouterr().err and not caplog.messages and settings.current() == settings.Settings()


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.skipif(TARGET.arch != HOPPER, reason="the tile is Hopper's")
def test_a_further_tile_runs_beside_the_shipped_kernels(brief, table, installed, monkeypatch):
    def winner(times, _):
        return min(times, key=lambda name: "t64x24" not in name and name != "quantized")

    monkeypatch.setattr(search, "_winner", winner)
    main(["tune", "300x1024x1024", "--operator=linear", "--weights=block", "--tile=64x24", "--table", str(table)])
    assert any("t64x24" in each["choice"] and each["library"] for each in stored_entries(table))
    assert_follows(table, {"m": 300, "n": 1024, "k": 1024, "operator": "linear", "weights": "block"})
