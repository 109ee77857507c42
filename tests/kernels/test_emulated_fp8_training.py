"""The quantizers of FP8 training, run on the host under the wave64 emulation."""

import pytest

from gemmsmith._core.manifest import shipped
from gemmsmith._tools.check.cases import check_instance
from native.wave64 import BORROWED


@pytest.mark.parametrize("name", [each.name for each in shipped().instances.values() if each.family in BORROWED])
def test_instance_gives_the_answer(emulate, name):
    with emulate("gfx950"):
        check_instance(shipped().instances[name])
