"""The steps that transformers' `from_pretrained` calls, in their order."""

import copy
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.quantizers.base import HfQuantizer

from ..._core import checks
from ..._core.public import public
from .. import metadata
from .config import GemmsmithConfig, Request
from .converting import Converting
from .loading import Loading
from .names import Names, Withholding


@public("gemmsmith.transformers")
class _Quantizer(HfQuantizer):
    quantization_config: GemmsmithConfig
    _loading: Loading | None = None

    def __init__(self, quantization_config: GemmsmithConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        if not isinstance(quantization_config, Request):
            self.quantization_config = copy.deepcopy(quantization_config)
            self.quantization_config._record = quantization_config._record if self.pre_quantized else None
        # transformers sees only unquantized tensors, and must cast them as it does those of any other checkpoint.
        self.pre_quantized = False

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        if kwargs.get("checkpoint_files") is None:
            raise ValueError("gemmsmith's quantizer reads a checkpoint's files, and cannot take a state_dict")
        dtype = model.config.dtype
        self._loading = Loading(model, self.quantization_config, kwargs["checkpoint_files"], dtype)
        self._loading.place_by(kwargs.get("device_map"))
        if dtype not in checks.HALVES and model.config._experts_implementation == metadata.METHOD:
            model.config._experts_implementation = "eager"  # our saves name it, whatever their type

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        """This is the first step that sees the caller's `key_mapping`. Loading an adapter calls it again."""
        return self._loading.plan(weight_conversions) if self._loading else weight_conversions

    def get_weight_conversions(self) -> list[Any]:
        """transformers 5.7 calls this instead, and appends the result to the model's own transforms."""
        if self._loading is None:
            return []
        transforms = get_model_conversion_mapping(self._loading.model)
        quantizing = [each for each in self._loading.plan(transforms) if each.quantization_operation]
        keys = map(Names(self._loading.model, transforms).renamed, self._loading.stored.used())
        return [Withholding(set(keys)), *quantizing]

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        return (self._loading.sizes if self._loading else {}).get(param_name, param.element_size())

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        """Its second call brings the device map that "auto" has become."""
        if self._loading:
            self._loading.place_by(kwargs.get("device_map"))

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        converting = self.get_quantize_ops()
        return converting is not None and param_name in converting.element_sizes

    def get_quantize_ops(self) -> Converting | None:
        return self._loading.converting if self._loading else None

    def postprocess_model(self, model: Any, **kwargs: Any) -> Any:
        loading, self._loading = self._loading, None
        assert loading is not None
        loading.finish()
        del model.config.quantization_config
        metadata.mark_config(model)
        record = getattr(model.config, "quantization_config", None)
        if record is None or isinstance(self.quantization_config, Request):  # as `convert` leaves a model
            del model.hf_quantizer, model.quantization_method
            model.is_quantized = False
        else:
            self.quantization_config._record = record
            model.config.quantization_config = self.quantization_config
        return model

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True  # with adapters, which transformers checks for itself

    @property
    def is_compileable(self) -> bool:
        return True
