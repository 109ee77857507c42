"""Gives public classes and functions their public path."""

from collections.abc import Callable
from typing import TypeVar

Definition = TypeVar("Definition")


def public(module: str) -> Callable[[Definition], Definition]:
    """Pickles name an object by its `__module__`. With the public one there, the private file is free to move."""

    def decorate(definition: Definition) -> Definition:
        definition.__module__ = module
        return definition

    return decorate
