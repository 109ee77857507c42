"""Packs weight-only checkpoints from the parameters that vLLM loads them into, in place of its own repacking.

vLLM has by then cut each rank's slice. Checkpoints that ask for 4-bit activations run with 16-bit ones.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from ..._formats import packed_integers
from ..._formats.packed_weight import PackedWeight
from ..._formats.weights import weight_only_named
from .. import coverage
from ..coverage import Declined
from . import hooks


class Projection(NamedTuple):
    """A linear layer's matrix, or with the prefix "w13_" or "w2_" one of an expert layer's two stacks."""

    layer: Any
    prefix: str = ""

    def tensor(self, *names: str) -> Any:
        """The first of these parameters that the layer has, or None."""
        found = (getattr(self.layer, self.prefix + name, None) for name in names)
        return next((each.data for each in found if each is not None), None)

    def replace_with(self, packed: PackedWeight) -> PackedWeight:
        """Frees the loaded parameters. The packed ones take their place, so that vLLM can move experts among ranks."""
        name = f"{self.prefix}gemmsmith"
        # Not a submodule, whose buffers vLLM would take away during a reload.
        held: PackedWeight = vars(self.layer).setdefault(name, packed)
        for loaded, parameter in list(self.layer.named_parameters(recurse=False)):
            if loaded == "weight":  # latent attention asks for its type when a prompt continues from the cache
                self.layer.weight = nn.Parameter(parameter.data.new_empty(0), False)
            elif loaded.startswith(self.prefix) and not loaded.endswith("bias"):
                delattr(self.layer, loaded)
        for index, (own, new) in enumerate(zip(held.buffers(), packed.buffers(), strict=True)):
            if held is not packed:  # a reload, which captured graphs must see
                own.copy_(new)
            # vLLM looks for the name weight_packed when it wants a layer's device.
            self.layer.register_parameter(f"{self.prefix}weight_packed{index or ''}", nn.Parameter(own, False))
        return held


Reader = Callable[[Projection, torch.dtype], PackedWeight]


def _mxfp4(source: Projection, dtype: torch.dtype) -> PackedWeight:
    return PackedWeight.from_mxfp4(source.tensor("weight_packed", "weight"), source.tensor("weight_scale"), dtype=dtype)


def _nvfp4(source: Projection, dtype: torch.dtype) -> PackedWeight:
    """Merged projections keep their own global scales."""
    codes, factors = source.tensor("weight_packed", "weight"), source.tensor("weight_scale_2")
    if factors is None:  # compressed-tensors divides
        factors = 1 / source.tensor("weight_global_scale")
    if source.prefix:
        factors = factors.view(len(codes), -1)
        by_row = factors.repeat_interleave(codes.shape[1] // factors.shape[1], 1)
    else:
        by_row = factors.repeat_interleave(torch.tensor(source.layer.logical_widths, device=codes.device))
    return PackedWeight.from_nvfp4(codes, source.tensor("weight_scale"), by_row, dtype=dtype)


def _int8(source: Projection, dtype: torch.dtype) -> PackedWeight:
    return PackedWeight(source.tensor("weight"), source.tensor("weight_scale")[..., 0], format="int8", dtype=dtype)


def _compressed_integers(source: Projection, dtype: torch.dtype, bits: int, size: int | None) -> PackedWeight:
    tensors = [source.tensor(name) for name in ("weight_packed", "weight_scale", "weight_zero_point")]
    if getattr(getattr(source.layer, f"{source.prefix}weight_packed"), "is_transposed", False):
        tensors = [None if each is None else each.mT for each in tensors]
    words, scale, zero_point = tensors
    k = words.shape[-1] * 32 // bits
    return packed_integers.from_compressed_tensors(words, scale, zero_point, bits, k, size).pack(dtype)


def _awq(source: Projection, dtype: torch.dtype, bits: int, size: int | None) -> PackedWeight:
    words, scales, zero_points = map(source.tensor, ("qweight", "scales", "qzeros"))
    return packed_integers.from_awq(words, scales, zero_points, size).pack(dtype)


def _gptq(source: Projection, dtype: torch.dtype, bits: int, size: int | None) -> PackedWeight:
    return packed_integers.from_gptq(source.tensor("qweight"), source.tensor("scales"), None, bits, size).pack(dtype)


def _integer_reader(method: Any) -> tuple[str, Reader]:
    """Returns the format's name too."""
    name = type(method).__name__
    if name.startswith("CompressedTensors"):
        read, bits, size = _compressed_integers, method.num_bits, method.group_size
        shuffled = getattr(method, "has_g_idx", False) or getattr(method, "actorder", None) in ("group", "dynamic")
    else:
        config = method.quant_config
        read, bits, size = _awq if name.startswith("AutoAWQ") else _gptq, config.weight_bits, config.group_size
        shuffled = getattr(config, "desc_act", False)
        if not (config.zero_point and bits == 4 if read is _awq else config.is_sym):
            raise Declined("gemmsmith reads AWQ only in 4 bits with zero points, and GPTQ only without them")
    if bits not in (4, 8) or (size not in (None, -1) and size % 32):
        raise Declined(f"gemmsmith lacks weights of {bits} bits in groups of {size}")
    if shuffled:
        raise Declined("their inputs are in activation order")
    return f"int{bits}", functools.partial(read, bits=bits, size=size)


MXFP4_METHODS = {
    "GptOssMxfp4MoEMethod",
    "Mxfp4MoEMethod",
    "PackedMxfp4MoEMethod",
    "CompressedTensorsW4A4Mxfp4MoEMethod",
    "CompressedTensorsW4A4Mxfp4",
}
NVFP4_METHODS = {
    "CompressedTensorsW4A4Nvfp4MoEMethod",
    "CompressedTensorsW4A4Fp4",
    "ModelOptNvFp4FusedMoE",
    "ModelOptNvFp4LinearMethod",
    "ModelOptNvFp4W4A16LinearMethod",
}
INTEGER_METHODS = {
    "CompressedTensorsWNA16MarlinMoEMethod",
    "CompressedTensorsWNA16MoEMethod",
    "CompressedTensorsWNA16",
    "AutoGPTQMoEMethod",
    "AutoGPTQLinearMethod",
    "AutoAWQMoEMethod",
    "AutoAWQMarlinLinearMethod",
    "AutoAWQLinearMethod",
}


def method_name(method: Any) -> str:
    """The name of its class. 0.36 merged ModelOpt's linear methods, which here get their earlier names."""
    name = type(method).__name__
    if name == "ModelOptLinearMethod" and type(method.fmt).__name__ in ("FormatScheme", "_DropInputScale"):
        weights = type(method.wkey).__name__
        if weights == "KNvfp4Static":
            return "ModelOptNvFp4LinearMethod"
        if weights in ("KFp8StaticTensor", "KFp8StaticChannel") and method.akey is not None:
            return "ModelOptFp8LinearMethod"
    return name


def reader_for(method: Any) -> Reader:
    """Declines a method whose weights gemmsmith cannot pack, or cannot multiply on this GPU."""
    name = method_name(method)
    read: Reader
    if name in MXFP4_METHODS:
        format, read = "mxfp4", _mxfp4
    elif name in NVFP4_METHODS:
        format, read = "nvfp4", _nvfp4
    elif name == "CompressedTensorsW8A8Int8MoEMethod":
        format, read = "int8", _int8
    elif name in INTEGER_METHODS:
        format, read = _integer_reader(method)
    else:
        raise Declined(f"gemmsmith does not read the weights of {name}")
    coverage.require_gpu_kernels(weight_only_named("format", format).w_dtype)
    hooks.reload_through_new_tensors()
    return read
