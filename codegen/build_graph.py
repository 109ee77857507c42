"""A ninja build whose outputs are named after what they are made from.

An output's name holds a hash of its source, headers, flags and compiler version, and the file appears only when it is
complete. So a file that exists is up to date: neither timestamps nor the paths of the tools, which pip changes for
every install, play a part.
"""

import fcntl
import hashlib
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ninja import ninja_syntax

from . import compile as wrapper
from .toolchain import BuildError, Compiler, find_ninja

SIDE_FILES = (".log", ".z")  # that may lie beside an output: the compiler's messages, and the output compressed


@dataclass(frozen=True)
class _Step:
    target: Path
    output: Path
    command: list[str]


class Graph:
    """The steps of one build. All paths are relative to `directory`, so that compilers see only plain names."""

    def __init__(self, directory: Path, lock: int) -> None:
        self.directory = directory
        self._lock = lock
        self._steps: list[_Step] = []

    def link(self, name: str, folder: Path) -> None:
        """Makes `folder` visible to the compilers as `name`."""
        link = self.directory / name
        if link.resolve() == folder.resolve():
            return
        if link.exists() and not link.is_symlink():
            raise BuildError(f"{link} is in the way: use a build folder that holds nothing else")
        link.unlink(missing_ok=True)
        link.symlink_to(folder.resolve(), target_is_directory=True)

    def add(
        self,
        target: str,
        source: str,
        compiler: Compiler,
        flags: Sequence[str],
        *,
        system_includes: Sequence[str] = (),
        versions: Sequence[str] = (),
    ) -> Path:
        """Adds a step and returns its output. `versions` stands in the hash for the contents of `system_includes`."""
        contents = wrapper.fingerprint(source, flags, self.directory)
        recipe = [contents, compiler.identity, *flags, *versions]
        key = hashlib.sha256(json.dumps(recipe).encode()).hexdigest()[:16]
        output = Path(f"{target}.{key}{Path(target).suffix}")
        command = [sys.executable, "-I", "-S", wrapper.__file__, str(output), source, contents, *compiler.command]
        command += [*flags, *(f"-isystem{folder}" for folder in system_includes)]
        self._steps.append(_Step(Path(target), output, command))
        return output

    def run(self, jobs: int | None) -> None:
        """Runs the steps that were added since the last run."""
        if jobs is not None and jobs < 1:
            raise BuildError(f"jobs must be at least 1, got {jobs}")
        self._write_ninja_file()
        for step in self._steps:
            self._remove_other_versions(step)
        command = [find_ninja(), "-k", "0", "-j", str(jobs or len(os.sched_getaffinity(0)))]
        # ninja inherits the lock, so it keeps the folder to itself even if this process is killed.
        status = subprocess.run(command, cwd=self.directory, pass_fds=[self._lock]).returncode
        if status:
            failed = [str(step.target) for step in self._steps if not (self.directory / step.output).exists()]
            raise BuildError("\n  ".join([f"ninja exited with status {status}; these were not built:", *failed]))
        self._steps.clear()

    def _write_ninja_file(self) -> None:
        # `generator` stops ninja from rebuilding an output only because its command line is new.
        lines = ["rule compile", "  command = $line", "  description = $target", "  generator = 1"]
        for step in self._steps:
            lines += [
                f"build {step.output}: compile",
                f"  line = {ninja_syntax.escape(shlex.join(step.command))}",
                f"  target = {step.target}",
            ]
        (self.directory / "build.ninja").write_text("\n".join(lines) + "\n", encoding="utf-8")

    def _remove_other_versions(self, step: _Step) -> None:
        for path in self.directory.glob(f"{step.target}.*"):
            if path.name not in (step.output.name + suffix for suffix in ("", *SIDE_FILES)):
                path.unlink(missing_ok=True)


@contextmanager
def open_graph(directory: Path) -> Iterator[Graph]:
    """An empty graph in `directory`, once no other build is using that folder."""
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print(f"waiting for another build in {directory}", file=sys.stderr, flush=True)
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield Graph(directory.resolve(), lock.fileno())
