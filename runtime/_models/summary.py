"""The report of `convert`: what is quantized in a model, what is not, and why."""

import re
from collections import defaultdict
from collections.abc import Mapping

from torch.nn import Module

from .parameter_count import quantized_elements
from .recipe import format_of_layer

MOST_NAMES = 4


def summary(model: Module, left: Mapping[str, str]) -> str:
    """`left` gives the reason for each module that stayed as it was."""
    quantized: dict[str, dict[str, int]] = defaultdict(dict)
    unquantized: dict[str, dict[str, int]] = defaultdict(dict)
    counted: set[int] = set()  # tied weights count once
    for name, layer in model.named_modules():
        own = [each for each in layer.parameters(recurse=False) if id(each) not in counted]
        counted.update(map(id, own))
        size = quantized_elements(layer) + sum(each.numel() for each in own)
        if format := format_of_layer(layer):
            quantized[format.name][name] = size
        elif name in left:
            unquantized[left[name]][name] = size
    total = sum(each.numel() for each in model.parameters()) + sum(map(quantized_elements, model.modules()))

    def share(*groups: dict[str, int]) -> str:
        return f"{sum(sum(sizes.values()) for sizes in groups) / max(total, 1):.1%}"

    lines = [f"Quantized {share(*quantized.values())} of {total:,} parameters."]
    for heading, groups in (("converted to", quantized), ("left:", unquantized)):
        for label, sizes in sorted(groups.items(), key=lambda item: -sum(item[1].values())):
            lines.append(f"{share(sizes):>8} {heading} {label} ({_listed(sizes)})")
    return "\n".join(lines)


def _listed(sizes: dict[str, int]) -> str:
    """The largest kinds of layer, each under a name that `ignore` takes."""
    kinds: dict[str, list[int]] = defaultdict(list)
    for name, size in sizes.items():
        kinds[re.sub(r"^.*\.\d+\.(?=\D)", "", name) or "model"].append(size)
    ordered = sorted(kinds, key=lambda kind: -sum(kinds[kind]))
    named = [kind if len(kinds[kind]) == 1 else f"{len(kinds[kind])} x {kind}" for kind in ordered[:MOST_NAMES]]
    others = sum(len(kinds[kind]) for kind in ordered[MOST_NAMES:])
    return ", ".join(named) + (f" and {others} more" if others else "")
