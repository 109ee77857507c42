"""The manifest as the generator wrote it, with the keys that the runtime's classes do not declare."""

import functools
import json
from types import SimpleNamespace

from gemmsmith._core.installation import ROOT


def content():
    return json.loads((ROOT / "generated/manifest.json").read_text())


@functools.cache
def shipped():
    return SimpleNamespace(instances={entry["name"]: SimpleNamespace(**entry) for entry in content()["instances"]})
