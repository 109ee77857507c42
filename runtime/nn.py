"""The layers that `gemmsmith.convert` makes, and saving and loading of the models that it has changed."""

from os import PathLike
from typing import Any

import torch

from ._models.fp8_linear import FP8Linear
from ._models.layers import Linear, QuantizedExperts
from ._models.permuted import PermutedLinear

__all__ = ["FP8Linear", "Linear", "PermutedLinear", "QuantizedExperts", "load", "save"]


def save(model: torch.nn.Module, path: str | PathLike[str]) -> None:
    """Writes the state of `model` to one safetensors file. An earlier file stays whole until the new one is."""
    from ._models.checkpoints import native

    native.save(model, path)


def load(model: torch.nn.Module, path: str | PathLike[str], *, device: torch.device | str | None = None) -> Any:
    """Fills `model` from a file of `save`, and swaps in a quantized layer wherever the file has one.

    If the file does not fit, the error names the tensors and `model` is unchanged.

    Args:
        model: of the architecture that was saved, converted or not. It may be on the meta device. Its tensors are
            replaced by the file's, in the file's types.
        device: where the model goes. By default each tensor stays where it is, and meta tensors go to the CPU.

    Returns:
        `model`, or the new layer if `model` is itself one layer.
    """
    from ._models.checkpoints import native

    return native.load(model, path, device)
