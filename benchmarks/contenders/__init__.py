"""How each library is called, a module for each. An adapter does the set-up and returns the call to be timed."""

import functools
import importlib
from types import ModuleType


class MissingPeerError(Exception):
    """A peer is not installed, or does not load."""


def load(name: str) -> ModuleType:
    """Import a module of an optional peer."""
    module = _try_import(name)
    if isinstance(module, str):
        raise MissingPeerError(module)
    return module


@functools.cache  # a failed import can take seconds, and Python would try it again for every shape
def _try_import(name: str) -> ModuleType | str:
    try:
        return importlib.import_module(name)
    except Exception as error:  # a build for another torch raises OSError or RuntimeError
        return f"{name}: {error}"
