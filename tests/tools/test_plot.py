"""`python -m benchmarks.plot`."""

import json

import pytest

plot = pytest.importorskip("benchmarks.plot")


def row(suite, m, peer_us, name="down", **more):
    results = {"peer": {"us": peer_us} if peer_us else {"missing": "not installed"}, "gemmsmith": {"us": 10}}
    shape = {"m": m, "n": 8, "k": 8}
    return {"suite": suite, "gpu": "H100", "chained": False, "name": name, "shape": shape, "results": results} | more


ROWS = [row("dense", 1, 20), row("dense", 16, 5), row("dense", 16, 8), row("dense", 16, 90), row("moe", 1, None)]


def test_a_plot_shows_each_shapes_median_and_its_losses():
    drawn = plot.figures(ROWS)
    assert list(drawn) == ["dense", "headline"]
    curves, dots = drawn["dense"].axes[0], drawn["headline"].axes[0]
    assert curves.lines[0].get_xydata().tolist() == [[1, 2], [16, 0.8]] and curves.get_ylim()[0] < 0.8
    assert "geometric mean 1.26, worst 0.80; slower on 1 of 2" in curves.get_title("left")
    assert [(line.get_color(), *line.get_xdata()) for line in dots.lines[:2]] == [(plot.WIN, 2), (plot.LOSS, 0.8)]


def test_the_command_writes_small_files(tmp_path, capsys):
    (path := tmp_path / "results.jsonl").write_text("\n".join(map(json.dumps, [*ROWS, row("sort", 1, 9)])))
    plot.main([str(path), "--out", str(tmp_path / "plots")])
    sizes = {each.name: each.stat().st_size for each in (tmp_path / "plots").iterdir()}
    assert set(sizes) == {"dense.svg", "sort.svg", "headline.svg"} and max(sizes.values()) < 20_000
    assert "no plot for moe: peer is missing" in capsys.readouterr().out


def test_results_of_two_gpus_are_not_mixed():
    with pytest.raises(ValueError, match="A100 and H100"):
        plot.figures([*ROWS, row("dense", 1, 20, gpu="A100")])
