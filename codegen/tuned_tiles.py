"""Builds further tiles of shipped instances into a library of their own, for `python -m gemmsmith tune --tile`."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from .build import build_libraries, find_compilers, select_built
from .build_graph import open_graph
from .catalog import shipped
from .generate import TEMPLATES, generate
from .platforms import source_arch, vendor_of
from .spec import IllegalInstanceError, Instance
from .toolchain import BuildError, find_cxx


def variants(models: Collection[str], tiles: Sequence[tuple[int, int]], arch: str) -> tuple[list[Instance], list[str]]:
    """The new, legal instances that differ from one of the `models` only by a tile; and why a tile has none."""
    catalog = {instance.name: instance for instance in shipped()}
    found: dict[str, Instance] = {}
    notes = []
    for tile in tiles:
        before, reason = len(found), "it ships already, or does not fit this GPU"
        # The last reason is the one reported, and a general GEMM's says the most.
        for model in sorted(models, key=lambda name: catalog[name].platform in catalog[name].general_on):
            try:
                instance = replace(catalog[model], tile=tile)  # type: ignore[call-arg]
            except IllegalInstanceError as error:
                reason = str(error)
            else:
                if instance.name not in catalog and source_arch(arch) in instance.archs:
                    found[instance.name] = instance
        if len(found) == before:
            notes.append(f"there is no new instance with a tile of {tile[0]}x{tile[1]}: {reason}")
    return list(found.values()), notes


def _compile(instances: Sequence[Instance], arch: str, folder: Path) -> Path:
    generate(folder / "sources", instances)
    manifest = select_built(folder / "sources", [arch], None)
    with open_graph(folder / "objects") as graph:
        graph.link("generated", folder / "sources")
        graph.link("templates", TEMPLATES)
        return graph.directory / build_libraries(graph, find_compilers(manifest), find_cxx(), manifest)[vendor_of(arch)]


def build_library(instances: Sequence[Instance], arch: str, folder: Path) -> Path | None:
    """Needs no Python headers, as the binding is there already. Instances that spill are left out."""
    if not instances:
        return None
    try:
        return _compile(instances, arch, folder)
    except BuildError as error:
        compiled = [instance for instance in instances if not re.search(rf"/{instance.name}\b", str(error))]
        if len(compiled) == len(instances):
            raise
    return build_library(compiled, arch, folder)
