"""What the workers of `python -m gemmsmith check` run inside during its tests. They import it by name."""

import contextlib
import os
from unittest import mock

from gemmsmith._core import device
from gemmsmith._core.plan import Builder


@contextlib.contextmanager
def on_card(held):
    device.held.update(held)
    yield


@contextlib.contextmanager
def planted(setup, wrong, faulty):
    """The instance `wrong` runs the code of its float16 twin, and `faulty` reads x at an address that is not mapped."""
    program = Builder._program

    def spoilt(builder):
        for launch in builder.launches:
            if launch.instance.name == wrong:
                launch.instance = builder.device.manifest.instances[wrong.replace("_bf16_", "_f16_")]
            elif launch.instance.name == faulty:
                launch.params["x"]["data"] += 2**40
        return program(builder)

    with setup(), mock.patch.object(Builder, "_program", spoilt):
        yield


def dying():
    os._exit(3)
