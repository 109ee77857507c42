"""Importing this adds `experts_implementation="gemmsmith"` to transformers. It also loads FP8 checkpoints."""

from typing import Any

from ._models import plugin
from ._models.checkpoints.pretrained import from_pretrained
from ._models.compressed_tensors.save import save_compressed_tensors

__all__ = ["from_pretrained", "save_compressed_tensors"]

plugin.register()


def __getattr__(name: str) -> Any:
    """The classes that pickles of a converted Llama 4 name. Importing them imports transformers' Llama 4."""
    if name not in ("RoutedLlama4Experts", "RoutedLlama4Moe"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ._models import llama4

    return getattr(llama4, name)
