"""What pyproject.toml cannot declare: packages found under other names, and the native build."""

import os
import sysconfig
from pathlib import Path
from tempfile import TemporaryDirectory

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

from codegen.build import BuildError, build

STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")


class BuildKernels(build_ext):
    def run(self) -> None:
        dest = None if self.inplace else Path(self.build_lib, "gemmsmith")
        jobs = int(limit) if (limit := os.environ.get("MAX_JOBS")) else None
        try:
            build(Path("generated"), dest=dest, jobs=jobs, strict=os.environ.get("GEMMSMITH_STRICT") == "1")
        except BuildError as error:
            raise CompileError(str(error)) from None


def packages(folder: str, name: str) -> list[str]:
    return [name, *(f"{name}.{child}" for child in find_packages(folder))]


# setuptools never cleans its staging folder, so a lasting one would carry deleted files into later wheels.
with TemporaryDirectory() as staging:
    setup(
        packages=[
            *packages("runtime", "gemmsmith"),
            *packages("codegen", "gemmsmith.codegen"),
            "gemmsmith.templates",
            "gemmsmith.generated",
        ],
        ext_modules=[Extension("gemmsmith._binding", sources=[], py_limited_api=STABLE_ABI)],
        cmdclass={"build_ext": BuildKernels},
        options={"build": {"build_base": staging}, "bdist_wheel": {"py_limited_api": "cp311"} if STABLE_ABI else {}},
    )
