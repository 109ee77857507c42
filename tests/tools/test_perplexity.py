"""The perplexity benchmark, on a tiny model."""

import pytest
import torch
from model_support import VOCABULARY, prompt, tiny_model

from benchmarks import perplexity as benchmark
from gemmsmith._models.recipe import SCHEMES


def test_a_model_that_knows_nothing_has_the_perplexity_of_its_vocabulary():
    model = tiny_model("llama", layers=1)
    torch.nn.init.zeros_(model.lm_head.weight)
    assert benchmark.perplexity(model, prompt("cpu")) == pytest.approx(VOCABULARY)


def test_windows_are_spread_and_never_overlap():
    assert benchmark.windows_of(list(range(10)), 2, 3).tolist() == [[0, 1, 2], [5, 6, 7]]
    with pytest.raises(ValueError, match="too few"):
        benchmark.windows_of(list(range(10)), 2, 6)


@pytest.mark.slow
def test_every_scheme_has_a_row_of_its_own():
    assert {name for name, _ in benchmark.SCHEMES} == {each.name for each in SCHEMES}
    rows = list(benchmark.table(tiny_model("llama", layers=1), prompt("cpu", 1)))[2:]
    assert len(rows) == 1 + len(benchmark.SCHEMES) and len({row.split("|")[2] for row in rows}) > len(SCHEMES) / 2
