"""The instances that the catalog could spare, by the sweep, and the tiles that it lacks, by the cost model."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from codegen import catalog
from codegen.families import Wgmma
from codegen.spec import IllegalInstanceError
from gemmsmith._core.device import profile
from gemmsmith._core.query import Query
from gemmsmith._families import wgmma
from gemmsmith._families.gemm import Array
from gemmsmith._select import hopper_cost
from gemmsmith._select.tiling import Candidates, candidates_of

from .records import Sweep, Times
from .regret import candidates_of_kind, modes

MOST = 3  # for a kind
LEAST_GAIN = 0.003  # over all of its shapes
MOST_LOSS = 0.04


def _variants(like: Wgmma) -> Iterator[wgmma.Wgmma]:
    axes = {
        "schedule": ("cooperative", "pingpong", "split_k"),
        "cluster": ((1, 1), (2, 1), (1, 2)),
        "swap": (False, True),
        "promote": (False, True),
    }
    for wide, narrow, *values in itertools.product((64, 128, 256), range(16, 257, 16), *axes.values()):
        others = dict(zip(axes, values, strict=True))
        with contextlib.suppress(IllegalInstanceError):
            tile = (narrow, wide) if others["swap"] else (wide, narrow)
            yield wgmma.Wgmma(replace(like, tile=tile, **others).record())  # type: ignore[arg-type]


def _suggestions(queries: list[Query], specs: dict[str, Wgmma]) -> Iterator[str]:
    """Each is the best addition to the catalog and to those before it."""
    device = profile("h100")
    present = [instance for instance, _ in candidates_of_kind(queries[0].kind)[0].each]
    like = next((specs[each.name] for each in present if each.name in specs), None)
    instances = list({each.name: each for each in (*present, *(_variants(like) if like else ()))}.values())
    candidates = Candidates(candidates_of(instances), device, None)
    starts, accurate = np.flatnonzero(candidates.splits == 1), np.array([each.is_accurate for each in instances])

    def predict(model: hopper_cost.Model) -> Array:
        rows = (np.where(sensible, micros, np.inf) for micros, sensible in map(model.predict, queries))
        times = np.array([np.minimum.reduceat(row, starts) for row in rows])
        return times if accurate.all() else np.concatenate([times, np.where(accurate, times, np.inf)])

    # The correction knows little of tiles unlike any that were timed, so a gain must also show without it.
    fitted = hopper_cost.calibration()
    plain = fitted | {"outputs": {limit: [0] * len(row) for limit, row in fitted["outputs"].items()}}
    times = np.array([predict(hopper_cost.Model(candidates, each)) for each in (fitted, plain)])
    best = times[..., : len(set(present))].min(-1)
    for _ in range(MOST):
        gains = np.maximum(best[..., None] / times - 1, 0).min(0)
        if (own := gains[:, (first := gains.mean(0).argmax())]).mean() < LEAST_GAIN:
            return
        yield f"{own.mean():6.1%} {own.max():6.0%} {(own > 0.03).mean():12.0%}  {instances[first].name}"
        best = np.minimum(best, times[..., first])


def _by_kind(sweep: Sweep) -> list[list[Query]]:
    kinds = defaultdict(list)
    for query in sweep:
        kinds[query.kind].append(query)
    return [kinds[kind] for kind in sorted(kinds)]


def missing_tiles(sweep: Sweep) -> str:
    specs = {each.name: each for each in catalog.shipped() if isinstance(each, Wgmma)}
    lines = (line for queries in _by_kind(sweep) for line in _suggestions(queries, specs))
    return "\n".join(["Predicted gains of tiles that the catalog lacks", "  mean   most  shapes by 3%", *lines])


def _spare(races: list[Times]) -> Iterator[str]:
    """Each is the least missed of those that remain."""
    names = sorted({candidate.partition("/")[0] for times in races for candidate in times})
    losses = np.full((len(races), len(names)), np.inf)
    for row, times in zip(losses, races, strict=True):
        for candidate in sorted(times, key=times.__getitem__, reverse=True):
            row[names.index(candidate.partition("/")[0])] = times[candidate] / min(times.values()) - 1
    while len(names) > 1:
        first, second = np.sort(losses)[:, :2].T
        won = losses.argmin(1)[:, None] == np.arange(len(names))
        most, total = np.where(won, second[:, None], 0).max(0), np.where(won, (second - first)[:, None], 0).sum(0)
        if most[spare := int(np.where(most <= MOST_LOSS, total, np.inf).argmin())] > MOST_LOSS:
            return
        timed, wins = np.isfinite(losses[:, spare]).sum(), won[:, spare].sum()
        yield f"{timed:5} {wins:5} {total[spare] / len(races):6.2%} {most[spare]:6.1%}  {names.pop(spare)}"
        losses = np.delete(losses, spare, 1)


def spare_instances(sweep: Sweep) -> str:
    kinds = ([times for query in queries for _, times in modes(query, sweep[query])] for queries in _by_kind(sweep))
    title = f"Instances that can go together, with no shape losing over {MOST_LOSS:.0%}"
    return "\n".join([title, "timed  wins   mean   most", *(line for races in kinds for line in _spare(races))])
