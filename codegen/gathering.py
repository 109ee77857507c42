"""How names and the command line spell the `gather` axis.

A stacked GEMM with an activation is usually an expert's first, which gathers its tokens. So there gathering goes
without saying, and elsewhere its absence does.
"""

from typing import Any


def _implied(groups: str | None, activation: str) -> bool:
    return groups == "stacked" and activation != "none"


def gather_tag(groups: str, activation: str, gather: bool) -> str:
    """What an instance's name says of it, if anything."""
    if gather == _implied(groups, activation):
        return ""
    return "gather" if gather else "nogather"


def with_implied_gather(flags: dict[str, Any]) -> dict[str, Any]:
    return {"gather": _implied(flags.get("groups"), flags.get("activation", "none")), **flags}
