"""Relates the names of a checkpoint's tensors to the model's, by transformers' own table of conversions."""

import copy
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from transformers.core_model_loading import WeightConverter, WeightRenaming

from ..tree import join

# What follows the name of a layer, in split experts and in a PackedWeight.
WITHIN_LAYER = re.compile(r"\.(\d+\.(gate_proj|up_proj|down_proj|w[123])|weight|gate_up|down)\.\w+$")
WITHHELD = "gemmsmith_reads_this"


def owners(name: str) -> tuple[str, str]:
    """The modules that a tensor of this name may belong to."""
    return name.rpartition(".")[0], WITHIN_LAYER.sub("", name)


class Names:
    def __init__(self, model: Any, transforms: list[Any]) -> None:
        own = copy.deepcopy(transforms)  # matching marks a transform as used
        self._renamings = [each for each in own if isinstance(each, WeightRenaming)]
        self._converters = [each for each in own if isinstance(each, WeightConverter)]
        self._prefix = model.base_model_prefix
        self._tensors = set(model.state_dict())
        self._modules = {name for name, _ in model.named_modules(remove_duplicate=False) if name}

    def in_model(self, key: str) -> str:
        """The model's name for a stored tensor, also for one that only a quantized layer has."""
        return next(filter(self._has_place, self._candidates(key)), None) or self.renamed(key)

    def converted(self, name: str) -> tuple[list[str], str] | None:
        """The operations by which transformers would rearrange a tensor, and the name of their first result."""
        for converter in self._converters:
            result, pattern = converter.rename_source_key(name)
            if pattern is not None:
                return [type(each).__name__ for each in converter.operations], result
        return None

    def is_loaded(self, name: str) -> bool:
        return any(each in self._tensors for each in self._prefixed(name))

    def renamed(self, key: str) -> str:
        for renaming in self._renamings:
            key, _ = renaming.rename_source_key(key)
        return key

    def _prefixed(self, name: str) -> tuple[str, ...]:
        return name, join(self._prefix, name), name.removeprefix(f"{self._prefix}.")

    def _candidates(self, key: str) -> Iterator[str]:
        yield from self._prefixed(self.renamed(key))
        owner, _, last = key.rpartition(".")  # some renamings know only the weight
        yield from self._prefixed(self.renamed(join(owner, "weight")).removesuffix("weight") + last)
        yield from self._prefixed(key)

    def _has_place(self, name: str) -> bool:
        return name in self._tensors or not self._modules.isdisjoint(owners(name))


class Withholding(WeightRenaming):
    """Keeps transformers from loading the tensors that we read, by giving them all one name that it ignores."""

    def __init__(self, keys: Collection[str]) -> None:
        super().__init__(WITHHELD, WITHHELD)
        self._keys = keys

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return WITHHELD if source_key in self._keys else source_key, None


def sparing(transforms: Iterable[Any], layers: Collection[str]) -> list[Any]:
    """The transforms less those that would split, join or permute the saved tensors of a quantized layer."""

    def rearranges(converter: Any) -> bool:
        try:
            reverse = converter.reverse_transform()
        except NotImplementedError:  # then saving does not apply it
            return False
        keys = (join(layer, key) for layer in layers for key in ("weight", "bias", "gate_up", "down"))
        return any(reverse.rename_source_key(key)[1] is not None for key in keys)

    return [each for each in transforms if not (isinstance(each, WeightConverter) and rearranges(each))]
