"""An AMD GPU on the host. The real planners, binding and HIP library launch the generated .hip files, compiled by clang
for the CPU, into runtime.cpp. It shows wrong indices, formats and barriers, but neither speed nor faults of the GPU's
compiler."""

import contextlib
import ctypes
import functools
import json
import subprocess
import zlib
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jinja2
import torch
from raw_manifest import content, shipped

from codegen.toolchain import find_clang, find_cxx
from gemmsmith._core import device, plan
from gemmsmith._core.profiles import PROFILES
from gemmsmith._core.view import View

HERE = Path(__file__).parent
ROOT = HERE.parents[3]
ARCHS = ["gfx90a", "gfx942", "gfx950"]
SHARED = ["-std=c++20", "-shared", "-fPIC"]
LOADER = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
BORROWED = ("block_table", "block_rows", "block_weights", "block_codes")  # Hopper's own, but written for any warp


def _manifest():
    """The MI350 also gets the borrowed families, so that they are tested without a GPU."""
    found = content() | {"compiler": "clang, for the host"}
    for entry in found["instances"]:
        entry["archs"] += ["gfx950"] * (entry["family"] in BORROWED)
    return found


class OnHost(torch.overrides.TorchFunctionMode):
    """Leaves on the CPU what is sent to the GPU."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        def here(value):
            return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value

        if func is torch.Tensor.cuda:
            return args[0].clone()
        return func(*map(here, args), **{name: here(value) for name, value in (kwargs or {}).items()})


def _build_runtime(folder):
    folder.mkdir(exist_ok=True)
    cxx = [*find_cxx().command, *SHARED, f"-I{ROOT}/templates"]
    empty = zlib.compress(b"")
    images = [
        {"name": each["name"], "arch": arch, "file": "empty", "compressed_bytes": len(empty), "bytes": 0}
        for each in _manifest()["instances"]
        for arch in each["archs"]
        if arch in ARCHS
    ]
    template = jinja2.Template((ROOT / "templates/host/images.cpp.j2").read_text())
    (folder / "empty").write_bytes(empty)
    (folder / "manifest.json").write_text(json.dumps(_manifest()))
    (folder / "images.cpp").write_text(template.render(manifest="manifest.json", images=images))
    library = [f"-I{ROOT}/templates/host/hip", ROOT / "templates/host/library.cpp", "images.cpp", "-ldl"]
    subprocess.run([*cxx, *library, "-o", "libgemmsmith_hip.so"], cwd=folder, check=True)
    subprocess.run([*cxx, "-O2", HERE / "runtime.cpp", "-o", "libamdhip64.so"], cwd=folder, check=True)


@functools.cache
def runtime(folder):
    """The stand-in for HIP's runtime, loaded as torch would load the real one. Another process may have built it."""
    if not (folder / "libamdhip64.so").exists():
        _build_runtime(folder)
    return ctypes.CDLL(folder / "libamdhip64.so", ctypes.RTLD_GLOBAL)


def compile_for_host(source, arch, output, templates=ROOT / "templates"):
    flags = ["-xc++", "-O1", "-fno-unroll-loops", "-fno-strict-aliasing", "-ffp-contract=off", "-w"]
    flags += ["-Wno-c++11-narrowing", "-fvisibility-inlines-hidden", f"-D__{arch}__", "-include", HERE / "builtins.h"]
    includes = [f"-I{path}" for path in (templates, templates / "hip", ROOT / "generated/include", HERE / "cuda")]
    subprocess.run([*find_clang().command, *SHARED, *flags, *includes, source, "-o", output], check=True)
    return ctypes.CDLL(output)


def _load(name, arch, output, templates):
    try:
        library = compile_for_host(ROOT / "generated" / shipped().instances[name].file, arch, output, templates)
    except subprocess.CalledProcessError:  # which could not cross the kernel library
        return None
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value


def _forget():
    for cached in (device.card, device.library):
        cached.cache_clear()
    plan._plans.clear()


@contextlib.contextmanager
def emulated(arch, folder, *, sms=None, templates=ROOT / "templates", index=0):
    """Makes every tensor count as lying on such a GPU, and yields its Device.

    The library keeps a kernel for each device, so other `templates` need an `index` of their own.
    """
    like = next(each for each in PROFILES.values() if each.arch == arch)
    card = SimpleNamespace(name=like.name, gcnArchName=f"{arch}:sramecc+:xnack-", multi_processor_count=sms or like.sms)
    loader = LOADER(lambda name: _load(name.decode(), arch, folder / f"{name.decode()}.{arch}.{index}.so", templates))
    runtime(folder).wave64_set_loader(loader)
    view_of, gpu = View.of, torch.device("cuda", index)

    def allocate(shape, strides, dtype):
        tensor = torch.empty_strided(shape, strides, dtype=dtype)
        tensor.untyped_storage().fill_(0xFF)
        return tensor

    patches = [
        (torch.version, "hip", "emulated"),
        (torch.cuda, "get_device_properties", lambda _: card),
        (torch._C, "_cuda_getDevice", lambda: index),
        (torch._C, "_cuda_getCurrentRawStream", lambda _: 0),
        (torch._C._dynamo.guards, "_empty_strided_cuda", allocate),
        (View, "of", staticmethod(lambda *arguments: replace(view_of(*arguments), device=gpu))),
        (device, "PACKAGE", folder),
    ]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch, create=True))
        stack.enter_context(OnHost())
        stack.callback(_forget)
        _forget()
        yield device.card(index)
