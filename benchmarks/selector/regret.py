"""How much the model's choices lose against the fastest instance that was timed."""

import functools
import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from gemmsmith._core.device import profile
from gemmsmith._core.manifest import shipped
from gemmsmith._select import cost
from gemmsmith._select.legal import Kind, by_kind, is_accurate, objection, wanted
from gemmsmith._select.query import Query
from gemmsmith._select.ways import Ways, ways_of

from .records import Sweep, Times

TOLERATED = 0.12


class Regret(NamedTuple):
    query: Query  # with the accumulation that was asked for
    chosen: str  # of those that were timed
    best: str
    loss: float
    untimed: bool  # the model likes another way better still, which has no time


@functools.cache
def ways_of_kind(kind: Kind) -> tuple[Ways, dict[str, int]]:
    """And the place of each "instance/splits" among them."""
    device = profile("h100")
    ways = Ways((way for instance in by_kind(device)[kind] for way in ways_of(instance)), device, None)
    return ways, {f"{instance.name}/{splits}": i for i, (instance, splits) in enumerate(ways.each)}


def modes(query: Query, times: Times) -> Iterator[tuple[Query, Times]]:
    """With and without fast accumulation, where that changes what is legal."""
    yield query, times
    accurate = {way: time for way, time in times.items() if is_accurate(shipped().instances[way.partition("/")[0]])}
    if 0 < len(accurate) < len(times):
        yield query._replace(fast_accum=False), accurate


def regrets(sweep: Sweep, fitted: dict[str, Any] | None = None) -> Iterator[Regret]:
    device, model_of = profile("h100"), functools.cache(lambda ways: cost.Model(ways, fitted))
    for shape, all_times in sweep.items():
        ways, places = ways_of_kind(wanted(shape, device))
        micros, sensible = model_of(ways).predict(shape)
        for query, times in modes(shape, all_times):
            chosen, best = min(times, key=lambda way: micros[places[way]]), min(times, key=times.__getitem__)
            better = (sensible & (micros < micros[places[chosen]])).nonzero()[0]
            untimed = any(not objection(ways.each[i][0], query, device) for i in better)
            yield Regret(query, chosen, best, times[chosen] / times[best] - 1, untimed)


def kind_name(query: Query) -> str:
    name = f"{query.groups} {query.dtype} x {query.w_dtype} {query.activation}".removesuffix(" none")
    return name + " blockwise" * query.blockwise + " chained" * query.follows


def summary(results: Iterable[Regret]) -> str:
    kinds = defaultdict(list)
    for result in results:
        kinds[kind_name(result.query)].append(result)
    lines = [f"{'':32} choices   mean  worst  over {TOLERATED:.0%}  untimed"]
    for kind, some in [*sorted(kinds.items()), ("all", list(itertools.chain(*kinds.values())))]:
        losses = [each.loss for each in some]
        lines.append(
            f"{kind:32} {len(some):7} {statistics.mean(losses):6.1%} {max(losses):6.1%} "
            f"{sum(loss > TOLERATED for loss in losses):9} {sum(each.untimed for each in some):8}"
        )
    return "\n".join(lines)


def spell(query: Query) -> str:
    groups = f" in {query.group_count} groups" * (query.groups != "dense")
    return f"{kind_name(query)} {query.layout} {query.m} x {query.n} x {query.k}{groups}"


def worst(results: Iterable[Regret], count: int) -> str:
    ranked = sorted(results, key=lambda each: -each.loss)[:count]
    return "\n".join(f"{each.loss:4.0%} {spell(each.query)}: {each.chosen}, not {each.best}" for each in ranked)
