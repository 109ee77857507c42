"""The `quantization_config` that selects our quantizer."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..._core.public import public
from ..checkpoints import configs
from ..checkpoints.files import Stored
from ..checkpoints.schemes import Scheme
from ..metadata import METHOD
from ..recipe import Recipe


@public("gemmsmith.transformers")
class GemmsmithConfig(QuantizationConfigMixin):
    """Give it to `from_pretrained` as `quantization_config`, to quantize each layer as soon as it is read.

    The arguments are those of `gemmsmith.convert`, and so is the result.
    """

    _record: dict[str, Any] | None = None  # of a model that is quantized already

    def __init__(
        self,
        scheme: str | None = "fp8",
        *,
        ignore: str | Iterable[str] = (),
        group_size: int | None = None,
        fast_accum: bool = True,
    ) -> None:
        self.quant_method: Any = METHOD
        self.scheme, self.group_size, self.fast_accum = scheme, group_size, fast_accum
        self.ignore = list(ignore) if isinstance(ignore, Iterable) and not isinstance(ignore, str) else [ignore]
        for pattern in self.ignore:
            if not isinstance(pattern, str):
                raise TypeError(f"ignore must hold the names of modules, not {type(pattern).__name__}")
        self._recipe()

    def _recipe(self) -> Recipe | None:
        if self.scheme is not None:
            return Recipe.checked(self.scheme, self.group_size, self.fast_accum)
        if self.ignore or self.group_size is not None or self.fast_accum is not True:
            raise ValueError("ignore, group_size and fast_accum apply to quantized layers, and scheme=None makes none")
        return None

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        """Takes what `to_dict` gave."""
        if "scheme" in config_dict:
            config = cls(**{key: value for key, value in config_dict.items() if key != "quant_method"})
        else:
            configs.parse(config_dict)
            config = cls(None)
            config._record = copy.deepcopy(config_dict)
        unused = config.update(**kwargs)
        return (config, unused) if return_unused_kwargs else config

    def to_dict(self) -> dict[str, Any]:
        """The arguments, or on a quantized model the record that `save_pretrained` writes."""
        names = ("quant_method", "scheme", "ignore", "group_size", "fast_accum")
        return copy.deepcopy(self._record or {name: getattr(self, name) for name in names})

    def get(self, key: str, default: Any = None) -> Any:
        """transformers reads a config that it is given again as if it were a dict."""
        return self.to_dict().get(key, default)

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self.to_dict().items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GemmsmithConfig) and self.to_dict() == other.to_dict()


class Request(GemmsmithConfig):
    """How our `from_pretrained` hands the quantizer a checkpoint of any format, and learns its tensors' names."""

    stored: Stored

    def __init__(self, given: GemmsmithConfig, checkpoint: Scheme, device: torch.device) -> None:
        super().__init__(given.scheme, ignore=given.ignore, group_size=given.group_size, fast_accum=given.fast_accum)
        self.checkpoint, self.device = checkpoint, device
