"""One quantized matrix as compressed-tensors stores it: its tensors, and its entry in `config_groups`."""

from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._core import checks
from ..._core.vocabulary import BLOCK
from ..._formats.layout import join_nibbles, split_nibbles
from ..._formats.packed_weight import PackedWeight
from ..._formats.weights import Microscaled


def refuse(name: str, what: str) -> NoReturn:
    raise ValueError(f"compressed-tensors cannot hold {name}: {what}")


@dataclass(frozen=True)
class Matrix:
    """On the CPU. Every tensor has a row for each row of the weights, so that rows can be picked alike from all."""

    scheme: dict[str, Any]  # without targets
    k: int
    rows: dict[str, Tensor]  # codes, scale, and perhaps zero_point and global_scale

    def pick(self, indices: Tensor) -> "Matrix":
        return replace(self, rows={key: _bytewise(each, indices) for key, each in self.rows.items()})

    def with_global_scale(self, largest: Tensor) -> "Matrix":
        """Rounds the groups' scales once more, unless the two global scales differ by a power of two."""
        scale = (self.rows["scale"].float() * (self.rows["global_scale"] / largest)[:, None]).to(checks.E4M3)
        return replace(self, rows=self.rows | {"scale": scale, "global_scale": largest.expand(len(scale))})

    def tensors(self, name: str) -> dict[str, Tensor]:
        """Under the names that follow the layer's."""
        codes, scale, weights = self.rows["codes"], self.rows["scale"], self.scheme["weights"]
        if weights["strategy"] == "block":
            if not torch.equal(scale[::BLOCK].repeat_interleave(BLOCK, 0)[: len(scale)], scale):
                refuse(name, f"its rows do not begin at a block of {BLOCK} of the layer that they come from")
            scale = scale[::BLOCK].contiguous()
        if self.scheme["format"] == "pack-quantized":
            found = {"weight_packed": _in_words(codes, weights["num_bits"]), "weight_scale": scale}
            if "zero_point" in self.rows:
                found["weight_zero_point"] = _in_words(self.rows["zero_point"].T, weights["num_bits"]).T.contiguous()
            return found | {"weight_shape": torch.tensor([len(codes), self.k])}
        found = {"weight_packed" if "pack" in self.scheme["format"] else "weight": codes, "weight_scale": scale}
        if "global_scale" in self.rows:
            found["weight_global_scale"] = 1 / self.rows["global_scale"][:1]  # theirs divides
        return found


def _bytewise(tensor: Tensor, indices: Tensor) -> Tensor:
    """The CPU cannot index FP8."""
    return tensor.view(checks.BITS[tensor.itemsize])[indices].view(tensor.dtype)


def _in_words(codes: Tensor, bits: int) -> Tensor:
    """Signed codes made unsigned, and packed into int32 with the first one lowest."""
    unsigned = pad((codes.to(torch.int16) + 2 ** (bits - 1)).to(torch.uint8), (0, -codes.shape[1] % (32 // bits)))
    return (join_nibbles(unsigned) if bits == 4 else unsigned).flatten().view(torch.int32).view(len(codes), -1)


def matrix_of(name: str, weight: Tensor | PackedWeight, scale: Any, blockwise: bool, static: bool) -> Matrix:
    """The rows of `[E, N, K]` follow one another. `static` says that the layer has an input scale."""
    if isinstance(weight, PackedWeight):
        return _of_packed(name, weight)
    if weight.dtype not in (checks.E4M3, torch.int8):
        refuse(name, f"it is {weight.dtype}; convert the model on the CPU")
    kind = {"type": "int" if weight.dtype == torch.int8 else "float", "num_bits": 8, "symmetric": True}
    scale, rows = scale.float().cpu(), weight.shape[:-1]
    if blockwise:
        scale = scale.repeat_interleave(BLOCK, -2)[..., : rows[-1], :]
        weights = {"strategy": "block", "block_structure": [BLOCK, BLOCK]}
        inputs = {"strategy": "group", "group_size": BLOCK, "dynamic": True}
    else:
        scale = scale.reshape(len(scale) if len(rows) == 2 and scale.numel() > 1 else 1, -1).expand(-1, rows[-1])
        scale = scale.expand(rows[0] if len(rows) == 2 else 1, -1)[..., None]
        weights, inputs = {"strategy": "channel"}, {"strategy": "token", "dynamic": True}
    scheme = {
        "format": f"{kind['type']}-quantized",
        "weights": kind | weights,
        "input_activations": kind | ({"strategy": "tensor", "dynamic": False} if static else inputs),
    }
    parts = {"codes": weight.cpu(), "scale": scale}
    return Matrix(scheme, weight.shape[-1], {key: each.flatten(0, -2).contiguous() for key, each in parts.items()})


def _of_packed(name: str, weight: PackedWeight) -> Matrix:
    format, k, group_size = weight._scheme.format, weight.shape[-1], weight.group_size
    if group_size and k % group_size:
        refuse(name, f"its K of {k} is no multiple of the group size {group_size}; choose another, or ignore the layer")
    saved = weight.state_dict()
    state = {key: each.cpu().flatten(0, len(weight.shape) - 2) for key, each in saved.items() if key != "header"}
    integer = format.has_zero_points
    weights: dict[str, Any] = {"type": "int" if integer else "float", "num_bits": format.bits, "symmetric": True}
    weights |= {"strategy": "group", "group_size": group_size} if group_size else {"strategy": "channel"}
    rows = {"codes": state["codes"], "scale": state["scale"]}
    if isinstance(format, Microscaled):
        if format.has_global_scale:
            rows |= {"scale": state["scale"].view(checks.E4M3), "global_scale": state["row_scale"]}
            weights["strategy"] = "tensor_group"
        weights["scale_dtype"] = str(rows["scale"].dtype)
        return Matrix({"format": f"{format.short_name}-pack-quantized", "weights": weights}, k, rows)
    if not group_size:
        rows["scale"] = state["scale"] * state["row_scale"][:, None]
    if format.bits == 4:
        rows["codes"] = split_nibbles(state["codes"].view(torch.int8))[:, :k]
    if state["offset"].any():
        rows["zero_point"], weights["symmetric"] = _zero_points(name, state["scale"], state["offset"], format), False
    return Matrix({"format": "pack-quantized" if integer else "float-quantized", "weights": weights}, k, rows)


def _zero_points(name: str, scale: Tensor, offset: Tensor, format: Any) -> Tensor:
    """We hold `-zero_point * scale`, rounded to 16 bits."""
    points = (-offset.float() / scale.float()).nan_to_num(0, 0, 0).round().clamp(format.least, format.most)
    if not torch.allclose(-points * scale.float(), offset.float(), rtol=2**-7, atol=2**-24, equal_nan=True):
        refuse(name, "its offsets are no whole numbers of steps")
    return points.to(torch.int8)
