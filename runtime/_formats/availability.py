"""Refuses a format that a GPU has no kernels for."""

import functools

from .._core.device import Device
from .._core.manifest import shipped
from .weights import format_of


@functools.cache
def _archs(w_dtype: str, blockwise: bool) -> list[str]:
    suited = (each for each in shipped().instances.values() if each.multiplies(w_dtype, blockwise))
    return sorted({arch for each in suited for arch in each.archs})


def require_kernels(device: Device, name: str, w_dtype: str, blockwise: bool = False) -> None:
    """It asks the catalog. What only this build lacks is reported when an instance is chosen."""
    if device.source_arch not in (archs := _archs(w_dtype, blockwise)):
        raise RuntimeError(
            f"{name} needs kernels for the format {format_of(w_dtype, blockwise).name}, which "
            f"{device.name} ({device.arch}) lacks; they exist for {', '.join(archs)}"
        )
