"""Runs one compiler command for ninja, so that an output file exists only if it is whole and current.

Usage: ``compile.py OUTPUT SOURCE FINGERPRINT COMMAND...``. It starts once per file, so it imports only the standard
library.
"""

import hashlib
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

_STATISTICS = re.compile(r"ptxas info\s*: (?!\(C\d+\))|.*\d+ bytes stack frame|.*=kernel-resource-usage\]")
_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)[">]', re.MULTILINE)


def fingerprint(source: str, command: Sequence[str], directory: Path) -> str:
    """Hashes a source and all it includes from its own folder or the command's -I folders, relative to `directory`."""
    folders = [directory / flag[2:] for flag in command if flag.startswith("-I")]
    digest = hashlib.sha256()
    pending, seen = [directory / source], set()
    while pending:
        path = pending.pop()
        if (real := path.resolve()) in seen:
            continue
        seen.add(real)
        text = path.read_bytes()
        digest.update(hashlib.sha256(text).digest())
        for name in _INCLUDE.findall(text):
            candidates = (folder / os.fsdecode(name) for folder in (path.parent, *folders))
            if header := next(filter(Path.is_file, candidates), None):
                pending.append(header)
    return digest.hexdigest()


def compile_file(output: Path, source: str, expected: str, command: Sequence[str]) -> str | None:
    """Makes `output`, with the compiler's messages in a log beside it, or returns the reason for not making it."""
    partial = output.with_name(f"{output.name}.{os.getpid()}.tmp")
    # nvcc would give the real path of a .cu input to a shell, which expands any $ in it.
    inputs = ["-x", "cu", "-include", source, os.devnull] if "-cubin" in command else [source]
    try:
        result = subprocess.run(
            [*command, *inputs, "-o", partial], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
        )
        output.with_name(f"{output.name}.log").write_text(result.stdout, encoding="utf-8")
        for line in result.stdout.splitlines():
            if not _STATISTICS.match(line):
                print(line)
        if result.returncode:
            return f"the compiler exited with status {result.returncode}"
        if fingerprint(source, command, Path()) != expected:
            return "it or one of its headers changed during the build; build again"
        partial.replace(output)
        return None
    finally:
        partial.unlink(missing_ok=True)


if __name__ == "__main__":
    if failure := compile_file(Path(sys.argv[1]), sys.argv[2], sys.argv[3], sys.argv[4:]):
        sys.exit(f"{sys.argv[2]}: {failure}")
