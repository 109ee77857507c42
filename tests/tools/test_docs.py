"""Runs the examples of README.md and docs/, on the CPU reference and on the GPU.

A page's Python blocks run in order and share their names, in an empty folder. Of its shell blocks, the
`python -m gemmsmith` lines run; the others install, build or benchmark. Without a GPU, "cuda" is read as "cpu".
Two HTML comments, which readers do not see, help:
`<!-- needs a GPU -->` just before a block, and a whole fenced block inside `<!--` and `-->` for set-up.
"""

import ast
import re
import shlex
import textwrap
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist

from gemmsmith.__main__ import main

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(
    r"^(?P<gpu> *<!-- needs a GPU -->\s*\n)?(?P<indent> *)```(?P<language>\w*).*\n(?P<code>(?:.*\n)*?)(?P=indent)```",
    re.MULTILINE,
)


class Example(NamedTuple):
    line: int
    shell: bool
    code: str
    needs_gpu: bool


def examples(page):
    text, found = page.read_text(encoding="utf-8-sig"), []
    for block in BLOCK.finditer(text):
        line, code = text.count("\n", 0, block.start("code")), textwrap.dedent(block["code"])
        if block["language"] in ("python", "py"):
            found.append(Example(line, False, code, bool(block["gpu"])))
        elif block["language"] in ("sh", "bash", "shell", "console"):
            commands = re.findall(r"^(?:\$ )?python3? -m gemmsmith (.*)", code.replace("\\\n", " "), re.MULTILINE)
            found += [Example(line, True, command, bool(block["gpu"])) for command in commands]
    return found


class OnCpu(ast.NodeTransformer):
    def visit_Constant(self, node):
        node.value = "cpu" if node.value == "cuda" else node.value
        return node

    def visit_Call(self, node):
        if isinstance(node.func, ast.Attribute) and node.func.attr == "cuda":
            node.func.attr = "cpu"
        return self.generic_visit(node)


def run(page, device):
    """Returns the examples that could not run here."""
    names, left_out = {"__name__": "__main__"}, []
    for example in examples(page):
        if example.needs_gpu and device == "cpu":
            left_out.append(example)
        elif example.shell:
            main(shlex.split(example.code, comments=True))
        else:
            tree = ast.parse("\n" * example.line + example.code, page)  # so that errors give the page's own lines
            exec(compile(OnCpu().visit(tree) if device == "cpu" else tree, page, "exec"), names)
    return left_out


PAGES = [page for page in (ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))) if examples(page)]


@pytest.fixture
def one_rank(monkeypatch, device):
    """What torchrun would give a single process, with no socket to meet on."""
    for name, value in {"LOCAL_RANK": "0", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}.items():
        monkeypatch.setenv(name, value)
    start = partial(dist.init_process_group, store=dist.HashStore(), rank=0, world_size=1)
    monkeypatch.setattr(dist, "init_process_group", lambda *_, **__: start("gloo" if device == "cpu" else "nccl"))
    if device == "cpu":
        monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, device, one_rank, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    left_out = run(page, device)
    torch.compiler.reset()
    if len(left_out) == len(examples(page)):
        pytest.skip("needs a GPU")


def test_a_broken_example_fails_at_its_line(tmp_path, capsys):
    page = tmp_path / "page.md"
    lines = ["<!--", "```python", "import torch", "```", "-->", "```text", "no code", "```"]
    lines += ["<!-- needs a GPU -->", "```python", "raise SystemExit", "```"]
    lines += ["- In a list:", "  ```python", '  x = torch.ones(2, device="cuda").cuda()', "  x[2]", "  ```"]
    page.write_text("\r\n".join(lines))
    with pytest.raises(IndexError) as error:
        run(page, "cpu")
    assert error.traceback[-1].lineno == lines.index("  x[2]")

    page.write_text("```sh\npip install .\n$ python -m gemmsmith no-such-command  # why\n```\n")
    with pytest.raises(SystemExit, match="2"):
        run(page, "cpu")
    assert "'no-such-command'" in capsys.readouterr().err
