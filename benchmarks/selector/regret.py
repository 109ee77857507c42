"""How much the model's choices lose against the fastest instance that was timed."""

import functools
import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from gemmsmith._core.device import profile
from gemmsmith._core.manifest import shipped
from gemmsmith._core.query import Kind, Query
from gemmsmith._families.gemm import GemmInstance
from gemmsmith._select import hopper_cost
from gemmsmith._select.legal import by_kind, objection
from gemmsmith._select.tiling import Candidates, candidates_of

from .records import Sweep, Times

TOLERATED = 0.12


class Regret(NamedTuple):
    card: str
    query: Query  # with the accumulation that was asked for
    chosen: str  # of those that were timed
    best: str
    loss: float
    untimed: bool  # the model likes another candidate better still, which has no time


@functools.cache
def candidates_of_kind(kind: Kind, card: str = "h100") -> tuple[Candidates, dict[str, int]]:
    """And the place of each "instance/splits" among them."""
    device = profile(card)
    candidates = Candidates(candidates_of(by_kind(device)[kind]), device, None)
    return candidates, {f"{instance.name}/{splits}": i for i, (instance, splits) in enumerate(candidates.each)}


def _is_accurate(name: str) -> bool:
    instance = shipped().instances[name]
    return isinstance(instance, GemmInstance) and instance.is_accurate


def modes(query: Query, times: Times) -> Iterator[tuple[Query, Times]]:
    """With and without fast accumulation, where that changes what is legal."""
    yield query, times
    accurate = {candidate: time for candidate, time in times.items() if _is_accurate(candidate.partition("/")[0])}
    if 0 < len(accurate) < len(times):
        yield query._replace(fast_accum=False), accurate


def regrets(sweeps: dict[str, Sweep], fitted: dict[str, Any] | None = None) -> Iterator[Regret]:
    model_of = functools.cache(lambda candidates: hopper_cost.Model(candidates, fitted))
    for card, shape, all_times in ((card, *race) for card, sweep in sweeps.items() for race in sweep.items()):
        candidates, places = candidates_of_kind(shape.kind, card)
        micros, sensible = model_of(candidates).predict(shape)
        for query, times in modes(shape, all_times):
            chosen, best = (
                min(times, key=lambda candidate: micros[places[candidate]]),
                min(times, key=times.__getitem__),
            )
            better = (sensible & (micros < micros[places[chosen]])).nonzero()[0]
            untimed = any(not objection(candidates.each[i][0], query, candidates.device) for i in better)
            yield Regret(card, query, chosen, best, times[chosen] / times[best] - 1, untimed)


def kind_name(query: Query) -> str:
    name = f"{query.groups} {query.dtype} x {query.w_dtype} {query.activation}".removesuffix(" none")
    return name + " blockwise" * query.blockwise + " chained" * query.follows


def summary(results: Iterable[Regret]) -> str:
    cards: dict[str, dict[str, list[Regret]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        cards[result.card][kind_name(result.query)].append(result)
    return "\n\n".join(_table(card, kinds) for card, kinds in sorted(cards.items()))


def _table(card: str, kinds: dict[str, list[Regret]]) -> str:
    lines = [f"{card:32} choices   mean  worst  over {TOLERATED:.0%}  untimed"]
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
    return "\n".join(
        f"{each.loss:4.0%} {each.card}, {spell(each.query)}: {each.chosen}, not {each.best}" for each in ranked
    )
