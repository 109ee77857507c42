"""Reads each library's `quantization_config`, and refuses by name what our kernels would not compute as meant."""

import re
from dataclasses import replace
from typing import Any

from ..._core import checks
from ..._core.vocabulary import BLOCK
from .. import metadata
from ..metadata import CONFIG_KEYS
from .schemes import BLOCKS, Inputs, Rule, Scheme, refuse

KV_CACHE = "a quantized KV cache"
COMPRESSED_FORMATS = (
    *(f"{kind}-quantized" for kind in ("float", "int", "naive", "pack", "mxfp4-pack", "nvfp4-pack", "mxfp8")),
    "mixed-precision",
)
# For each quant_algo of ModelOpt, its rule and the activations that it asks for in vain.
MODELOPT = {
    "FP8": (Rule("fp8", "static"), None),
    "FP8_PER_CHANNEL_PER_TOKEN": (Rule("fp8", "dynamic"), None),
    "FP8_PB_WO": (Rule("fp8", "dynamic", blocks=True), None),
    "NVFP4": (Rule("nvfp4"), "4-bit activations"),
    "W4A16_NVFP4": (Rule("nvfp4"), None),
}


def _object(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{name} must be a JSON object, not {value!r}")
    return value


def _patterns(config: dict[str, Any], *keys: str) -> tuple[str, ...]:
    """The names of modules under any of the keys."""
    found: list[str] = []
    for key in keys:
        names = config.get(key) or []
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise ValueError(f"{key} must be a list of names, not {names!r}")
        for name in names:
            try:
                re.compile(name[3:] if name.startswith("re:") else "")
            except re.error as error:
                raise ValueError(f"{key} has {name!r}, which is no regular expression: {error}") from None
        found += names
    return tuple(found)


def _group_size(size: Any, where: str) -> int | None:
    if size in (None, -1):
        return None
    if type(size) not in (int, float) or size <= 0 or size % 32:
        refuse(f"groups of {size!r}, which is no multiple of 32 ({where})")
    return int(size)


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
    return Scheme((Rule("fp8", "dynamic", blocks=True), Rule("int8", "dynamic")), own=True, options=options)


def _fbgemm(config: dict[str, Any]) -> Scheme:
    bound = config.get("activation_scale_ub", 1200.0)
    if bound is not None and (type(bound) not in (int, float) or not bound > 0):
        raise ValueError(f"activation_scale_ub must be a number above zero, not {bound!r}")
    return Scheme(scale_ub=bound)


def _fp8(config: dict[str, Any]) -> Scheme:
    if (block := config.get("weight_block_size")) and block != BLOCKS:
        refuse(f"block FP8 (weight_scale_inv for blocks of {block})")
    activations = str(config.get("activation_scheme", "dynamic")).lower()
    if activations not in ("dynamic", "static"):
        refuse(f"the activation_scheme {activations!r}")
    return Scheme((Rule("fp8", "static" if activations == "static" else "dynamic", blocks=bool(block)),))


def _mxfp4(config: dict[str, Any]) -> Scheme:
    return Scheme((Rule("mxfp4", targets=("experts",)),))


def _integers(bits: Any, group_size: Any, where: str) -> Rule:
    if type(bits) not in (int, float):
        raise ValueError(f"bits must be a number, not {bits!r} ({where})")
    if bits not in (4, 8):
        refuse(f"int{bits} weights ({where})")
    return Rule(f"int{int(bits)}", group_size=_group_size(group_size, where))


def _awq(config: dict[str, Any]) -> Scheme:
    if (layout := str(config.get("version") or config.get("format") or "gemm").lower()) != "gemm":
        refuse(f"AWQ's layout {layout!r}")
    bits, size = config.get("bits", config.get("w_bit", 4)), config.get("group_size", config.get("q_group_size", 128))
    return Scheme((_integers(bits, size, "in AWQ"),))


def _gptq(config: dict[str, Any]) -> Scheme:
    layout = str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()
    if layout not in ("gptq", "gptq_v2") or config.get("is_marlin_format"):
        refuse(f"GPTQ's checkpoint_format {'marlin' if config.get('is_marlin_format') else layout!r}")
    usual = {"bits": config.get("bits", 4), "group_size": config.get("group_size", 128)}
    rules, ignore = list[Rule](), list[str]()
    for pattern, own in _object("dynamic", config.get("dynamic") or {}).items():  # GPTQModel's settings for some layers
        targets = _patterns({"dynamic": [f"re:{pattern.removeprefix('+:').removeprefix('-:')}"]}, "dynamic")
        if pattern.startswith("-:"):
            ignore += targets
        else:
            own = usual | _object(f"dynamic[{pattern!r}]", own)
            rules.append(replace(_integers(own["bits"], own["group_size"], f"in {pattern}"), targets=targets))
    rules.append(_integers(usual["bits"], usual["group_size"], "in GPTQ"))
    return Scheme(tuple(rules), tuple(ignore), gptq_v2=layout == "gptq_v2")


def _arguments(name: str, role: str, group: dict[str, Any]) -> tuple[dict[str, Any], str, str]:
    """compressed-tensors' QuantizationArgs, with their type, such as "int4", and their strategy."""
    given = _object(f"{role} of {name}", group[role])
    given = {"type": group["weights"].get("type", "int")} | given  # activations that state none have the weights'
    bits, size = given.get("num_bits", 8), given.get("group_size")
    kind = f"{given.get('type', 'int')}{int(bits) if type(bits) is float and bits.is_integer() else bits!r}"
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    return given, kind.lower(), str(given.get("strategy") or implied).lower()


def _weights_of(name: str, group: dict[str, Any]) -> Rule:
    if group.get("weights") is None:
        refuse(f"activation-only quantization (no weights in {name})")
    given, kind, strategy = _arguments(name, "weights", group)
    if kind not in ("float8", "float4", "int8", "int4"):
        refuse(f"{kind} weights (in {name})")
    if kind.startswith("float") and not given.get("symmetric", True):
        refuse(f"asymmetric weights of {kind} (in {name})")
    size = given.get("group_size")
    if kind == "float4":
        if size not in (16, 32):
            refuse(f"float4 weights in groups of {size} (in {name})")
        return Rule("nvfp4" if size == 16 else "mxfp4")
    codes = "fp8" if kind == "float8" else kind
    if strategy == "group" and size is not None:
        return Rule(codes, group_size=_group_size(size, f"in {name}"))
    if strategy not in ("channel", "tensor", *(["block"] if codes == "fp8" else [])):
        refuse(f"{kind} weights with the strategy {strategy!r} (in {name})")
    if strategy == "block" and given.get("block_structure", BLOCKS) != BLOCKS:
        refuse(f"block FP8 (blocks of {given.get('block_structure')} in {name})")
    return Rule(codes, blocks=strategy == "block")


def _config_group(name: str, group: dict[str, Any]) -> tuple[Rule, str | None]:
    """One of compressed-tensors' config_groups, and its activations if they stay in 16 bits against its wish."""
    targets = _patterns(group, "targets")
    rule = replace(_weights_of(name, group), targets=() if "Linear" in targets else targets)
    if group.get("output_activations"):
        refuse(f"quantized output_activations (in {name})")
    if group.get("input_activations") is None:
        return rule, None
    given, kind, strategy = _arguments(name, "input_activations", group)
    by_block = strategy == "group" and given.get("group_size") == BLOCK and rule.blocks
    symmetric = given.get("symmetric", True) and group["weights"].get("symmetric", True)
    paired = (rule.codes, kind) in (("fp8", "float8"), ("int8", "int8")) and not rule.group_size
    if paired and symmetric and (strategy in ("token", "tensor") or by_block):
        inputs: Inputs = "dynamic" if given.get("dynamic") else "static"
        return replace(rule, inputs=inputs), None
    return rule, f"{given.get('num_bits', 8)}-bit activations"


def _of_rules(found: list[tuple[Rule, str | None]]) -> Scheme:
    return Scheme(tuple(rule for rule, _ in found), widened=tuple(dict.fromkeys(each for _, each in found if each)))


def _compressed_tensors(config: dict[str, Any]) -> Scheme:
    if config.get("transform_config"):
        refuse("transforms of weights and activations (transform_config)")
    if (sparsity := _object("sparsity_config", config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        refuse(f"the sparse format {sparsity!r}")
    groups = _object("config_groups", config.get("config_groups"))
    scheme = _of_rules([_config_group(name, _object(name, group)) for name, group in groups.items()])
    if (layout := config.get("format", "mixed-precision")) not in COMPRESSED_FORMATS:
        refuse(f"the compressed-tensors format {layout!r}")
    return scheme


def _modelopt(config: dict[str, Any]) -> Scheme:
    targets: dict[str, list[str]] = {str(config.get("quant_algo")).upper(): []}
    if targets.pop("MIXED_PRECISION", None) is not None:
        for name, own in _object("quantized_layers", config.get("quantized_layers")).items():
            targets.setdefault(str(_object(name, own).get("quant_algo")).upper(), []).append(name)
    if unknown := targets.keys() - MODELOPT.keys():
        refuse(f"ModelOpt's quant_algo {', '.join(sorted(unknown))}")
    return _of_rules(
        [(replace(MODELOPT[algo][0], targets=tuple(names)), MODELOPT[algo][1]) for algo, names in targets.items()]
    )


METHODS = {
    metadata.METHOD: _gemmsmith,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fbgemm,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "modelopt_fp4": _modelopt,
    "mxfp4": _mxfp4,
}


def parse(config: Any) -> Scheme:
    """Takes a `quantization_config`, or the content of ModelOpt's hf_quant_config.json."""
    if config is None:
        return Scheme()
    config = _object("quantization_config", config)
    config = config | _object("quantization", config.get("quantization", {}))
    implied = "modelopt" if "quant_algo" in config else "compressed-tensors" if "config_groups" in config else None
    method = config.get("quant_method", implied)
    if not isinstance(method, str) or method not in METHODS:
        refuse(f"the quant_method {method!r}")
    scheme = METHODS[method](config)
    ignore = _patterns(config, "ignore", "exclude_modules", "ignored_layers", "modules_to_not_convert")
    scheme = replace(scheme, ignore=scheme.ignore + ignore)
    if config.get("kv_cache_scheme") or config.get("kv_cache_quant_algo"):
        return replace(scheme, widened=(*scheme.widened, KV_CACHE), cache_scales=True)
    return scheme


def stated_in(settings: dict[str, Any]) -> Any:
    """The quantization_config among the settings of a config.json, or None."""
    holders = [settings, *([text] if isinstance(text := settings.get("text_config"), dict) else [])]
    return next((holder[key] for holder in holders for key in CONFIG_KEYS if holder.get(key) is not None), None)


def of_model(settings: dict[str, Any], modelopt: dict[str, Any] | None = None) -> Scheme:
    """The scheme of a config.json, or else that of the hf_quant_config.json beside it."""
    scheme = parse(stated if (stated := stated_in(settings)) is not None else modelopt)
    if settings.get("expert_dtype") == "fp4" and not scheme.own:  # how DeepSeek-V4's release says so
        return replace(scheme, rules=(Rule("mxfp4", targets=("experts",)), *scheme.rules))
    return scheme
