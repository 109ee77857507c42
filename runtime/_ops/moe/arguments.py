"""The argument check that the sort and the expert layer share."""

from typing import Any

from ..._core import checks
from ..._core.view import View


def check_local_experts(expert_map: View | None, first_expert: Any) -> None:
    checks.whole("first_expert", first_expert, 0)
    checks.within_limit("first_expert", first_expert)
    if expert_map is not None:
        checks.required("expert_map", expert_map, checks.INTEGERS, "[E]")
        if first_expert:
            raise ValueError(f"first_expert must be 0 if expert_map is given, not {first_expert}")
