"""Importing this adds gemmsmith's experts and its quantizer to transformers. It also loads others' checkpoints."""

from typing import Any

from ._models import plugin

plugin.register()  # first, since it names the version of transformers that the imports below need

from ._models.compressed_tensors.save import save_compressed_tensors  # noqa: E402
from ._models.quantizer.config import GemmsmithConfig  # noqa: E402
from ._models.quantizer.float32 import _forward_in_float32, _narrow_inputs  # noqa: E402, F401 (pickles name them)
from ._models.quantizer.pretrained import from_pretrained  # noqa: E402
from ._models.quantizer.quantizer import _Quantizer  # noqa: E402, F401 (likewise)

__all__ = ["GemmsmithConfig", "from_pretrained", "save_compressed_tensors"]


def __getattr__(name: str) -> Any:
    """The classes that pickles of a converted Llama 4 name. Importing them imports transformers' Llama 4."""
    if name not in ("RoutedLlama4Experts", "RoutedLlama4Moe"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ._models import llama4

    return getattr(llama4, name)
