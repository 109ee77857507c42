"""Gives public classes and functions their public path."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Definition = TypeVar("Definition")


def public(module: str, formerly: str | None = None) -> Callable[[Definition], Definition]:
    """Pickles name an object by its `__module__`. With the public one there, the private file is free to move.

    `formerly` is the private module by which older pickles name a class. `torch.load` knows a class that its caller
    allows only by the present path, so the former one is allowed here.
    """

    def decorate(definition: Any) -> Any:
        definition.__module__ = module
        if formerly:
            torch.serialization.add_safe_globals([(definition, f"gemmsmith.{formerly}.{definition.__name__}")])
        return definition

    return decorate
