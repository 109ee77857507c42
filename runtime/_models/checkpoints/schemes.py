"""What a `quantization_config` says, in the same terms for every library that writes one."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn

from ..._core.vocabulary import BLOCK
from ..choice import matches

BLOCKS = [BLOCK, BLOCK]

Inputs = Literal["dynamic", "static", "16-bit"]


def refuse(what: str) -> NoReturn:
    raise ValueError(f"the checkpoint uses {what}, which gemmsmith lacks; docs/checkpoints.md lists what it loads")


def covers(pattern: str, name: str) -> bool:
    """`pattern` is a regular expression after "re:", or names the module or one above it, with shell wildcards."""
    if pattern.startswith("re:"):
        return re.match(pattern.removeprefix("re:"), name) is not None
    return matches(name, pattern)


@dataclass(frozen=True)
class Rule:
    """How some layers are quantized."""

    codes: str  # "fp8", "int8", "int4", "mxfp4" or "nvfp4"
    inputs: Inputs = "16-bit"
    group_size: int | None = None  # of integer or FP8 codes
    blocks: bool = False  # weights may have a scale for each block of 128 x 128
    targets: tuple[str, ...] = ()  # they choose among rules, and one without any takes the other layers

    @property
    def format(self) -> str:
        if self.inputs == "16-bit":
            return f"{self.codes}_weights"
        return self.codes if self.codes != "fp8" else "fp8_block" if self.blocks else "fp8_rowwise"

    def aims_at(self, name: str) -> bool:
        return any(covers(target, name) for target in self.targets)


@dataclass(frozen=True)
class Scheme:
    """What the tensors cannot tell. They themselves show which layers are quantized, and with which codes."""

    rules: tuple[Rule, ...] = (Rule("fp8", "dynamic"),)
    ignore: tuple[str, ...] = ()  # only for `format_of`, which has no tensors to look at
    widened: tuple[str, ...] = ()  # what the checkpoint would quantize at run time, and gemmsmith leaves in 16 bits
    cache_scales: bool = False  # attention layers may hold scales for a quantized KV cache
    gptq_v2: bool = False
    own: bool = False  # gemmsmith wrote it, so weights may be those of a PackedWeight
    scale_ub: float | None = None
    options: dict[str, dict[str, Any]] = field(default_factory=dict)  # keywords of single layers

    def rules_for(self, name: str, codes: Collection[str]) -> list[Rule]:
        """The rules with such codes that may apply to a layer, named as in the checkpoint."""
        rules = [rule for rule in self.rules if rule.codes in codes]
        if len(rules) < 2:
            return rules
        return [rule for rule in rules if rule.aims_at(name)] or [rule for rule in rules if not rule.targets] or rules

    def format_of(self, layer: str) -> str | None:
        """The format that the config states for a linear layer or experts, or None if they stay in 16 bits."""
        names = [layer, f"{layer}.0.down_proj"] if layer.endswith("experts") else [layer]
        if any(covers(pattern, name) for pattern in self.ignore for name in names):
            return None
        aimed = [rule for rule in self.rules if any(map(rule.aims_at, names))]
        return next((rule.format for rule in (*aimed, *(rule for rule in self.rules if not rule.targets))), None)
