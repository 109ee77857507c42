"""Take suites through their problems: to measure them, or only to fill the peers' compiler caches."""

import itertools
import json
import multiprocessing
import os
import random
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch

from . import report
from .cases import Cases
from .measure import describe_failure, measure
from .suites import SUITES
from .timing import ROUNDS


def run_suite(name: str, cases: Cases, output: Path, chained: bool, rounds: int = ROUNDS) -> list[report.Row]:
    """Each row is appended to `output` at once, so that an interrupted run keeps what it measured."""
    suite, rows, start = SUITES[name], [], time.perf_counter()
    random.seed(0)
    torch.manual_seed(0)
    for problem in suite.problems(cases):
        row: report.Row = {
            "suite": name,
            "gpu": torch.cuda.get_device_name(),
            "chained": chained,
            "rounds": rounds,
            "name": problem.name,
            "shape": problem.shape,
            "dtype": str(problem.dtype).removeprefix("torch."),
            "flops": problem.flops,
            "bytes": round(problem.bytes),
            "results": measure(problem, {**suite.peers, report.OURS: suite.ours}, chained, rounds),
        }
        with output.open("a") as file:
            file.write(json.dumps(row) + "\n")
        print(report.progress_line(row), flush=True)
        rows.append(row)
    print(f"== {name} ({time.perf_counter() - start:.0f} s): {report.verdict(rows)}", flush=True)
    for line in report.failures(rows):
        print(f"   {line}", flush=True)
    return rows


@torch.no_grad()
def warm_suite(name: str, cases: Cases, part: int = 0, parts: int = 1) -> None:
    """Call each peer once on each shape, or on every `parts`-th, so that its kernels are on disk for the timed run."""
    # Importing vLLM makes Triton store its tuning choices too, and one made on a busy GPU would slow a peer.
    os.environ["TRITON_CACHE_AUTOTUNING"] = "0"
    suite, shapes, failures, start = SUITES[name], 0, {}, time.perf_counter()
    for problem in itertools.islice(suite.problems(replace(cases, cold_bytes=0)), part, None, parts):
        for peer, adapter in suite.peers.items():
            try:
                adapter(problem.inputs[0])()
            except Exception as error:
                failures[peer] = describe_failure(peer, error)
        shapes += 1
        torch.cuda.empty_cache()  # several of these processes may share the card
    torch.cuda.synchronize()
    print(f"== {name} ({time.perf_counter() - start:.0f} s): warmed {shapes} shapes", flush=True)
    for peer, result in failures.items():
        print(f"   {peer}: {report.reason(result)}", flush=True)


def warm_suites(names: Sequence[str], cases: Cases, processes: int) -> None:
    """The processes share out the shapes of each suite. They are spawned, as CUDA does not survive a fork."""
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        shares = [pool.submit(warm_suite, name, cases, part, processes) for name in names for part in range(processes)]
        for share in shares:
            share.result()
