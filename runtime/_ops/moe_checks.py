"""Argument checks that routing, the stages and the layer share."""

from collections.abc import Collection
from typing import Any

import torch

from .._core.view import View
from . import checks

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu2", "swiglu_clamped")


def choice(name: str, value: Any, allowed: Collection[str]) -> None:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {value!r}")
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(allowed)}, not {value!r}")


def number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a float, not {value!r}")
    if not abs(value) <= torch.finfo(torch.float32).max:
        raise ValueError(f"{name} must be finite in float32, not {value}")
    return float(value)


def only_for(owner: str, chosen: str, **options: Any) -> None:
    """Refuses the options of another method or activation."""
    for name, value in options.items():
        if value is not None and chosen != owner:
            raise ValueError(f"{name} applies only to {owner}, not to {chosen}")


def activation(name: Any, alpha: Any, limit: Any) -> tuple[float, float]:
    """Returns alpha and limit, which default to those of gpt-oss."""
    choice("activation", name, ACTIVATIONS)
    only_for("swiglu_clamped", name, alpha=alpha, limit=limit)
    bound = 7.0 if limit is None else number("limit", limit)
    if bound <= 0:
        raise ValueError(f"limit must be above zero, not {limit}")
    return 1.702 if alpha is None else number("alpha", alpha), bound


def local_experts(expert_map: View | None, first_expert: Any) -> None:
    checks.whole("first_expert", first_expert, 0)
    checks.within_limit("first_expert", first_expert)
    if expert_map is not None:
        checks.required("expert_map", expert_map, checks.INTEGERS, "[E]")
        if first_expert:
            raise ValueError(f"first_expert must be 0 if expert_map is given, not {first_expert}")
