"""Refuses a format that a GPU has no kernels for."""

import functools

from .._core.device import Device
from .._core.manifest import shipped
from .._select.legal import FAMILIES

SPELLED = {"pi4": "packed int4", "pi8": "packed int8", "pe4m3": "packed FP8", "i8": "int8", "e4m3": "FP8"}


@functools.cache
def _archs(w_dtype: str, blockwise: bool) -> list[str]:
    products = (each for each in shipped().instances.values() if each.family in FAMILIES)
    suited = (each for each in products if (each.w_dtype, getattr(each, "blockwise", False)) == (w_dtype, blockwise))
    return sorted({arch for each in suited for arch in each.archs})


def require_kernels(device: Device, name: str, w_dtype: str, blockwise: bool = False) -> None:
    """It asks the catalog. What only this build lacks is reported when an instance is chosen."""
    if device.arch.partition("@")[0] not in (archs := _archs(w_dtype, blockwise)):
        raise RuntimeError(
            f"{name} needs kernels for {'block-scaled ' * blockwise}{SPELLED.get(w_dtype, w_dtype)} weights, which "
            f"{device.name} ({device.arch}) lacks; they exist for {', '.join(archs)}"
        )
