"""Reads a `quantization_config`, and refuses by name whatever our kernels would not compute as it was meant."""

from dataclasses import dataclass, field
from typing import Any, NoReturn

from ..._core import checks
from ..._core.vocabulary import BLOCK
from .. import metadata

BLOCKS = [BLOCK, BLOCK]
CONFIG_KEYS = ("quantization_config", "compression_config")  # the second is compressed-tensors' older name


@dataclass(frozen=True)
class Scheme:
    """What the tensors cannot tell. They themselves show which layers are quantized, and by row or by tensor."""

    static: bool = False  # every FP8 layer must have an input scale
    blocks: bool = False  # weights may have block scales
    own: bool = False  # gemmsmith wrote it, so weights may also be int8 or packed
    scale_ub: float | None = None
    options: dict[str, dict[str, Any]] = field(default_factory=dict)  # keywords of single layers


def refuse(scheme: str) -> NoReturn:
    raise ValueError(
        f"the checkpoint uses {scheme}, which gemmsmith lacks: it loads FP8 (e4m3) weights with a scale for each row, "
        "tensor or block of 128 x 128, beside FP8 activations"
    )


def _object(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{name} must be a JSON object, not {value!r}")
    return value


def _gemmsmith(config: dict[str, Any]) -> Scheme:
    version = config.get("version")
    if type(version) is not int or not 1 <= version <= metadata.VERSION:
        raise ValueError(
            f"the checkpoint is in version {version!r} of gemmsmith's format, and this release reads up to version "
            f"{metadata.VERSION}"
        )
    options = _object("options", config.get("options", {}))
    for name, own in options.items():
        if unknown := _object(f"the options of {name}", own).keys() - metadata.DEFAULTS.keys():
            raise ValueError(f"the checkpoint gives {name} unknown options: {', '.join(sorted(unknown))}")
        checks.flag(f"fast_accum of {name}", own.get("fast_accum", True))
        checks.amax_limit(None, own.get("scale_ub"))
    return Scheme(blocks=True, own=True, options=options)


def _fbgemm(config: dict[str, Any]) -> Scheme:
    bound = config.get("activation_scale_ub", 1200.0)
    if bound is not None and (type(bound) not in (int, float) or not bound > 0):
        raise ValueError(f"activation_scale_ub must be a number above zero, not {bound!r}")
    return Scheme(scale_ub=bound)


def _fp8(config: dict[str, Any]) -> Scheme:
    if (block := config.get("weight_block_size")) and block != BLOCKS:
        refuse(f"block FP8 (weight_scale_inv for blocks of {block})")
    if config.get("kv_cache_scheme"):
        refuse("a quantized KV cache (kv_cache_scheme)")
    activations = str(config.get("activation_scheme", "dynamic")).lower()
    if activations not in ("dynamic", "static"):
        refuse(f"the activation_scheme {activations!r}")
    return Scheme(static=activations == "static", blocks=bool(block))


def _is_static(name: str, group: dict[str, Any]) -> bool:
    """Checks one of the config_groups of compressed-tensors."""
    for role, strategies in (
        ("weights", ("channel", "tensor", "block")),
        ("input_activations", ("token", "tensor", "group")),
    ):
        if group.get(role) is None:
            refuse(f"{'weight' if role != 'weights' else 'activation'}-only quantization (no {role} in {name})")
        spec = _object(f"{role} of {name}", group[role])
        kind, bits = str(spec.get("type", "int")).lower(), spec.get("num_bits", 8)
        if kind != "float" or bits != 8:
            refuse(f"{kind}{bits!r} {role} (in {name})")
        strategy = str(spec.get("strategy") or "tensor").lower()
        if strategy not in strategies:
            refuse(f"FP8 {role} with the strategy {strategy!r} (in {name})")
        if strategy == "block" and spec.get("block_structure") != BLOCKS:
            refuse(f"block FP8 (blocks of {spec.get('block_structure')} in {name})")
        if strategy == "group" and (spec.get("group_size") != BLOCK or group["weights"].get("strategy") != "block"):
            refuse(f"FP8 {role} in groups of {spec.get('group_size')} without block scales on the weights (in {name})")
        if not spec.get("symmetric", True):
            refuse(f"asymmetric {role} (in {name})")
    if group.get("output_activations"):
        refuse(f"quantized output_activations (in {name})")
    return not group["input_activations"].get("dynamic")


def _compressed_tensors(config: dict[str, Any]) -> Scheme:
    if config.get("kv_cache_scheme"):
        refuse("a quantized KV cache (kv_cache_scheme)")
    if config.get("transform_config"):
        refuse("transforms of weights and activations (transform_config)")
    if (sparsity := _object("sparsity_config", config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        refuse(f"the sparse format {sparsity!r}")
    groups = _object("config_groups", config.get("config_groups"))
    static = [_is_static(name, _object(name, group)) for name, group in groups.items()]
    if (layout := config.get("format")) not in ("float-quantized", "naive-quantized", "mixed-precision"):
        refuse(f"the compressed-tensors format {layout!r}")
    return Scheme(
        static=all(static), blocks=any(each["weights"].get("strategy") == "block" for each in groups.values())
    )


METHODS = {metadata.METHOD: _gemmsmith, "compressed-tensors": _compressed_tensors, "fbgemm_fp8": _fbgemm, "fp8": _fp8}


def parse(config: Any) -> Scheme:
    if config is None:
        return Scheme()
    method = _object("quantization_config", config).get("quant_method")
    if not isinstance(method, str) or method not in METHODS:
        refuse(f"the quant_method {method!r}")
    return METHODS[method](config)
