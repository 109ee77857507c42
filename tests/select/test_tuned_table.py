"""How calls follow a tuned table, and what the log says."""

import json
import logging

import pytest
import torch
from support import E4M3, SAMPLES, assert_exact, expected_gemm, integers
from tune_support import decisions, work_of

import gemmsmith as gs
from gemmsmith.__main__ import main
from gemmsmith._core import settings
from gemmsmith._core.device import profile
from gemmsmith._select import tuned_libraries
from gemmsmith._select.legal import MAX_FAST_K
from gemmsmith._select.table import Gpu

VERSION_1 = SAMPLES / "table-v1.json"  # as users hold it, so it never changes
WIDE = "sm90_dense_e4m3_nt_t128x256x128_c2x1_cooperative"
PROMOTED = "sm90_dense_e4m3_nt_t256x128x128_c1x2_cooperative_promoted"


def call_of(**columns):
    return work_of(**{"n": 512, "k": 256} | columns).calls[0]


@pytest.mark.parametrize(
    ("columns", "held", "expected"),
    [
        ({"m": 9}, False, WIDE),
        ({"m": 22}, False, WIDE),
        ({"m": 23}, False, PROMOTED),
        ({"m": 40}, False, PROMOTED),
        ({"m": 1, "operator": "linear"}, False, WIDE),
        ({"m": 1, "n": 128, "groups": 8, "top_k": 2}, False, "t96x256x128_cooperative_swapped_promoted_gated_silu"),
        ({"m": 8, "n": 500, "fast_accum": False, "max_sms": 8}, False, PROMOTED),
        ({"m": 8, "weights": "block"}, True, f"{PROMOTED}_blockwise"),
        ({"m": 8, "operator": "wgrad", "groups": 4}, False, "tn_t128x256x64_c2x1_cooperative"),
    ],
)
def test_a_table_of_version_1_is_followed(pretended, columns, held, expected):
    call = call_of(**columns)
    with gs.configure(batch_invariant=held):
        untuned = pretended.gemms(call)
        with gs.configure(table=VERSION_1):
            assert pretended.gemms(call)[0].endswith(expected) and not untuned[0].endswith(expected)
        assert pretended.gemms(call) == untuned


@pytest.mark.parametrize("columns", [{"m": 8}, {"m": 41}, {"m": 16, "k": 512}, {"m": 16, "fast_accum": False}])
def test_other_calls_are_left_to_the_cost_model(pretended, caplog, columns):
    untuned = pretended.gemms(call := call_of(**columns))
    with gs.configure(table=VERSION_1):
        assert pretended.gemms(call) == untuned and not caplog.messages


def test_a_dropped_instance_is_skipped_with_one_line(pretended, caplog):
    untuned = pretended.gemms(call_of(m=64))
    with gs.configure(table=VERSION_1):
        assert pretended.gemms(call_of(m=64)) == pretended.gemms(call_of(m=64, out_dtype="f16")) == untuned
    (line,) = caplog.messages
    assert "skipping" in line and "table-v1.json" in line and "_dropped" in line


def test_explain_follows_a_table_that_names_the_card_as_its_driver_does(tmp_path):
    (path := tmp_path / "real.json").write_text(VERSION_1.read_text().replace("H100 SXM", "H100 80GB HBM3"))
    with gs.configure(table=path):
        assert gs.explain(16, 512, 256, device="h100").instance == WIDE
        assert gs.explain(16, 512, 256, device="h200").instance != WIDE


def test_one_configuration_serves_several_blocks():
    change = gs.configure(table=VERSION_1)
    for _ in range(2):
        with change:
            assert gs.explain(16, 512, 256, device="h100").instance == WIDE
        assert gs.explain(16, 512, 256, device="h100").instance != WIDE


def one_entry(folder, call, device, **fields):
    """A table with an entry for the call's first decision."""
    (first, *_), path = decisions(call), folder / "table.json"
    entry = {"problem": dict(first.problem), "m": first.m, "rows": [first.m, first.m], **fields}
    devices = [Gpu.of(device)._asdict() | {"entries": [entry]}]
    path.write_text(json.dumps({"format": "gemmsmith-table", "version": 1, "devices": devices}))
    return path


@pytest.mark.parametrize(
    ("columns", "held", "choice", "reason"),
    [
        ({"fast_accum": False}, False, WIDE, "does not promote"),
        ({"k": MAX_FAST_K + 128, "n": 8}, False, WIDE, "does not promote"),
        ({"max_sms": 1}, False, WIDE, "more SMs than it may use"),
        ({"max_sms": 8}, False, "sm90_dense_e4m3_nt_t16x16x128_direct/4", "max_sms"),
        ({"weights": "bf16"}, False, WIDE, "the operands are"),
        ({}, False, f"{WIDE}/3", "share out K"),
        ({}, False, "sm80_dense_e4m3_nt_t16x16x128_direct", "built for"),
        ({}, True, PROMOTED, "batch-invariant"),
        ({"operator": "linear"}, False, "sideways", "no path"),
    ],
)
def test_an_entry_never_overrides_legality(pretended, tmp_path, caplog, columns, held, choice, reason):
    call = call_of(m=16, **columns)
    with gs.configure(batch_invariant=held):
        untuned = pretended.gemms(call)
        with gs.configure(table=one_entry(tmp_path, call, pretended.device, choice=choice)):
            assert pretended.gemms(call) == untuned
    assert len(caplog.messages) == 1 and reason in caplog.text


@pytest.mark.parametrize(
    ("library", "reason"), [("absent.so", "cannot read"), ("old.so", "another version"), ("../old.so", "a file in")]
)
def test_a_missing_or_stale_library_is_never_opened(pretended, tmp_path, caplog, library, reason):
    untuned = pretended.gemms(call := call_of(m=16))
    path = one_entry(tmp_path, call, pretended.device, choice=WIDE, library=library)
    tuned_libraries.folder_of(path).mkdir()
    (tuned_libraries.folder_of(path) / "old.so").write_bytes(b"\x7fELF")
    with gs.configure(table=path):
        assert pretended.gemms(call) == untuned and reason in caplog.text


def test_a_table_from_another_card_gives_the_usual_choice_and_one_line(pretended, tmp_path, caplog):
    calls = [call_of(m=m) for m in (16, 17)]
    untuned = list(map(pretended.gemms, calls))
    with gs.configure(table=one_entry(tmp_path, calls[0], profile("h200"), choice=WIDE)):
        assert list(map(pretended.gemms, calls)) == untuned
    (line,) = caplog.messages
    assert "tuned for NVIDIA H200" in line and "not for NVIDIA H100" in line


@pytest.mark.gpu
def test_a_table_from_another_card_gives_the_right_result(tmp_path, caplog):
    (x, x_scale), (w, w_scale) = (integers((rows, 256), E4M3, "cuda") for rows in (16, 512))

    def call():
        return gs.gemm(x, w, x_scale, w_scale)

    with gs.configure(table=one_entry(tmp_path, call, profile("mi250"), choice=WIDE)):
        assert_exact(call(), expected_gemm(x, w, x_scale, w_scale))
    assert len(caplog.messages) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:400], "is damaged or is no tuned table"),
        (lambda text: "", "is damaged or is no tuned table"),
        (lambda text: '{"hidden_size": 4096}', "is no tuned table of gemmsmith"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "has version 2, and this release reads up to"),
        (lambda text: text.replace('"sms": 132', '"sms": "132"'), 'at device 1: "sms"'),
        (lambda text: text.replace("[17, 40]", "[40, 17]"), 'at entry 2 of device 1: "rows"'),
        (lambda text: text.replace('"choice": "sorted"', '"choice": 3'), 'at entry 6 of device 1: "choice"'),
        (lambda text: text.replace('"n": 500', '"n": [500]'), "at entry 8 of device 1: .* plain values"),
        (lambda text: text.replace('"entries": [', '"entries": [null,'), "at entry 1 of device 1: null"),
    ],
)
def test_a_bad_table_is_refused_and_changes_nothing(tmp_path, change, message):
    (path := tmp_path / "bad.json").write_text(change(VERSION_1.read_text()))
    with pytest.raises(ValueError, match=f"bad.json .*{message}"):
        gs.configure(table=path, batch_invariant=True)
    assert settings.current() == settings.Settings()


def test_the_environment_names_the_table(unconfigured, tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMSMITH_TABLE", str(path := tmp_path / "table.json"))
    with pytest.raises(ValueError, match="cannot read the tuned table"):
        gs.quantize_rowwise(torch.ones(2, 2))
    with gs.configure(table=None):
        assert gs.explain(16, 512, 256, device="h100").instance != WIDE
    path.write_text(VERSION_1.read_text().replace("\n", "\r\n"), encoding="utf-8-sig")
    assert gs.explain(16, 512, 256, device="h100").instance == WIDE


def test_the_log_names_each_new_choice_once(pretended, caplog):
    caplog.set_level(logging.INFO, "gemmsmith")
    with gs.configure(table=VERSION_1):
        for columns in ({"m": 16}, {"m": 16, "out_dtype": "f16"}, {"m": 16}, {"m": 2, "operator": "linear"}):
            ran = pretended.gemms(call_of(**columns))
    tuned, path, usual = caplog.messages
    assert tuned.startswith("m=16 ") and tuned.endswith(f"{WIDE}/1, chosen by the table {VERSION_1}")
    assert "kind=linear" in path and path.endswith("fused, chosen by the cost model") and ran[0] in usual


def test_explain_says_who_decided(capsys):
    main(["explain", "16", "512", "256", "--device", "h100", "--table", str(VERSION_1)])
    text = capsys.readouterr().out
    assert f"the table {VERSION_1} chooses" in text and f"* {WIDE} " in text and text.count(f"{WIDE} ") == 1
    main(["explain", "1", "512", "256", "--device", "h100", "--batch-invariant", "--dtype=bf16", "--weights=e4m3"])
    text = capsys.readouterr().out
    assert "quantizes x first, as the batch-invariant mode" in text and "mode allows" in text and "direct" not in text
    assert settings.current() == settings.Settings()


def test_info_shows_the_settings(capsys):
    with gs.configure(table=VERSION_1, batch_invariant=True):
        main(["info"])
    assert (
        f"mode is on\nthe table {VERSION_1} is tuned for NVIDIA H100 SXM (sm_90a, 132 SMs)" in capsys.readouterr().out
    )
