"""Random calls of all operators from two threads on two streams, and the memos that they share."""

import contextlib
import gc
import math
import random
import resource
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from soak_support import cases
from target import SERVED
from tune_support import WEIGHTS

import gemmsmith as gs
from gemmsmith._core import plan, settings
from gemmsmith._core.memo import once

THREADS, ROUNDS = 2, 4
PATIENCE = 120  # seconds, after which a thread counts as hung
MOST_GROWTH = 32 << 20  # of the process, which the bounded memos of choices account for


def in_threads(work):
    """Runs `work(index)` in each thread, all at once."""
    errors, start = [], threading.Barrier(THREADS)

    def run(index):
        try:
            start.wait()
            work(index)
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=run, args=[index], daemon=True) for index in range(THREADS)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(PATIENCE)
        assert not thread.is_alive(), "a thread hangs"
    if errors:
        raise errors[0]


def soak_round(all_cases, rows, calls, streams, seed):
    """Returns the largest error of each case. Nothing waits for the GPU before the end, so that calls overlap."""
    worst = torch.zeros(THREADS, len(streams), len(all_cases), device="cuda" if streams[0] else "cpu")
    counts = sorted({round(rows ** (step / 24)) for step in range(25)})
    if streams[0]:
        torch.cuda.synchronize()

    def work(thread):
        generator = random.Random(f"{seed} {thread}")
        for _ in range(calls // THREADS):
            which, turn, count = (generator.choice(each) for each in (range(len(all_cases)), range(2), counts))
            start = generator.randrange(0, rows - count + 1, 4)
            mode = gs.configure(batch_invariant=generator.random() < 0.2)  # which the other thread sees too
            with mode, torch.cuda.stream(streams[turn]) if streams[turn] else contextlib.nullcontext():
                case, part, slot = all_cases[which], slice(start, start + count), worst[thread, turn, which]
                torch.maximum(slot, (case.call(part) - case.expected(part)).abs().max().float(), out=slot)
        for stream in filter(None, streams):
            stream.synchronize()

    in_threads(work)
    return worst.amax((0, 1)).tolist()


def memory(device):
    """The bytes of live tensors on the GPU, and of the process."""
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    return torch.cuda.memory_allocated() if device == "cuda" else 0, resident


@pytest.mark.slow
@torch.no_grad()
def test_soak(device, monkeypatch):
    on_gpu = device == "cuda"
    formats = [name for name, each in WEIGHTS.items() if each.w_dtype in SERVED]
    calls, rows, sizes = (10000, 600, [(256, 2304), (200, 328)]) if on_gpu else (600, 24, [(24, 136)])
    all_cases = cases(formats, rows, sizes, torch.empty(0, device=device).device)
    streams = [torch.cuda.Stream() if on_gpu else None for _ in range(2)]
    monkeypatch.setattr(plan, "_plans", {})
    monkeypatch.setattr(plan, "MAX_PLANS", calls // 10)  # so that plans are dropped while others run

    used = []
    for seed in range(ROUNDS):
        errors = soak_round(all_cases, rows, calls // ROUNDS, streams, seed)
        wrong = zip(all_cases, errors, strict=True)
        assert not [(case.name, error, case.limit) for case, error in wrong if not error <= case.limit]
        used.append(memory(device))
    assert settings.current() == settings.Settings()
    assert len(plan._plans) == plan.MAX_PLANS
    assert used[-1][0] == used[1][0] and used[-1][1] - used[1][1] < MOST_GROWTH


def test_the_soak_notices_a_wrong_call():
    case = cases([], 8, [(8, 16)], torch.device("cpu"))[1]
    broken = case._replace(call=lambda rows: case.call(rows) * (math.nan if rows.start == 4 else 1))
    right, wrong = soak_round([case, broken], 8, 200, [None, None], 0)
    assert right == 0 and math.isnan(wrong)


def test_threads_that_arrive_together_share_one_result():
    results = []

    @once(2)
    def slow(_):
        time.sleep(0.02)
        return object()

    in_threads(lambda _: results.append(slow(0)))
    assert results[0] is results[1]
    for key in range(3):
        slow(key)
    assert slow.cache_info().currsize == 2


@pytest.mark.slow
def test_importing_leaves_the_tuner_and_the_manifest_alone():
    heavy = ("gemmsmith._tools.tune", "gemmsmith.codegen", "charset_normalizer", "transformers")
    code = (
        "import sys, torch; before = set(sys.modules); import gemmsmith;"
        "print(gemmsmith._core.manifest.shipped.cache_info().currsize, *set(sys.modules) - before)"
    )
    manifests, *modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert manifests == "0" and "gemmsmith._core.settings" in modules
    assert not [name for name in modules if name.startswith(heavy)]
