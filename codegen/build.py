"""Compiles generated instances into the kernel library, and the Python binding that loads it."""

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
from .toolchain import BuildError, Compiler, find_cxx, find_nvcc, find_pybind11, inspect_python

__all__ = ["LIBRARY_NAME", "BuildError", "build", "build_binding"]

LIBRARY_NAME = "libgemmsmith_cuda.so"

_ROOT = Path(__file__).resolve().parent.parent
_TEMPLATES = _ROOT / "templates"
# Once installed, this package lies inside the runtime package instead of beside it.
_RUNTIME = _ROOT / "runtime" if (_ROOT / "runtime").is_dir() else _ROOT

_KERNEL_FLAGS = ("-cubin", "-std=c++20", "-O3", "-Xptxas=-v", "-Itemplates", "-Igenerated/include")
_HOST_FLAGS = ("-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra")


def build(
    generated: Path,
    *,
    archs: Sequence[str] | None = None,
    names: Collection[str] | None = None,
    build_dir: Path | None = None,
    dest: Path | None = None,
    jobs: int | None = None,
) -> Path:
    """Builds the instances in `generated`, or those called `names`, and returns the path of the library.

    The library and the binding replace those in `dest` only after everything has compiled. ptxas's report on each
    kernel, with its register count, is left in `build_dir`/cubins.
    """
    manifest = _select(Path(generated), archs, names)
    nvcc, cxx = find_nvcc(), find_cxx()
    manifest["compiler"] = nvcc.version
    with open_graph(Path(build_dir or _ROOT / "build")) as graph:
        graph.link("generated", Path(generated))
        binding, binding_name = _add_binding(graph, cxx, sys.executable)
        library = _add_library(graph, nvcc, cxx, manifest)
        graph.run(jobs)
        _publish(graph.directory / binding, Path(dest or _RUNTIME) / binding_name)
        return _publish(graph.directory / library, Path(dest or _RUNTIME) / LIBRARY_NAME)


def build_binding(
    python: str | Path = sys.executable, *, build_dir: Path | None = None, dest: Path | None = None
) -> Path:
    """Builds only the binding, for the given interpreter, and returns its path. One library serves every Python."""
    with open_graph(Path(build_dir or _ROOT / "build")) as graph:
        binding, name = _add_binding(graph, find_cxx(), python)
        graph.run(jobs=1)
        return _publish(graph.directory / binding, Path(dest or _RUNTIME) / name)


def _select(generated: Path, archs: Sequence[str] | None, names: Collection[str] | None) -> dict[str, Any]:
    """The manifest, cut down to the instances and architectures to build."""
    path = generated / "manifest.json"
    try:
        manifest = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise BuildError(f"cannot read {path}; run the generator first ({error})") from None
    chosen = choose_archs(archs, {arch for instance in manifest["instances"] for arch in instance["archs"]})
    instances = [
        {**instance, "archs": shared}
        for instance in manifest["instances"]
        if (names is None or instance["name"] in names) and (shared := [a for a in instance["archs"] if a in chosen])
    ]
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


def _add_library(graph: Graph, nvcc: Compiler, cxx: Compiler, manifest: dict[str, Any]) -> Path:
    images = [
        {"name": instance["name"], "arch": arch, "cubin": _add_cubin(graph, nvcc, instance, arch)}
        for instance in manifest["instances"]
        for arch in instance["archs"]
    ]
    # nvcc passes a .cpp file to the host compiler, and knows where its own cuda.h lies.
    launcher = graph.add(
        "host/library.o",
        "templates/host/library.cpp",
        nvcc,
        ["-c", "-std=c++20", "-O2", f"-Xcompiler={','.join(_HOST_FLAGS)}", "-Itemplates"],
        versions=[cxx.identity],
    )
    manifest_text = json.dumps(manifest)
    template = jinja2.Template((_TEMPLATES / "host/images.cpp.j2").read_text(), trim_blocks=True)
    (graph.directory / "manifest.json").write_text(manifest_text)
    (graph.directory / "images.cpp").write_text(template.render(images=images))
    return graph.add(
        f"host/{LIBRARY_NAME}",
        "images.cpp",
        cxx,
        ["-shared", "-std=c++20", *_HOST_FLAGS, "-Itemplates", str(launcher), "-pthread", "-ldl"],
        inputs=[launcher, *(image["cubin"] for image in images)],
        versions=[hashlib.sha256(manifest_text.encode()).hexdigest()],
    )


def _add_cubin(graph: Graph, nvcc: Compiler, instance: dict[str, Any], arch: str) -> Path:
    gencode = f"-gencode=arch={arch.replace('sm_', 'compute_')},code={arch}"
    target = f"cubins/{arch}/{instance['name']}.cubin"
    return graph.add(target, f"generated/{instance['file']}", nvcc, [*_KERNEL_FLAGS, gencode])


def _publish(source: Path, target: Path) -> Path:
    """Replaces `target` in one step: a reader gets the old file or the new, and one already loaded stays intact."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f"{target.name}.{os.urandom(8).hex()}.tmp")
    try:
        shutil.copy(source, partial)
        return partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
