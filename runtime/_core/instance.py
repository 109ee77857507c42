"""One compiled kernel, as the manifest describes it."""

import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from .._binding import Library

_FAMILIES: dict[str, type["Instance"]] = {}


class Instance:
    """Each kernel family subclasses it, as in `class Sort(Instance, family="sort")`.

    An attribute that a class annotates without a value is read from the manifest's entry, which must have it. So an
    axis that the generator has renamed fails when the manifest is loaded.
    """

    name: str
    archs: list[str]
    params: str  # the name of the struct that it takes
    threads: int  # the most that a block may have
    shared_bytes: int

    family: ClassVar[str] = ""
    _manifest_keys: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, family: str | None = None) -> None:
        if family:
            _FAMILIES[family], cls.family = cls, family
            annotated = ((name, owner) for owner in cls.__mro__ for name in inspect.get_annotations(owner))
            cls._manifest_keys = tuple(name for name, owner in annotated if name not in vars(owner))

    def __init__(self, entry: Mapping[str, Any], library: "Library | None" = None) -> None:
        vars(self).update({key: entry[key] for key in self._manifest_keys})
        self.library = library  # that holds its code, if the tuner built it apart from the package's own

    def __repr__(self) -> str:
        return self.name

    def suits(self, *, clips: bool) -> bool:
        """Whether selection should consider it on a device that has, or lacks, clipped tensor maps."""
        return True

    def multiplies(self, w_dtype: str, blockwise: bool) -> bool:
        """Whether it is a GEMM for such weights."""
        return False


def families() -> list[type[Instance]]:
    return list(_FAMILIES.values())


def instance_of(entry: Mapping[str, Any], library: "Library | None" = None) -> Instance:
    if entry["family"] not in _FAMILIES:
        raise RuntimeError(f"the manifest has a kernel family {entry['family']!r}, which no class in _families defines")
    return _FAMILIES[entry["family"]](entry, library)
