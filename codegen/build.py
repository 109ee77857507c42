"""Compiles generated instances into a kernel library for each vendor, and the Python binding that loads them."""

import hashlib
import json
import logging
import os
import re
import shutil
import sys
import zlib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from .build_archs import choose_archs
from .build_graph import Graph, open_graph
from .cuda_compiler import Nvrtc, find_cuda_compiler
from .platforms import STAND_INS, source_arch, vendor_of
from .toolchain import BuildError, Compiler, find_clang, find_cxx, inspect_python

__all__ = ["BuildError", "build", "build_binding"]

_ROOT = Path(__file__).resolve().parent.parent
_TEMPLATES = _ROOT / "templates"
# Once installed, this package lies inside the runtime package instead of beside it.
_RUNTIME = _ROOT / "runtime" if (_ROOT / "runtime").is_dir() else _ROOT

# A compiler succeeds after each of these, but the kernel is slower than the one that was written.
SLOW = re.compile(r"\b[1-9]\d* bytes spill|instructions are serialized|'setmaxnreg' ignored|ScratchSize.*: [1-9]\d*")

_KERNEL_FLAGS = ("-std=c++20", "-Itemplates", "-Igenerated/include")
_NVCC_FLAGS = ("-cubin", "-O3", "-Itemplates/cuda")
_NVRTC_FLAGS = ("-default-device", "-minimal", "-Itemplates/cuda", "-Itemplates/cuda/nvrtc")
# The kernels use only the compiler's builtins, so any ROCm, or a plain clang, builds them.
_HIP_FLAGS = (
    *("-xhip", "-O3", "--cuda-device-only", "--no-gpu-bundle-output", "-nogpuinc", "-nogpulib", "-Itemplates/hip"),
    *("-fno-strict-aliasing", "-ffp-contract=off", "-Wno-c++11-narrowing", "-Rpass-analysis=kernel-resource-usage"),
    *("-fno-caret-diagnostics", "-Wno-pass-failed"),
    "-mcode-object-version=5",  # a new clang's default is too new for the runtime in an older torch
)
_HOST_FLAGS = ("-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra")

_log = logging.getLogger(__name__)


class Image(NamedTuple):
    """An instance's machine code for one architecture."""

    name: str
    arch: str
    path: Path  # in the graph's folder


def build(
    generated: Path,
    *,
    archs: Sequence[str] | None = None,
    names: Collection[str] | None = None,
    build_dir: Path | None = None,
    dest: Path | None = None,
    jobs: int | None = None,
    strict: bool = True,
) -> list[Path]:
    """Builds the instances in `generated`, or those called `names`, and returns the paths of the libraries.

    The libraries and the binding replace those in `dest` only after everything has compiled. The compiler's report on
    each kernel, with its register count, is left in `build_dir`/cubins. A kernel that spills, or that the compiler
    slowed in another way, is an error if `strict`, and else a warning that the library's manifest keeps.
    """
    manifest = select_built(Path(generated), archs, names)
    compilers = find_compilers(manifest)
    cxx = find_cxx()
    with open_graph(Path(build_dir or _ROOT / "build")) as graph:
        graph.link("generated", Path(generated))
        binding, binding_name = _add_binding(graph, cxx, sys.executable)
        libraries = build_libraries(graph, compilers, cxx, manifest, jobs=jobs, strict=strict)
        _publish_binding(graph.directory / binding, Path(dest or _RUNTIME) / binding_name)
        return [
            _publish(graph.directory / library, Path(dest or _RUNTIME) / f"libgemmsmith_{vendor}.so")
            for vendor, library in libraries.items()
        ]


def build_binding(
    python: str | Path = sys.executable, *, build_dir: Path | None = None, dest: Path | None = None
) -> Path:
    """Builds only the binding, for the given interpreter, and returns its path."""
    with open_graph(Path(build_dir or _ROOT / "build")) as graph:
        binding, name = _add_binding(graph, find_cxx(), python)
        graph.run(jobs=1)
        return _publish_binding(graph.directory / binding, Path(dest or _RUNTIME) / name)


def _built_for(manifest: dict[str, Any], archs: Sequence[str]) -> list[dict[str, Any]]:
    """The instances that serve any of `archs`, each naming only those."""
    return [
        {**instance, "archs": served}
        for instance in manifest["instances"]
        if (served := [arch for arch in archs if source_arch(arch) in instance["archs"]])
    ]


def select_built(generated: Path, archs: Sequence[str] | None, names: Collection[str] | None) -> dict[str, Any]:
    """The manifest, cut down to the instances and architectures to build."""
    path = generated / "manifest.json"
    try:
        manifest = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise BuildError(f"cannot read {path}; run the generator first ({error})") from None
    chosen = choose_archs(archs, {arch for instance in manifest["instances"] for arch in instance["archs"]})
    instances = [each for each in _built_for(manifest, chosen) if names is None or each["name"] in names]
    if unknown := sorted(set(names or ()) - {instance["name"] for instance in instances}):
        raise BuildError(f"{path} has no instance for {', '.join(chosen)} named {', '.join(unknown)}")
    if not instances:
        raise BuildError("names is empty: there is nothing to build")
    if absent := [instance["file"] for instance in instances if not (generated / instance["file"]).is_file()]:
        raise BuildError(f"{generated} lacks {', '.join(absent)}; run the generator again")
    return {**manifest, "instances": instances, "archs": chosen}


def _add_binding(graph: Graph, cxx: Compiler, executable: str | Path) -> tuple[Path, str]:
    python = inspect_python(executable)
    graph.link("templates", _TEMPLATES)
    graph.link("runtime", _RUNTIME)
    name = f"_binding{python.extension_suffix}"
    abi = ["-DPy_LIMITED_API=0x030B0000"] if python.stable_abi else []
    output = graph.add(
        f"host/{name}",
        "runtime/_binding.cpp",
        cxx,
        ["-shared", "-std=c++20", "-O2", *abi, *_HOST_FLAGS, "-Itemplates", "-Wl,--no-as-needed", "-ldl"],
        system_includes=python.includes,
        versions=[python.version],
    )
    return output, name


def find_compilers(manifest: dict[str, Any]) -> dict[str, Compiler]:
    """One for each vendor that the instances need."""
    targets = sorted({arch for instance in manifest["instances"] for arch in instance["archs"]})
    finders = {"cuda": find_cuda_compiler, "hip": find_clang}
    return {vendor: finders[vendor](targets) for vendor in sorted(set(map(vendor_of, targets)))}


def build_libraries(
    graph: Graph,
    compilers: dict[str, Compiler],
    cxx: Compiler,
    manifest: dict[str, Any],
    *,
    jobs: int | None = None,
    strict: bool = True,
) -> dict[str, Path]:
    """Runs the graph with the kernels added, and returns each vendor's library in the graph's folder."""
    launchers = {vendor: _add_launcher(graph, vendor, compiler, cxx) for vendor, compiler in compilers.items()}
    images = [
        Image(instance["name"], arch, _add_kernel(graph, compilers[vendor_of(arch)], instance, arch))
        for instance in manifest["instances"]
        for arch in instance["archs"]
    ]
    graph.run(jobs)
    slow = _slow_kernels(graph, images, strict)
    libraries = {}
    for vendor, compiler in compilers.items():
        own = _vendors_part(manifest, vendor, slow) | {"compiler": compiler.version}
        libraries[vendor] = _add_library(graph, vendor, cxx, launchers[vendor], own, images)
    graph.run(jobs)
    return libraries


def _add_kernel(graph: Graph, compiler: Compiler, instance: dict[str, Any], arch: str) -> Path:
    if vendor_of(arch) == "hip":
        flags = [*_HIP_FLAGS, f"--offload-arch={arch}"]
    elif isinstance(compiler, Nvrtc):
        flags = [*_NVRTC_FLAGS, "-Xptxas=-v", f"-arch={arch}"]
    elif arch in STAND_INS:  # its spills are not reported, as they say nothing of the GPU that it stands in for
        flags = [*_NVCC_FLAGS, f"-gencode=arch={STAND_INS[arch]},code=sm_90"]
    else:
        flags = [*_NVCC_FLAGS, "-Xptxas=-v", f"-gencode=arch={arch.replace('sm_', 'compute_')},code={arch}"]
    target = f"cubins/{arch}/{instance['name']}.{'hsaco' if vendor_of(arch) == 'hip' else 'cubin'}"
    return graph.add(target, f"generated/{instance['file']}", compiler, [*flags, *_KERNEL_FLAGS])


def _add_launcher(graph: Graph, vendor: str, compiler: Compiler, cxx: Compiler) -> Path:
    host, flags, includes = cxx, list(_HOST_FLAGS), []
    if isinstance(compiler, Nvrtc):
        includes = [compiler.include]
    elif vendor == "cuda":  # nvcc passes a .cpp file to the host compiler, and knows where its own cuda.h lies
        host, flags = compiler, [f"-Xcompiler={','.join(_HOST_FLAGS)}"]
    return graph.add(
        f"host/{vendor}.o",
        "templates/host/library.cpp",
        host,
        ["-c", "-std=c++20", "-O2", *flags, "-Itemplates", f"-Itemplates/host/{vendor}"],
        system_includes=includes,
        versions=[cxx.identity, compiler.identity],
    )


def _slow_kernels(graph: Graph, images: Sequence[Image], strict: bool) -> dict[Image, str]:
    """What the compiler said of each kernel that it slowed. The logs last, so a kernel built earlier counts too."""
    slow = {
        image: found[0]
        for image in images
        if (found := SLOW.search((graph.directory / f"{image.path}.log").read_text(encoding="utf-8")))
    }
    listing = "".join(f"\n  {image.arch}/{image.name}: {reason}" for image, reason in slow.items())
    if slow and strict:
        raise BuildError(f"these kernels were rejected as slow:{listing}")
    if slow:
        _log.warning("warning: these kernels give right results, but this compiler has made them slower:%s", listing)
    return slow


def _vendors_part(manifest: dict[str, Any], vendor: str, slow: dict[Image, str]) -> dict[str, Any]:
    return {
        **manifest,
        "instances": [instance for instance in manifest["instances"] if vendor_of(instance["archs"][0]) == vendor],
        "archs": [arch for arch in manifest["archs"] if vendor_of(arch) == vendor],
        "slow": [[image.name, image.arch, reason] for image, reason in slow.items() if vendor_of(image.arch) == vendor],
    }


def _add_library(
    graph: Graph, vendor: str, cxx: Compiler, launcher: Path, manifest: dict[str, Any], images: Sequence[Image]
) -> Path:
    embedded = [_compress(graph, image) for image in images if vendor_of(image.arch) == vendor]
    manifest_text = json.dumps(manifest)
    template = jinja2.Template((_TEMPLATES / "host/images.cpp.j2").read_text(), trim_blocks=True)
    (graph.directory / f"{vendor}.json").write_text(manifest_text)
    (graph.directory / f"{vendor}.cpp").write_text(template.render(manifest=f"{vendor}.json", images=embedded))
    return graph.add(
        f"host/libgemmsmith_{vendor}.so",
        f"{vendor}.cpp",
        cxx,
        ["-shared", "-std=c++20", *_HOST_FLAGS, "-Itemplates", str(launcher), "-pthread", "-ldl"],
        versions=[hashlib.sha256(manifest_text.encode()).hexdigest()],
    )


def _compress(graph: Graph, image: Image) -> dict[str, Any]:
    """Writes the image in zlib's format, unless an earlier build has, and describes it for images.cpp.j2."""
    plain, compressed = graph.directory / image.path, graph.directory / f"{image.path}.z"
    if not compressed.exists():
        partial = compressed.with_suffix(".tmp")
        partial.write_bytes(zlib.compress(plain.read_bytes()))
        partial.replace(compressed)
    sizes = {"compressed_bytes": compressed.stat().st_size, "bytes": plain.stat().st_size}
    return {"name": image.name, "arch": image.arch, "file": f"{image.path}.z", **sizes}


def _publish_binding(source: Path, target: Path) -> Path:
    if target.name.endswith(".abi3.so"):  # Python would prefer an older one that was built for its own version
        for older in target.parent.glob("_binding.cpython-*[0-9]-*-linux-*.so"):
            older.unlink()
    return _publish(source, target)


def _publish(source: Path, target: Path) -> Path:
    """Replaces `target` in one step: a reader gets the old file or the new, and one already loaded stays intact."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f"{target.name}.{os.urandom(8).hex()}.tmp")
    try:
        shutil.copy(source, partial)
        return partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
