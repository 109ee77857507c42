"""The start-up line, and the checks that the engines' plug-ins share."""

import pytest

from gemmsmith._serving.coverage import Coverage, Declined, require_tested


def take_over(reason):
    if reason:
        raise Declined(reason)


def test_the_line_counts_layers_and_gives_each_reason_once():
    coverage = Coverage("vLLM")
    for kind, reason in [("linear", None), ("expert", None), ("expert", "LoRA"), *[("linear", "16 bits")] * 2]:
        assert coverage.attempt(kind, take_over, reason) == (reason is None)
    assert coverage.line() == (
        "gemmsmith runs 1 of 2 expert layers and 1 of 3 linear layers; 1 expert layer stays on vLLM's kernels: LoRA; "
        "2 linear layers stay on vLLM's kernels: 16 bits"
    )


def test_a_model_without_layers_has_a_line():
    assert Coverage("vLLM").line() == "gemmsmith runs no layers"


@pytest.mark.parametrize("version", ["0.2.6", "0.260.0", "0.27.0", "0.5.1", "dev"])
def test_only_tested_versions_pass(version):
    for tested in ("0.26.0", "0.26.1+cu130", "0.5.16"):
        require_tested("vLLM", tested, ("0.26", "0.5.16"))
    with pytest.raises(Declined, match=f"vLLM {version} is untested, unlike 0.26 and 0.5.16"):
        require_tested("vLLM", version, ("0.26", "0.5.16"))
