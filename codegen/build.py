"""Compiles generated instances into a kernel library for each vendor, and the Python binding that loads them."""

import hashlib
import json
import os
import shutil
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import jinja2

from .build_archs import choose_archs
from .build_graph import Graph, open_graph
from .platforms import STAND_INS, source_arch, vendor_of
from .toolchain import BuildError, Compiler, find_clang, find_cxx, find_nvcc, find_pybind11, inspect_python

__all__ = ["BuildError", "build", "build_binding"]

_ROOT = Path(__file__).resolve().parent.parent
_TEMPLATES = _ROOT / "templates"
# Once installed, this package lies inside the runtime package instead of beside it.
_RUNTIME = _ROOT / "runtime" if (_ROOT / "runtime").is_dir() else _ROOT

_KERNEL_FLAGS = ("-std=c++20", "-O3", "-Itemplates", "-Igenerated/include")
_CUDA_FLAGS = ("-cubin", "-Itemplates/cuda")
# The kernels use only the compiler's builtins, so any ROCm, or a plain clang, builds them.
_HIP_FLAGS = (
    *("-xhip", "--cuda-device-only", "--no-gpu-bundle-output", "-nogpuinc", "-nogpulib", "-Itemplates/hip"),
    *("-fno-strict-aliasing", "-ffp-contract=off", "-Wno-c++11-narrowing", "-Rpass-analysis=kernel-resource-usage"),
    *("-fno-caret-diagnostics", "-Wno-pass-failed"),
    "-mcode-object-version=5",  # a new clang's default is too new for the runtime in an older torch
)
_HOST_FLAGS = ("-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra")


def build(
    generated: Path,
    *,
    archs: Sequence[str] | None = None,
    names: Collection[str] | None = None,
    build_dir: Path | None = None,
    dest: Path | None = None,
    jobs: int | None = None,
) -> list[Path]:
    """Builds the instances in `generated`, or those called `names`, and returns the paths of the libraries.

    The libraries and the binding replace those in `dest` only after everything has compiled. The compiler's report on
    each kernel, with its register count, is left in `build_dir`/cubins.
    """
    manifest = select_built(Path(generated), archs, names)
    targets = sorted({arch for instance in manifest["instances"] for arch in instance["archs"]})
    vendors = sorted(set(map(vendor_of, targets)))
    compilers = {vendor: find_nvcc(targets) if vendor == "cuda" else find_clang(targets) for vendor in vendors}
    cxx = find_cxx()
    with open_graph(Path(build_dir or _ROOT / "build")) as graph:
        graph.link("generated", Path(generated))
        binding, binding_name = _add_binding(graph, cxx, sys.executable)
        libraries = {vendor: add_library(graph, vendor, compilers[vendor], cxx, manifest) for vendor in vendors}
        graph.run(jobs)
        _publish(graph.directory / binding, Path(dest or _RUNTIME) / binding_name)
        return [
            _publish(graph.directory / library, Path(dest or _RUNTIME) / f"libgemmsmith_{vendor}.so")
            for vendor, library in libraries.items()
        ]


def build_binding(
    python: str | Path = sys.executable, *, build_dir: Path | None = None, dest: Path | None = None
) -> Path:
    """Builds only the binding, for the given interpreter, and returns its path. One library serves every Python."""
    with open_graph(Path(build_dir or _ROOT / "build")) as graph:
        binding, name = _add_binding(graph, find_cxx(), python)
        graph.run(jobs=1)
        return _publish(graph.directory / binding, Path(dest or _RUNTIME) / name)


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
    pybind11_include, pybind11_version = find_pybind11()
    graph.link("templates", _TEMPLATES)
    graph.link("runtime", _RUNTIME)
    name = f"_binding{python.extension_suffix}"
    output = graph.add(
        f"host/{name}",
        "runtime/_binding.cpp",
        cxx,
        ["-shared", "-std=c++20", "-O2", *_HOST_FLAGS, "-Itemplates", "-Wl,--no-as-needed", "-ldl"],
        system_includes=[pybind11_include, *python.includes],
        versions=[pybind11_version, python.version],
    )
    return output, name


def add_library(graph: Graph, vendor: str, compiler: Compiler, cxx: Compiler, manifest: dict[str, Any]) -> Path:
    archs = [arch for arch in manifest["archs"] if vendor_of(arch) == vendor]
    instances = [instance for instance in manifest["instances"] if vendor_of(instance["archs"][0]) == vendor]
    images = [
        {"name": instance["name"], "arch": arch, "cubin": _add_kernel(graph, compiler, instance, arch)}
        for instance in instances
        for arch in instance["archs"]
    ]
    # nvcc passes a .cpp file to the host compiler, and knows where its own cuda.h lies.
    host, flags = (compiler, [f"-Xcompiler={','.join(_HOST_FLAGS)}"]) if vendor == "cuda" else (cxx, list(_HOST_FLAGS))
    launcher = graph.add(
        f"host/{vendor}.o",
        "templates/host/library.cpp",
        host,
        ["-c", "-std=c++20", "-O2", *flags, "-Itemplates", f"-Itemplates/host/{vendor}"],
        versions=[cxx.identity],
    )
    manifest_text = json.dumps({**manifest, "instances": instances, "archs": archs, "compiler": compiler.version})
    template = jinja2.Template((_TEMPLATES / "host/images.cpp.j2").read_text(), trim_blocks=True)
    (graph.directory / f"{vendor}.json").write_text(manifest_text)
    (graph.directory / f"{vendor}.cpp").write_text(template.render(manifest=f"{vendor}.json", images=images))
    return graph.add(
        f"host/libgemmsmith_{vendor}.so",
        f"{vendor}.cpp",
        cxx,
        ["-shared", "-std=c++20", *_HOST_FLAGS, "-Itemplates", str(launcher), "-pthread", "-ldl"],
        inputs=[launcher, *(image["cubin"] for image in images)],
        versions=[hashlib.sha256(manifest_text.encode()).hexdigest()],
    )


def _add_kernel(graph: Graph, compiler: Compiler, instance: dict[str, Any], arch: str) -> Path:
    if vendor_of(arch) == "hip":
        suffix, flags = "hsaco", [*_HIP_FLAGS, f"--offload-arch={arch}"]
    elif arch in STAND_INS:  # its spills are not reported, as they say nothing of the GPU that it stands in for
        suffix, flags = "cubin", [*_CUDA_FLAGS, f"-gencode=arch={STAND_INS[arch]},code=sm_90"]
    else:
        gencode = f"-gencode=arch={arch.replace('sm_', 'compute_')},code={arch}"
        suffix, flags = "cubin", [*_CUDA_FLAGS, "-Xptxas=-v", gencode]
    target = f"cubins/{arch}/{instance['name']}.{suffix}"
    return graph.add(target, f"generated/{instance['file']}", compiler, [*flags, *_KERNEL_FLAGS])


def _publish(source: Path, target: Path) -> Path:
    """Replaces `target` in one step: a reader gets the old file or the new, and one already loaded stays intact."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f"{target.name}.{os.urandom(8).hex()}.tmp")
    try:
        shutil.copy(source, partial)
        return partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
