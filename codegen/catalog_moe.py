"""The instances for routing, and for the stages around the GEMMs of a mixture of experts."""

from collections.abc import Iterator

from .families import Combine, Route, Rows, Sort
from .spec import Instance


def moe_stages() -> Iterator[Instance]:
    yield from (Route(experts=experts) for experts in (32, 128, 256, 512, 1024))
    yield from (Sort(step=step) for step in ("count", "place"))
    yield from (Combine(slots=slots, packs=packs) for slots, packs in ((1, 4), (2, 2), (4, 1), (8, 1)))
    yield from (Combine(scatter=True, slots=slots, packs=packs) for slots, packs in ((2, 2), (8, 1)))
    yield from (Combine(scatter=scatter, slots=1, packs=1, aligned=False) for scatter in (False, True))
    for out_dtype in ("e4m3", "any"):
        for source, widths in (("gather", (1, 4)), ("activate", (1, 2))):
            yield from (Rows(source=source, dtype="any", out_dtype=out_dtype, packs=packs) for packs in widths)
            yield Rows(source=source, dtype="any", out_dtype=out_dtype, packs=1, aligned=False)
