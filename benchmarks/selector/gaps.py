"""Where the catalog seems to lack a tile, by the cost model's own predictions."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gemmsmith._core.device import profile
from gemmsmith._core.manifest import Instance
from gemmsmith._select import cost
from gemmsmith._select.legal import is_accurate, wanted
from gemmsmith._select.query import Query
from gemmsmith._select.ways import Ways, ways_of

from codegen import catalog
from codegen.families import Wgmma
from codegen.spec import IllegalInstanceError

from .records import Sweep
from .regret import kind_name, ways_of_kind

MOST = 3  # for a kind
LEAST_GAIN = 0.003  # over all of its shapes


def _variants(like: Wgmma) -> Iterator[Instance]:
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
            yield Instance(**replace(like, tile=tile, **others).record())  # type: ignore[arg-type]


def _suggestions(queries: list[Query], specs: dict[str, Wgmma]) -> Iterator[str]:
    """Each is the best addition to the catalog and to those before it."""
    device = profile("h100")
    present = [instance for instance, _ in ways_of_kind(wanted(queries[0], device))[0].each]
    like = next((specs[each.name] for each in present if each.name in specs), None)
    instances = list({each.name: each for each in (*present, *(_variants(like) if like else ()))}.values())
    ways = Ways((way for instance in instances for way in ways_of(instance)), device, None)
    model, starts = cost.Model(ways), np.flatnonzero(ways.splits == 1)
    times = np.array([np.minimum.reduceat(np.where(*model.predict(each)[::-1], np.inf), starts) for each in queries])
    if not all(accurate := list(map(is_accurate, instances))):
        times = np.concatenate([times, np.where(accurate, times, np.inf)])
    best = times[:, : len(set(present))].min(1)
    for _ in range(MOST):
        gains = np.maximum(best[:, None] / times - 1, 0)
        if (own := gains[:, (first := gains.mean(0).argmax())]).mean() < LEAST_GAIN:
            return
        yield f"{own.mean():6.1%} {own.max():6.0%} {(own > 0.03).mean():12.0%}  {instances[first].name}"
        best = np.minimum(best, times[:, first])


def missing_tiles(sweep: Sweep) -> str:
    kinds = defaultdict(list)
    for query in sweep:
        kinds[kind_name(query._replace(follows=False)), query.layout].append(query)
    specs = {each.name: each for each in catalog.shipped() if isinstance(each, Wgmma)}
    lines = (line for kind in sorted(kinds) for line in _suggestions(kinds[kind], specs))
    return "\n".join(["Predicted gains of tiles that the catalog lacks", "  mean   most  shapes by 3%", *lines])
