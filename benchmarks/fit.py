"""Fits the cost model's rates to sweeps from `python -m benchmarks.sweep`. Needs no GPU."""

import argparse
import gzip
import json
import statistics
import zlib
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from gemmsmith._core.device import profile
from gemmsmith._select import cost
from gemmsmith._select.legal import is_accurate
from gemmsmith._select.query import Query

SWEEP = Path(__file__).with_name("sweep-h100.jsonl.gz")
FOLDS = 5
NEAR = 0.15  # times this far behind the best, in log terms, count a third as much
SHRINK = 0.002  # how firmly an instance is held to its family's rates

Times = dict[str, float]  # by "instance/splits"
Sweep = list[tuple[Query, Times]]


def read(paths: Iterable[Path]) -> Sweep:
    """Leaves out instances that the catalog no longer has."""
    known, sweep = profile("h100").manifest.instances, []
    for path in paths:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as lines:
            for row in map(json.loads, lines):
                if times := {name: time for name, time in row["micros"].items() if name.split("/")[0] in known}:
                    sweep.append((Query(*row["query"]), times))
    return sweep


def fit(sweep: Sweep, start: dict[str, Any], steps: int) -> dict[str, Any]:
    """Least squares on log times. Only the order within a shape decides, so a shape's common error counts little."""
    device = profile("h100")
    samples = defaultdict(list)
    for shape, (query, times) in enumerate(sweep):
        for entry, time in times.items():
            name, splits = entry.split("/")
            instance = device.manifest.instances[name]
            work = cost.MODELS[instance.family].work(instance, int(splits), query, device)
            samples[instance.family].append((work, cost.twin(name), shape, time, time / min(times.values())))

    families = {}
    for family, rows in samples.items():
        names = sorted({row[1] for row in rows})
        families[family] = (
            {key: torch.tensor([float(row[0][key]) for row in rows]) for key in rows[0][0]},
            names,
            torch.tensor([names.index(row[1]) for row in rows]),
            torch.tensor(list(start[family]["rates"].values())).log().requires_grad_(),
            torch.zeros(len(names), 2, requires_grad=True),
        )
    shapes, measured, behind = (torch.tensor([row[i] for rows in samples.values() for row in rows]) for i in (2, 3, 4))
    weights = 1 / (1 + 2 * behind.log() / NEAR)
    totals = weights.new_zeros(len(sweep)).index_add_(0, shapes, weights)
    shares = weights / totals[shapes]

    def loss() -> torch.Tensor:
        predicted = [
            cost.MODELS[family].micros(
                work,
                dict(zip(start[family]["rates"], rates.exp(), strict=True)),
                own[which, 0].exp(),
                3 * own[which, 1],
            )
            for family, (work, _, which, rates, own) in families.items()
        ]
        error = torch.cat(predicted).clamp(min=0.1).log() - measured.log()
        common = error.new_zeros(len(sweep)).index_add(0, shapes, error * shares)
        robust = ((error - 0.8 * common[shapes]).square() + 0.02**2).sqrt()
        return (robust * shares).sum() / len(sweep) + SHRINK * sum(each[4].square().sum() for each in families.values())

    parameters = [tensor for each in families.values() for tensor in each[3:]]
    optimizer = torch.optim.Adam(parameters, lr=0.03)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        schedule.step()
    return {
        family: {
            "rates": {
                key: float(f"{rate:.4g}")
                for key, rate in zip(start[family]["rates"], rates.exp().tolist(), strict=True)
            },
            "instances": {
                name: [round(float(speed.exp()), 3), round(3 * float(offset), 2)]
                for name, (speed, offset) in zip(names, own.detach(), strict=True)
            },
        }
        for family, (_, names, _, rates, own) in families.items()
    }


def regrets(sweep: Sweep, calibration: dict[str, Any]) -> Iterable[tuple[Query, str, float]]:
    """For each shape, in both accumulation modes: the choice, and how much slower it ran than the fastest."""
    device = profile("h100")
    for query, times in sweep:
        predicted = {}
        for entry in times:
            name, splits = entry.split("/")
            predicted[entry] = cost.predict(device.manifest.instances[name], int(splits), query, device, calibration)
        accurate = [entry for entry in times if is_accurate(device.manifest.instances[entry.split("/")[0]])]
        for entries in [list(times), accurate] if 0 < len(accurate) < len(times) else [list(times)]:
            chosen = min(entries, key=predicted.__getitem__)
            yield query, chosen, times[chosen] / min(times[entry] for entry in entries) - 1


def fold_of(query: Query) -> int:
    """All shapes of one layer share a fold."""
    return zlib.crc32(f"{query.n} {query.k}".encode()) % FOLDS


def _report(title: str, results: Iterable[tuple[Query, str, float]]) -> None:
    kinds = defaultdict(list)
    for query, _, regret in results:
        kinds[
            f"{query.groups} {query.dtype} x {query.w_dtype} {query.activation}".removesuffix(" none")
            + " blockwise" * query.blockwise
        ].append(regret)
    print(title)
    for kind, values in sorted(kinds.items()):
        print(f"  {kind:28} {len(values):4} choices, mean {statistics.mean(values):5.1%}, worst {max(values):4.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", type=Path, nargs="*", default=[SWEEP])
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--validate", action="store_true", help="write nothing; report regret on layers left out")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # the tensors are too small to share out
    sweep, start = read(arguments.sweeps), cost.calibration()
    if arguments.validate:
        results: list[tuple[Query, str, float]] = []
        for fold in range(FOLDS):
            fitted = fit([row for row in sweep if fold_of(row[0]) != fold], start, arguments.steps)
            results += regrets([row for row in sweep if fold_of(row[0]) == fold], fitted)
        _report("Time lost against the fastest instance, on layers left out of the fit:", results)
    else:
        fitted = fit(sweep, start, arguments.steps)
        cost.CALIBRATION.write_text(json.dumps(fitted, indent=1).replace("\n    ", " ").replace("\n   ]", " ]") + "\n")
        _report("Time lost against the fastest instance:", regrets(sweep, fitted))


if __name__ == "__main__":
    main()
