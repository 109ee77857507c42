"""Decides which layers of a model are quantized, and why the others are not. It reads no tensor's values."""

import dis
import inspect
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from . import transformers_experts, tree
from .expert_modules import is_experts, quantizable_experts
from .layers import is_linear

# transformers' state-space layers multiply by these weights themselves, so every call would dequantize them.
READ_ON_EVERY_CALL = ("dt_proj", "x_proj", "mamba.out_proj", "mixer.out_proj")
ROUTER_CLASS = re.compile("Router|TopKGat")

# The reasons, as the summary of `convert` gives them.
IGNORED = "named in ignore"
HEAD = "the output head"
FLOAT32 = "kept in float32 by transformers"
READ_DIRECTLY = "the model multiplies by the weight itself"
WRITTEN = "the model writes to the weight"
ROUTER = "routers, whose rounding would change the choice of experts"
ADAPTER = "adapters, or trained with them"
TIED = "tied or computed weights"
SUBCLASS = "linear layers with a class or a forward of their own"
OWN_GATE = "experts with a gate, activation or norm that the fused layer lacks"
OWN_EXPERTS = "experts that run the model's own code"
EMBEDDING = "embeddings"
OTHER = "neither linear layers nor experts"


class Choice(NamedTuple):
    chosen: list[list[str]]  # the names of each layer to quantize; one that is used twice has two
    left: dict[str, str]  # the reason for each other module that holds an unquantized matrix


def choose(model: Module, ignore: str | Iterable[str] = ()) -> Choice:
    by_name, by_module = dict.fromkeys(checked_patterns(model, ignore), IGNORED), dict(_special_modules(model))
    for module in filter(transformers_experts.is_transformers, model.modules()):
        by_name = dict(_special_names(module)) | by_name
    owners = Counter(id(each) for module in model.modules() for each in module.parameters(recurse=False))

    def reason(names: list[str], layer: Module) -> str | None:
        named = (why for pattern, why in by_name.items() if any(matches(name, pattern) for name in names))
        return next(named, None) or by_module.get(layer) or _unfit(names[0], layer, owners)

    choice = Choice([], {})
    for names in tree.places(model):
        layer = model.get_submodule(names[0])
        if is_linear(layer) or quantizable_experts(layer) or any(p.dim() > 1 for p in layer.parameters(recurse=False)):
            if why := reason(names, layer):
                choice.left[names[0]] = why
            else:
                choice.chosen.append(names)
    return choice


def matches(name: str, pattern: str) -> bool:
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def checked_patterns(model: Module, ignore: str | Iterable[str]) -> list[str]:
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    patterns = list(ignore) if isinstance(ignore, Iterable) and not isinstance(ignore, str) else [ignore]
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"ignore must hold the names of modules, not {type(pattern).__name__}")
        if not any(matches(name, pattern) for name in names if name):
            raise ValueError(f"ignore has {pattern!r}, which matches no module of model.named_modules()")
    return patterns


def _unfit(name: str, layer: Any, owners: Counter[int]) -> str | None:
    patched = "forward" in vars(layer) and not hasattr(layer, "_hf_hook")  # accelerate's moves to the new layer
    if is_linear(layer) and patched:
        return SUBCLASS
    if is_linear(layer):
        # A weight that a hook computes, as in pruning, is no parameter and has no owner.
        return None if owners[id(layer.weight)] == 1 else TIED
    if quantizable_experts(layer):
        theirs = transformers_experts.is_experts(layer)
        if patched or (theirs and transformers_experts.overrides_forward(layer)):
            return OWN_EXPERTS
        return OWN_GATE if theirs and transformers_experts.options(layer) is None else None
    if isinstance(layer, torch.nn.Linear):
        return SUBCLASS
    if isinstance(layer, torch.nn.Embedding):
        return EMBEDDING
    return OWN_EXPERTS if _holds_experts(name, layer) else OTHER


def _holds_experts(name: str, module: Module) -> bool:
    return is_experts(module) or "expert" in f"{name} {type(module).__name__}".lower()


def _special_names(model: Any) -> Iterator[tuple[str, str]]:
    yield from ((pattern, READ_DIRECTLY) for pattern in READ_ON_EVERY_CALL)
    for patterns in (model._keep_in_fp32_modules, model._keep_in_fp32_modules_strict):
        yield from ((pattern, FLOAT32) for pattern in patterns or ())


def _special_modules(model: Module) -> Iterator[tuple[Any, str]]:
    """Modules that stay for their place in the model."""
    module: Any
    for module in model.modules():
        if isinstance(module, torch.nn.TransformerEncoderLayer):  # its fast path does not call its children
            yield from ((child, READ_DIRECTLY) for child in module.children())
        if transformers_experts.is_transformers(module):
            yield module.get_output_embeddings(), HEAD
        if written := _written_layers(module.__class__):
            yield from ((each, WRITTEN) for name, each in module.named_modules() if name.split(".")[-1] in written)
        yield from ((each, ROUTER) for router in _routers(module) for each in router.modules())
        yield from ((each, ADAPTER) for adapter in _adapters(module) for each in adapter.modules())


@cache
def _written_layers(kind: type[Module]) -> frozenset[str]:
    """Each `name` that the class changes as in `name.weight.div_(2)`, other than to initialize it. RWKV does that."""
    found = set()
    for owner in kind.__mro__:
        if owner.__module__.startswith(("torch.", "transformers.modeling_utils")):
            continue
        for name, method in vars(owner).items():
            if inspect.isfunction(method) and not re.search("init|reset|resize", name):
                code = getattr(inspect.unwrap(method), "__code__", method.__code__)
                if "weight" in code.co_names:
                    steps = dis.get_instructions(code)
                    chain = "".join(f".{s.argval}" if s.opname in ("LOAD_ATTR", "LOAD_METHOD") else " " for s in steps)
                    found.update(re.findall(r"(\w+)\.weight(?:\.data)?\.(?!requires_grad)[a-z]\w*_\b", chain))
    return frozenset(found)


def _routers(block: Module) -> Iterator[Module]:
    """Its children that weigh experts, shared ones too."""
    children = dict(block.named_children())
    beside_experts = any(_holds_experts(name, child) for name, child in children.items())
    for name, child in children.items():
        named = beside_experts and (name in ("gate", "router") or name.endswith("expert_gate"))
        if (named or ROUTER_CLASS.search(type(child).__name__)) and not any(map(is_experts, child.modules())):
            yield child


def _adapters(module: Any) -> Iterator[Module]:
    """Its children that PEFT trains, or whose weights PEFT adds to on every call."""
    children = dict(module.named_children())
    if hasattr(type(module), "adapter_layer_names"):  # PEFT's wrappers, and those of the libraries that extend it
        for name, child in children.items():
            if name != "base_layer" or is_experts(child):
                yield child
    elif "prompt_encoder" in children and hasattr(module, "peft_config"):
        yield children["prompt_encoder"]
