"""Importing this adds `experts_implementation="gemmsmith"` to transformers. It also loads FP8 checkpoints."""

from ._checkpoints.pretrained import from_pretrained
from ._models import plugin

__all__ = ["from_pretrained"]

plugin.register()
