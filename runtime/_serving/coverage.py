"""Which layers of a served model run on gemmsmith, and why the others stay on the engine's own kernels."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from .._core.device import card
from .._core.vocabulary import BLOCK
from .._formats.availability import require_kernels


class Declined(Exception):
    """A layer stays on the engine's kernels. The message is the reason, worded to follow "stay on vLLM's kernels:"."""


def require_tested(engine: str, version: str, tested: Collection[str]) -> None:
    """`tested` holds versions or their beginnings, so "0.26" admits 0.26.1 and 0.26.0+cu130."""
    parts = version.partition("+")[0].split(".")
    if not any(parts[: each.count(".") + 1] == each.split(".") for each in tested):
        raise Declined(f"{engine} {version} is untested, unlike {' and '.join(tested)}")


def scheme_of(layer: Any) -> Any:
    """The object that runs a layer. The methods of compressed-tensors and Quark pass each call on to a scheme."""
    return getattr(layer, "scheme", None) or layer.quant_method


def require_known_blocks(shape: Sequence[int] | None) -> None:
    if shape and tuple(shape) != (BLOCK, BLOCK):
        raise Declined(f"the scales are for blocks of {' x '.join(map(str, shape))}")


def require_gpu_kernels(w_dtype: str, blockwise: bool = False) -> None:
    """For the current GPU. `w_dtype` is an element type's name in the vocabulary, such as "e4m3" or "bf16"."""
    if not torch.cuda.is_available():
        raise Declined("there is no GPU")
    try:
        require_kernels(card(torch.cuda.current_device()), "the layer", w_dtype, blockwise)
    except RuntimeError as error:
        raise Declined(str(error)) from None


class Coverage:
    """Counts a model's layers for the one line that is logged at start-up."""

    def __init__(self, engine: str) -> None:
        self.engine = engine
        self._layers: Counter[tuple[str, str | None]] = Counter()

    def attempt(self, kind: str, take_over: Callable[..., None], *arguments: Any) -> bool:
        """Counts a layer of a `kind` such as "expert". It is ours unless `take_over` declines it."""
        declined = None
        try:
            take_over(*arguments)
        except Declined as reason:
            declined = str(reason)
        self._layers[kind, declined] += 1
        return declined is None

    def line(self) -> str:
        totals: Counter[str] = Counter()
        for (kind, _), count in self._layers.items():
            totals[kind] += count
        shares = [f"{self._layers[kind, None]} of {total} {kind} layers" for kind, total in sorted(totals.items())]
        reasons = [
            f"{count} {kind} {'layer stays' if count == 1 else 'layers stay'} on {self.engine}'s kernels: {reason}"
            for (kind, reason), count in self._layers.items()
            if reason is not None
        ]
        listed = " and ".join(filter(None, [", ".join(shares[:-1]), *shares[-1:]]))
        return "; ".join([f"gemmsmith runs {listed or 'no layers'}", *reasons])
