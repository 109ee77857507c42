"""Finds the programs that a build needs: clang, a C++ compiler, ninja and a Python to build the binding for."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import ninja

MINIMUM_CLANG = 18
NEWER_CLANG = {"gfx950": 20}  # for the targets that need more
ROCM_WITH_CLANG = {18: "6.2", 20: "7.0"}
DEFAULT_ROCM_PATH = "/opt/rocm"


class BuildError(RuntimeError):
    """The build cannot go on; the message says why."""


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    version: str
    identity: str  # Changes when the output may change, but not when the same compiler is found at another path.


@dataclass(frozen=True)
class Python:
    includes: tuple[str, ...]
    extension_suffix: str
    version: str
    stable_abi: bool  # which a free-threaded Python lacks


def locate_clang() -> str | None:
    """ROCm's clang, from ROCM_PATH, ROCm's usual folder, AMD's wheels or PATH; else the newest plain one on PATH."""
    roots = [
        os.environ.get("ROCM_PATH"),
        DEFAULT_ROCM_PATH,
        *(os.path.join(entry, "_rocm_sdk_core") for entry in sys.path),
    ]
    folders = [f"{root}/{inside}" for root in roots if root for inside in ("lib/llvm/bin", "llvm/bin")]
    numbered = [path.name for folder in os.get_exec_path() for path in Path(folder).glob("clang++-[0-9][0-9]")]
    on_path = (which(name, os.get_exec_path()) for name in ("amdclang++", *sorted(numbered, reverse=True), "clang++"))
    return which("clang++", folders) or next(filter(None, on_path), None)


def find_clang(archs: Collection[str] = ()) -> Compiler:
    """A clang that can compile for all of `archs`."""
    path = locate_clang()
    needed = max((NEWER_CLANG.get(arch, MINIMUM_CLANG) for arch in archs), default=MINIMUM_CLANG)
    targets = " and ".join(arch for arch in archs if NEWER_CLANG.get(arch) == needed) or "AMD GPUs"
    advice = f"Install ROCm {ROCM_WITH_CLANG[needed]} or newer and set ROCM_PATH, or clang and lld {needed} or newer."
    if path is None:
        raise BuildError(f"no compiler for {targets} was found. {advice}")
    banner = output_of([path, "--version"]).partition("\n")[0]
    found = re.search(r"clang version (\d+)", banner)
    if found is None or int(found[1]) < needed:
        raise BuildError(f"{path} is too old to compile for {targets} ({banner}). {advice}")
    return Compiler((path,), banner, json.dumps([banner]))


def find_cxx() -> Compiler:
    name, *arguments = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    path = which(name, os.get_exec_path())
    if path is None:
        raise BuildError(f"the C++ compiler {name!r} was not found. Install g++ 10 or newer, or set CXX.")
    version = output_of([path, *arguments, "--version"]).partition("\n")[0]
    return Compiler((path, *arguments), version, json.dumps([version, *arguments]))


def find_ninja() -> str:
    # BIN_DIR serves an environment that was not activated; PATH serves pip's isolated one, where BIN_DIR is empty.
    path = which("ninja", [ninja.BIN_DIR, *os.get_exec_path()])
    if path is None:
        raise BuildError("the ninja program was not found. Run: pip install --force-reinstall ninja")
    return path


def inspect_python(executable: str | Path) -> Python:
    query = (
        "import json, platform, sysconfig as s; print(json.dumps([s.get_path('include'), s.get_path('platinclude'),"
        " s.get_config_var('EXT_SUFFIX'), platform.python_version(), s.get_config_var('Py_GIL_DISABLED')]))"
    )
    include, platform_include, suffix, version, free = json.loads(output_of([str(executable), "-I", "-c", query]))
    if not Path(include, "Python.h").is_file():
        raise BuildError(f"{include} has no Python.h. Install the development headers of Python {version}.")
    return Python((include, platform_include), suffix if free else ".abi3.so", version, stable_abi=not free)


def which(name: str, folders: Sequence[str]) -> str | None:
    path = shutil.which(name, path=os.pathsep.join(filter(None, folders)))
    return path and os.path.abspath(path)


def output_of(command: Sequence[str]) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except OSError as error:
        raise BuildError(f"cannot run {command[0]}: {error.strerror}") from None
    except subprocess.CalledProcessError as error:
        raise BuildError(f"{command[0]} exited with status {error.returncode}: {error.stderr.strip()}") from None
