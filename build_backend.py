"""setuptools' build backend, with the generator run first and NVIDIA's compiler fetched where it is needed."""

from pathlib import Path
from typing import Any

from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403 (the hooks that need no change)

from codegen.build_archs import choose_archs
from codegen.cuda_compiler import missing_wheels
from codegen.generate import generate
from codegen.platforms import PLATFORMS, vendor_of


def _compiler_wheels() -> list[str]:
    archs = choose_archs(None, [arch for platform in PLATFORMS.values() for arch in platform.archs])
    return list(missing_wheels(archs)) if "cuda" in map(vendor_of, archs) else []


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return build_meta.get_requires_for_build_wheel(config_settings) + _compiler_wheels()


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:
    return build_meta.get_requires_for_build_editable(config_settings) + _compiler_wheels()


# The generator is no build_py step, because setuptools ignores the errors of those in an editable install.
def build_wheel(wheel_directory: str, config_settings: Any = None, metadata_directory: str | None = None) -> str:
    generate(Path("generated").resolve())
    return build_meta.build_wheel(wheel_directory, config_settings, metadata_directory)


def build_editable(wheel_directory: str, config_settings: Any = None, metadata_directory: str | None = None) -> str:
    generate(Path("generated").resolve())
    return build_meta.build_editable(wheel_directory, config_settings, metadata_directory)
