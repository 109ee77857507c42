"""`python -m gemmsmith check`, on the GPU and on the emulated one, with right kernels and with planted faults."""

import argparse
import re
import shutil
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from check_support import dying, on_card, planted
from target import TARGET

from gemmsmith._core.device import held, profile
from gemmsmith._core.installation import ROOT
from gemmsmith._core.manifest import shipped
from gemmsmith._formats.weights import FORMATS
from gemmsmith._tools.check import cases, command, compare, pool, worker

SUBSET = ["*_codes_*", "*_route_e128", "*_sort_count", "*_scatter_add_*_strided", "*_gather_any_e4m3_p1_aligned_*"]
SUBSET += ["*_decode_down_bf16_pi4_*", "*_dense_e4m3_nt_t16x16*_direct", "grouped_gemm_wgrad:f16"]


def emulation(emulate, **keywords):
    with emulate("gfx942"):  # which builds what the workers share
        return partial(emulate, "gfx942", **keywords)


@pytest.fixture(params=[pytest.param("emulated", marks=pytest.mark.slow), pytest.param("card", marks=pytest.mark.gpu)])
def gpu(request):
    """What a worker needs to see it, and its instances."""
    if request.param == "card":
        return SimpleNamespace(setup=partial(on_card, dict(held)), device=TARGET)
    return SimpleNamespace(setup=emulation(request.getfixturevalue("emulate")), device=profile("mi300x"))


def check(capsys, setup, *patterns, workers=1, timeout=120):
    """The exit status, the report and the progress."""
    arguments, status = argparse.Namespace(match=list(patterns), workers=workers, timeout=timeout), 0
    try:
        command.run(arguments, "1.2.3", setup)
    except SystemExit as end:
        status = end.code
    return status, *capsys.readouterr()


def name_of(device, pattern):
    return next(each.name for each in device.instances if re.search(pattern, each.name))


def test_every_instance_has_a_driver_and_every_format_its_operators():
    assert all(cases.drivers_of(each) for each in shipped().instances.values())
    for device in map(profile, ("h100", "a10", "mi300x")):
        names = {case.name for case in cases.cases_for(device)}
        assert names >= {each.name for each in device.instances}
        assert names >= {f"{name}:{format}" for name in ("gemm", "grouped_gemm", "experts") for format in FORMATS}


def test_a_driver_that_never_reaches_its_instance_fails(monkeypatch):
    monkeypatch.setattr(cases, "drivers_of", lambda _: [lambda _: None])
    with pytest.raises(RuntimeError, match="launched nothing, but not sm90_sort_count"):
        cases.check_instance(shipped().instances["sm90_sort_count"])


@pytest.mark.parametrize("spoil", [lambda y: y * 1.01, lambda y: y.index_fill(0, torch.tensor(7), torch.nan)])
def test_each_comparison_notices_a_small_error_and_one_nan(spoil):
    answer = torch.randn(1000)
    close = [partial(each, limit=compare.FAST) for each in (compare.assert_close, compare.assert_error_below)]
    for assertion in (compare.assert_exact, compare.assert_same_bits, *close):
        assertion(answer.clone(), answer)
        with pytest.raises(AssertionError):
            assertion(spoil(answer), answer)


def test_one_wrong_element_among_many_is_noticed():
    answer = torch.ones(10**6, dtype=torch.float64)
    with pytest.raises(AssertionError, match=r"1 elements of \[1000000\] differ, from \(7,\)"):
        compare.assert_close(answer.index_fill(0, torch.tensor(7), 1.1), answer, compare.FAST)


def test_right_kernels_pass(capsys, gpu):
    status, report, progress = check(capsys, gpu.setup, *SUBSET)
    assert status == 0, report
    assert report.startswith("gemmsmith 1.2.3, Python 3.") and f"kernels for {gpu.device.arch}, compiled by" in report
    for subject in ("codes", "route", "sort", "combine", "rows", "decode", "direct", "operators"):
        assert re.search(rf"\n{subject} +([1-9]) of \1 passed\n", report)
    total = re.search(r"\n(\d+) passed, 0 failed, in \d+ s\n$", report)[1]
    assert f"1 of {total} checked" in progress and f"{total} of {total} checked, 0 failed" in progress


def test_a_wrong_kernel_and_a_fault_are_named_and_the_rest_still_runs(capsys, gpu):
    wrong, faulty = name_of(gpu.device, "_dense_bf16_nt_.*_direct"), name_of(gpu.device, "_codes_")
    status, report, progress = check(capsys, partial(planted, gpu.setup, wrong, faulty), wrong, faulty, "*_sort_*")
    assert status == 1 and "\n2 passed, 2 failed, in " in report, report
    assert re.search(rf"\nWRONG {wrong}\n  \d+ elements of .* differ", report)
    assert re.search(rf"\nFAULT {faulty}\n  .*(illegal|SIGSEGV|SIGABRT)", report)
    assert (
        progress.index(f"fault: {faulty}") < progress.index("4 of 4 checked") and "1 of 4 checked, 1 failed" in progress
    )


def test_a_kernel_that_hangs_is_named_and_the_rest_still_runs(capsys, emulate, tmp_path):
    """Only ever on the host. An operator's case names the kernels that it had planned."""
    path = shutil.copytree(ROOT / "templates", tmp_path / "templates") / "tiled/kernel.cuh"
    source, count = re.subn(r"(GS_DEVICE void run\(.*\) \{)", r'\1 while (true) asm volatile("");', path.read_text())
    assert count == 1
    path.write_text(source)
    setup = emulation(emulate, templates=tmp_path / "templates", index=100)
    status, report, _ = check(capsys, setup, "grouped_gemm_wgrad:bf16", "*_codes_*", workers=2, timeout=10)
    assert status == 1 and "\n1 passed, 1 failed, in " in report, report
    assert (
        "\nHANG grouped_gemm_wgrad:bf16\n  no answer in 10 s\n  its kernels, the latest first: cdna_k_grouped" in report
    )


def test_an_interrupted_check_still_reports(capsys, monkeypatch):
    def run_cases(choose, *_):
        choose(worker.Ready(["a card"], {"first": "rows", "second": "rows"}))
        yield pool.Outcome("first", worker.PASSED, "", ["first"])
        raise KeyboardInterrupt

    monkeypatch.setattr(command, "run_cases", run_cases)
    status, report, _ = check(capsys, None)
    assert status == "interrupted" and "1 of 2 passed\n\n1 passed, 0 failed, 1 not run" in report
    with pytest.raises(ValueError, match="no case matches 'third'"):
        check(capsys, None, "first", "third")


@pytest.mark.slow
def test_a_worker_that_cannot_start_is_an_error(capsys):
    with pytest.raises(RuntimeError, match="a worker did not start: its process ended with status 3"):
        check(capsys, dying)


@pytest.mark.slow
def test_without_a_gpu_it_fails_and_needs_no_pytest(monkeypatch, tmp_path):
    (tmp_path / "pytest.py").write_text("raise ImportError")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    words = [sys.executable, "-m", "gemmsmith", "check", "--workers", "1"]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "error: there is no GPU to check" in done.stderr and not done.stdout
