"""Any module's state in one safetensors file."""

import json
from collections import Counter
from os import PathLike
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import Module

from ..._core.files import replacing
from .. import metadata
from . import configs
from .files import Stored, parse_json, raising_os_errors, read_tensors
from .fill import fill


def _check(model: Module) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def _tensors(model: Module) -> dict[str, Tensor]:
    """Each tensor once, under its first name, and apart from the others, as safetensors wants them."""
    named: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not isinstance(tensor, Tensor) or tensor.is_meta:
            raise ValueError(f"{name} must be a tensor with data to be saved")
        named.setdefault(id(tensor), (name, tensor.detach()))
    users = Counter(tensor.untyped_storage().data_ptr() for _, tensor in named.values())
    return {
        name: tensor.to("cpu", copy=True).contiguous()
        if users[tensor.untyped_storage().data_ptr()] > 1
        else tensor.contiguous()
        for name, tensor in named.values()
    }


def save(model: Module, path: str | PathLike[str]) -> None:
    _check(model)
    target, header = Path(path).resolve(), {"format": "pt", metadata.METHOD: json.dumps(metadata.describe(model))}
    target.parent.mkdir(parents=True, exist_ok=True)
    with replacing(target) as partial, raising_os_errors(path):
        save_file(_tensors(model), partial, header)


def load(model: Module, path: str | PathLike[str], device: torch.device | str | None) -> Module:
    _check(model)
    advice = "gemmsmith.transformers.from_pretrained loads the folder of a transformers model"
    if Path(path).is_dir():
        raise IsADirectoryError(f"{path} is a folder, not a file of gemmsmith.nn.save; {advice}")
    tensors, header = read_tensors(path)
    if metadata.METHOD not in header:
        raise ValueError(f"{path} was not written by gemmsmith.nn.save; {advice}")
    scheme = configs.parse(parse_json(header[metadata.METHOD], f"the metadata of {path}"))
    return fill(model, Stored(tensors), scheme, device)
