"""The names that a transformers model's layers have in its family's checkpoints, such as `block_sparse_moe`."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor


def stored_tensors(model: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Renames and rearranges them as `save_pretrained` does for a model that is not quantized."""
    from transformers.core_model_loading import revert_weight_conversion

    plain = copy.copy(model)
    plain._weight_conversions = None  # those of a loaded model include its quantizer's
    stored: dict[str, Tensor] = revert_weight_conversion(plain, dict(tensors))
    return stored


def stored_names(model: Any, layers: Iterable[str]) -> dict[str, str]:
    """Leaves out a layer whose weight the checkpoint splits, joins or rearranges."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming

    marks = {name: torch.empty(0, device="meta") for name in layers}
    transforms = get_model_conversion_mapping(model, add_legacy=False)
    converters = [each.reverse_transform() for each in transforms if not isinstance(each, WeightRenaming)]
    renamed = {
        f"{name}.weight": mark
        for name, mark in marks.items()
        if all(each.rename_source_key(f"{name}.weight")[1] is None for each in converters)
    }
    found = {id(mark): key.removesuffix(".weight") for key, mark in stored_tensors(model, renamed).items()}
    return {name: found[id(mark)] for name, mark in marks.items() if id(mark) in found}


def in_model_spelling(model: Any, patterns: Iterable[str]) -> list[str]:
    """Renames as loading does. That is safer than `stored_names`, whose reversed rules may also hit other layers."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming

    found = list(patterns)
    for each in get_model_conversion_mapping(model):
        if isinstance(each, WeightRenaming):
            found = [each.rename_source_key(pattern)[0] for pattern in found]
    return found
