"""Fits the cost model to sweeps from `python -m benchmarks.sweep`. Needs no GPU."""

import argparse
import functools
import json
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from gemmsmith._core.device import profile
from gemmsmith._core.query import Query
from gemmsmith._families.gemm import calibration_name
from gemmsmith._select import hopper_cost, hopper_factors
from gemmsmith._select.paths import quantize_micros

from .selector import gaps, records, regret
from .selector.records import Sweep, Times

FOLDS = 5
HIDDEN = 64
BATCH = 200  # shapes
NEAR = 0.075  # a time this far behind the best, in log terms, counts half as much
JITTER = 0.03  # of what the hidden units see of a shape, which keeps them from learning it by heart
DOUBT = 0.025  # a candidate that is predicted this much slower is taken to be chosen e times less often
BLAME = 30  # the weight of a chosen candidate's error, for each unit of log time that choosing it loses

_instance_factors = functools.cache(hopper_factors.instance_factors)


class Shape(NamedTuple):
    """A column for each candidate that was timed."""

    factors: list[str]
    logs: Any
    instances: list[str]
    measured: Any  # logarithms
    behind: Any  # the best of each accumulation, as a row; infinite for what that does not allow


@functools.cache
def _logs(card: str, query: Query, timed: tuple[str, ...]) -> tuple[list[str], Any]:
    candidates, places = regret.candidates_of_kind(query.kind, card)
    factors = _instance_factors(candidates)
    factors = factors | hopper_factors.tiling_factors(candidates, factors["resident"], candidates.tiling(query), query)
    shared = hopper_factors.query_factors(query)
    own = hopper_cost.logarithms(factors.values())[:, [places[candidate] for candidate in timed]]
    return [*factors, *shared], np.concatenate(
        [own, hopper_cost.logarithms(shared.values())[:, None].repeat(len(timed), 1)]
    )


def _shape(card: str, query: Query, times: Times) -> Shape:
    # A chained product is timed with its quantizer, which paths.py adds to the prediction.
    quantizing = query.follows * quantize_micros(query.m, query.k, profile(card))
    measured = np.log(np.maximum(np.array(list(times.values())) - quantizing, 1))
    first, *others = (some for _, some in regret.modes(query, times))
    behind = [
        np.log([some.get(candidate, np.inf) for candidate in times]) - np.log(min(some.values()))
        for some in (first, others[0] if others else first)
    ]
    instances = [calibration_name(candidate.partition("/")[0]) for candidate in times]
    return Shape(*_logs(card, query, tuple(times)), instances, measured, np.array(behind))


class Batch:
    def __init__(self, shapes: list[Shape], instances: dict[str, int]) -> None:
        self.logs, self.measured, behind = (
            torch.tensor(np.concatenate([getattr(each, name) for each in shapes], -1)).float()
            for name in ("logs", "measured", "behind")
        )
        self.products = torch.tensor(hopper_cost.powers(shapes[0].factors)).float() @ self.logs
        self.instance = torch.tensor([instances[name] for each in shapes for name in each.instances])
        self.shape = torch.tensor([i for i, each in enumerate(shapes) for _ in each.instances])
        self.count, self.legal, self.behind = len(shapes), behind.isfinite(), behind.nan_to_num(posinf=0)
        self.weights = self.shares(1 / (1 + behind.amin(0) / NEAR))

    def totals(self, values: torch.Tensor) -> torch.Tensor:
        """Over each candidate's shape."""
        return (
            values.new_zeros(*values.shape[:-1], self.count)
            .index_add(-1, self.shape, values)
            .index_select(-1, self.shape)
        )

    def shares(self, values: torch.Tensor) -> torch.Tensor:
        return values / self.totals(values)

    def loss(self, predicted: torch.Tensor) -> torch.Tensor:
        """The error in log times, and the time that choices would lose. Large ones of either count extra."""
        error = predicted.log() - self.measured
        common = self.totals(error * self.weights)
        apart = (error - 0.8 * common).square()  # only the order within a shape decides between instances
        chosen = self.shares(((common - error - self.behind) / DOUBT).clamp(-40, 40).exp() * self.legal)
        lost = (chosen * (self.behind + 10 * self.behind.square())).mean(0)
        # A slow candidate has little weight, and once surely chosen gives `lost` no slope. So its error counts extra.
        stakes = self.weights + BLAME * (chosen * self.behind).mean(0).detach()
        return ((apart + DOUBT**2).sqrt() * self.weights + 10 * apart * stakes + lost / 3).sum() / self.count


def _rounded(values: torch.Tensor) -> Any:
    return np.vectorize(lambda value: float(f"{value:.4g}"))(values.detach().numpy()).tolist()


def fit(sweeps: dict[str, Sweep], steps: int) -> dict[str, Any]:
    """It starts from the families' guesses, never from an earlier fit."""
    torch.manual_seed(0)
    shapes = [_shape(card, *race) for card, sweep in sweeps.items() for race in sweep.items()]
    instances = {name: i for i, name in enumerate(sorted({name for each in shapes for name in each.instances}))}
    parts = torch.randperm(len(shapes)).tensor_split(-(-len(shapes) // BATCH))
    batches = [Batch([shapes[i] for i in part], instances) for part in parts]

    # The hidden units see each factor about its mean, within four units. What never varied, they do not see.
    logs = torch.cat([batch.logs for batch in batches], 1)
    mean, spread = logs.mean(1), logs.std(1)
    scale = torch.where(spread > 0.01, 1 / spread.maximum((logs - mean[:, None]).abs().amax(1) / 4), 0)
    scale[[shapes[0].factors.index(name) for name in hopper_factors.UNSEEN]] = 0
    guesses, own_powers = (
        torch.tensor(list(hopper_cost.RATES.values())),
        torch.tensor(hopper_cost.powers(hopper_cost.OWN)).float(),
    )
    places = tuple(
        torch.tensor([(hopper_cost.LIMITS.index(a), hopper_cost.PRODUCTS.index(b)) for a, b in hopper_cost.RATES]).T
    )
    rates, own, inputs, bias, outputs = parameters = (
        torch.zeros(len(guesses)),  # logarithms of how far each is from its guess
        torch.zeros(len(hopper_cost.OWN), len(instances)),
        torch.randn(HIDDEN, len(mean)) * 0.07,
        torch.zeros(HIDDEN),
        torch.zeros(len(hopper_cost.LIMITS), HIDDEN),
    )
    for tensor in parameters:
        tensor.requires_grad_()

    groups: list[dict[str, Any]] = [
        {"params": parameters[:2], "lr": 0.02, "weight_decay": 0},
        {"params": parameters[2:]},
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.99), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for step in range(steps):
        batch, weights = batches[step % len(batches)], inputs * scale
        shifts = bias[:, None] + inputs @ (JITTER * torch.randn(len(mean), batch.count)) - (weights @ mean)[:, None]
        predicted = hopper_cost.micros(
            torch.addmm(batch.products, own_powers, own.index_select(1, batch.instance)),
            torch.addmm(shifts.index_select(1, batch.shape), weights, batch.logs),
            torch.zeros(len(hopper_cost.LIMITS), len(hopper_cost.PRODUCTS)).index_put(places, guesses * rates.exp()),
            outputs,
            torch,
        )
        optimizer.zero_grad()
        (batch.loss(predicted) + 2e-3 * own.square().sum() + 1e-5 * rates.square().sum()).backward()
        optimizer.step()
        schedule.step()

    found, weights = dict(zip(hopper_cost.RATES, _rounded(guesses * rates.exp()), strict=True)), inputs * scale
    return {
        "rates": {limit: {b: rate for (a, b), rate in found.items() if a == limit} for limit in hopper_cost.LIMITS},
        "instances": dict(zip(instances, _rounded(own.exp().T), strict=True)),
        "inputs": dict(zip(shapes[0].factors, _rounded(weights.T), strict=True))
        | dict.fromkeys(hopper_cost.OWN, [0] * HIDDEN),
        "bias": _rounded(bias - weights @ mean),
        "outputs": dict(zip(hopper_cost.LIMITS, _rounded(outputs), strict=True)),
    }


def fold_of(query: Query) -> int:
    """All shapes of one layer share a fold."""
    return zlib.crc32(f"{query.n} {query.k}".encode()) % FOLDS


def _only(sweeps: dict[str, Sweep], wanted: Callable[[Query], bool]) -> dict[str, Sweep]:
    return {card: {query: sweep[query] for query in sweep if wanted(query)} for card, sweep in sweeps.items()}


def held_out(sweeps: dict[str, Sweep], fold: int, steps: int) -> list[regret.Regret]:
    fitted = fit(_only(sweeps, lambda query: fold_of(query) != fold), steps)
    return list(regret.regrets(_only(sweeps, lambda query: fold_of(query) == fold), fitted))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fit", description=__doc__)
    parser.add_argument("sweeps", type=Path, nargs="*", default=records.stored())
    parser.add_argument("--steps", type=int, default=10000)
    parser.add_argument("--worst", type=int, default=5, help="how many of the worst choices to list")
    parser.add_argument("--doubts", type=Path, help="writes shapes that lose 8%% or lack a time, for `sweep --again`")
    instead = parser.add_argument_group("instead of fitting").add_mutually_exclusive_group()
    instead.add_argument("--validate", action="store_true", help="fit without each fifth of the layers, and score that")
    instead.add_argument("--score", action="store_true", help="score the present calibration")
    instead.add_argument("--catalog", action="store_true", help="list spare instances and missing tiles")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # the tensors are too small to share out
    torch.set_flush_denormal(True)
    sweeps = records.read(arguments.sweeps)
    print(records.provenance(arguments.sweeps), end="\n\n")
    if arguments.catalog:
        sweep = max(sweeps.values(), key=len)
        return print(gaps.spare_instances(sweep), gaps.missing_tiles(sweep), sep="\n\n")
    if arguments.validate:
        results = [each for fold in range(FOLDS) for each in held_out(sweeps, fold, arguments.steps)]
    elif arguments.score:
        results = list(regret.regrets(sweeps))
    else:
        fitted = fit(sweeps, arguments.steps)
        text = re.sub(r"\[[^]]*]", lambda row: json.dumps(json.loads(row[0])), json.dumps(fitted, indent=1))
        hopper_cost.CALIBRATION.write_text(text + "\n")
        results = list(regret.regrets(sweeps, fitted))
    print("Time lost against the fastest instance" + ", on layers left out of the fit" * arguments.validate)
    print(regret.summary(results), regret.worst(results, arguments.worst), sep="\n")
    if arguments.doubts:
        doubted = {each.query._replace(fast_accum=True) for each in results if each.loss >= 0.08 or each.untimed}
        races = _only(sweeps, doubted.__contains__).items()
        arguments.doubts.write_text(
            "".join(records.Row(*race, card).line() for card, own in races for race in own.items())
        )
    return None


if __name__ == "__main__":
    main()
