"""The arguments of `python -m gemmsmith check`, its progress and its report."""

import argparse
import contextlib
import fnmatch
import os
import platform
import sys
import time
from collections import Counter
from collections.abc import Iterator

from ..arguments import count
from .pool import Outcome, run_cases
from .worker import PASSED, Ready, Setup

MAX_DEFAULT_WORKERS = 4  # each holds a GPU context and up to a gigabyte of tensors
LOG_STEPS = 20  # lines of progress, where it cannot overwrite one


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, workers = parser.add_argument, min(len(os.sched_getaffinity(0)), MAX_DEFAULT_WORKERS)
    add("--match", action="append", metavar="GLOB", help="only the cases with such names; may be repeated")
    add("--workers", type=count, default=workers, help="processes that share the GPU; default: %(default)s")
    add("--timeout", type=count, default=60, help="seconds after which a case counts as hung; default: %(default)s")


class _Tally:
    """The chosen cases, and what has come of them so far."""

    def __init__(self, patterns: list[str] | None) -> None:
        self.patterns, self.start = patterns, time.monotonic()
        self.description: list[str] = []
        self.subjects: dict[str, str] = {}
        self.outcomes: list[Outcome] = []

    def choose(self, ready: Ready) -> list[str]:
        chosen: set[str] = set()
        for pattern in self.patterns or ["*"]:
            if not (found := fnmatch.filter(ready.subjects, pattern)):
                raise ValueError(f"no case matches {pattern!r}; their names are like {next(iter(ready.subjects))}")
            chosen.update(found)
        self.description = ready.description
        self.subjects = {name: subject for name, subject in ready.subjects.items() if name in chosen}
        return list(self.subjects)

    @property
    def failures(self) -> list[Outcome]:
        return sorted(each for each in self.outcomes if each.status != PASSED)

    def add(self, outcome: Outcome) -> None:
        self.outcomes.append(outcome)
        done, total, in_place = len(self.outcomes), len(self.subjects), sys.stderr.isatty()
        clear = "\r\033[K" * in_place
        if outcome.status != PASSED:
            print(f"{clear}{outcome.status}: {outcome.name}", file=sys.stderr)
        if in_place or done * LOG_STEPS // total > (done - 1) * LOG_STEPS // total:
            line = f"{clear}{done} of {total} checked, {len(self.failures)} failed"
            print(line, end="" if in_place else "\n", file=sys.stderr, flush=True)

    def report(self, version: str) -> Iterator[str]:
        yield f"gemmsmith {version}, Python {platform.python_version()}, {platform.platform()}"
        yield from self.description
        if self.patterns:
            yield f"only the cases that match {' or '.join(self.patterns)}"
        yield ""
        passed = Counter(self.subjects[each.name] for each in self.outcomes if each.status == PASSED)
        for subject, total in Counter(self.subjects.values()).items():
            yield f"{subject:16}{passed[subject]:5} of {total} passed"
        for name, status, detail, kernels in self.failures:
            yield f"\n{status.upper()} {name}\n  {detail}"
            if set(kernels) - {name}:
                yield f"  its kernels, the latest first: {', '.join(dict.fromkeys(reversed(kernels)))}"
        left = len(self.subjects) - len(self.outcomes)
        counts = f"{passed.total()} passed, {len(self.failures)} failed" + f", {left} not run" * (left > 0)
        yield f"\n{counts}, in {time.monotonic() - self.start:.0f} s"


def run(arguments: argparse.Namespace, version: str, setup: Setup = contextlib.nullcontext) -> None:
    """Prints the report, also when it is cut short, and exits with status 1 unless every case passed."""
    tally = _Tally(arguments.match)
    print("starting the workers", file=sys.stderr)
    outcomes = run_cases(tally.choose, arguments.workers, arguments.timeout, setup)
    try:
        with contextlib.closing(outcomes):
            for outcome in outcomes:
                tally.add(outcome)
    except KeyboardInterrupt:
        sys.exit("interrupted")
    finally:
        if tally.subjects:
            print(file=sys.stderr)
            print("\n".join(tally.report(version)), flush=True)
    if tally.failures:
        sys.exit(1)
