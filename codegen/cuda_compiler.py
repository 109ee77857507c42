"""Chooses the compiler for NVIDIA's GPUs: the first that knows the targets, works here, and suits the driver."""

import ctypes
import json
import os
import re
import shlex
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from importlib import metadata

from . import nvrtc
from .platforms import STAND_INS
from .toolchain import BuildError, Compiler, output_of, which

Release = tuple[int, ...]  # of CUDA, such as (12, 4)

MINIMUM_NVCC = (12, 4)
NEWER_NVCC = {"sm_100": (12, 8), "sm_120": (12, 8)}  # for the targets that need more
MINIMUM_NVRTC = (12, 8)
DEFAULT_CUDA_HOME = "/usr/local/cuda"
# The parts are pinned together because nvcc's wheel admits a newer NVVM, whose PTX its own ptxas cannot read.
NVCC_WHEELS = tuple(f"nvidia-{part}==13.0.*" for part in ("cuda-nvcc", "cuda-crt", "cuda-runtime", "cuda-cccl", "nvvm"))
NVRTC_WHEELS = ("nvidia-cuda-nvrtc-cu12==12.8.*", "nvidia-cuda-runtime-cu12==12.8.*")


@dataclass(frozen=True)
class Nvrtc(Compiler):
    include: str  # the folder of cuda.h


def driver_release() -> Release | None:
    """The newest CUDA of the driver that must load the kernels: GEMMSMITH_CUDA, else the local one's, if any."""
    if text := os.environ.get("GEMMSMITH_CUDA"):
        if not re.fullmatch(r"\d\d(\.\d+)?", text):
            raise BuildError(f"GEMMSMITH_CUDA must be a release of CUDA, such as 12 or 12.8, not {text!r}")
        return _release(text)
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    # The toolkit's stub of the driver fails, and leaves a zero.
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


def locate_nvcc() -> str | None:
    """The first nvcc, whether or not it is fit."""
    return next(_nvcc_paths(), None)


def find_cuda_compiler(archs: Collection[str] = ()) -> Compiler:
    """The first fit nvcc, else NVRTC from NVIDIA's wheels. The error says what is wrong with each nvcc."""
    driver = _supported_driver()
    objections = []
    for path in _nvcc_paths():
        try:
            return _fit_nvcc(path, archs, driver)
        except BuildError as objection:
            objections.append(str(objection))
    # NVRTC cannot assemble one GPU's PTX for another.
    if STAND_INS.keys().isdisjoint(archs) and (found := _installed_nvrtc()):
        return found
    reasons = objections or ["nvcc was not found in CUDA_HOME, on PATH or among the installed packages"]
    advice = f"Set CUDA_HOME to a CUDA toolkit that suits, or run: pip install {shlex.join(_wheels(archs, driver))}"
    raise BuildError("\n".join([*reasons, advice]))


def missing_wheels(archs: Collection[str]) -> tuple[str, ...]:
    """The packages to install so that there is a fit compiler."""
    try:
        find_cuda_compiler(archs)
    except BuildError:
        return _wheels(archs, _supported_driver())
    return ()


def _supported_driver() -> Release | None:
    driver = driver_release()
    if driver and driver[0] < MINIMUM_NVCC[0]:
        raise BuildError(
            f"the NVIDIA driver supports CUDA {_text(driver)}, but gemmsmith needs CUDA {MINIMUM_NVCC[0]}. Update the "
            "driver, or set GEMMSMITH_CUDA to the release on the machine that will run the kernels."
        )
    return driver


def _wheels(archs: Collection[str], driver: Release | None) -> tuple[str, ...]:
    """CUDA 12's code loads on every driver that we support, so it is the choice for an unknown one."""
    if not STAND_INS.keys().isdisjoint(archs):
        return NVCC_WHEELS
    # pip asks only once, before anyone can see whether the wheels' nvcc accepts this system's g++ and C library.
    return NVCC_WHEELS + NVRTC_WHEELS if driver and driver[0] >= 13 else NVRTC_WHEELS


def _nvcc_paths() -> Iterator[str]:
    """Those in CUDA_HOME, on PATH, in the toolkit's usual folder and in NVIDIA's wheels, each once."""
    folders = [f"{home}/bin"] if (home := os.environ.get("CUDA_HOME")) else []
    folders += [*os.get_exec_path(), f"{DEFAULT_CUDA_HOME}/bin"]
    folders += [os.path.join(entry, "nvidia/cu13/bin") for entry in sys.path]
    return iter(dict.fromkeys(filter(None, (which("nvcc", [folder]) for folder in folders))))


def _fit_nvcc(path: str, archs: Collection[str], driver: Release | None) -> Compiler:
    found = re.search(r"\bV(\d+\.\d+\.\d+)", output_of([path, "--version"]))
    needed = max((NEWER_NVCC.get(arch, MINIMUM_NVCC) for arch in archs), default=MINIMUM_NVCC)
    if found is None or _release(found[1]) < needed:
        targets = " and ".join(arch for arch in archs if NEWER_NVCC.get(arch) == needed)
        raise BuildError(
            f"nvcc {_text(needed)} or newer is needed{targets and f' for {targets}'}, but {path} is "
            f"{found[1] if found else 'of an unknown version'}"
        )
    # A driver loads the machine code of every compiler of its own major release.
    if driver and _release(found[1])[0] > driver[0]:
        raise BuildError(f"{path} is {found[1]}, whose code a driver for CUDA {_text(driver)} cannot load")
    # Each nvcc refuses the host compilers and C libraries that are newer than itself.
    output_of([path, "-ptx", "-std=c++20", "-x", "cu", os.devnull, "-o", "/dev/stdout"])
    settings = [os.environ.get(name, "") for name in ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN")]
    return Compiler((path,), f"nvcc {found[1]}", json.dumps([found[1], *settings]))


def _installed_nvrtc() -> Nvrtc | None:
    try:
        compiler, headers = (metadata.distribution(wheel.partition("==")[0]) for wheel in NVRTC_WHEELS)
    except metadata.PackageNotFoundError:
        return None
    if _release(compiler.version) < MINIMUM_NVRTC:
        return None
    library = compiler.locate_file("nvidia/cuda_nvrtc/lib/libnvrtc.so.12")
    command, version = (sys.executable, "-I", "-S", nvrtc.__file__, str(library)), f"NVRTC {compiler.version}"
    return Nvrtc(command, version, version, str(headers.locate_file("nvidia/cuda_runtime/include")))


def _release(version: str) -> Release:
    return tuple(map(int, version.split(".")[:2]))


def _text(release: Release) -> str:
    return ".".join(map(str, release))
