"""Recordings and tables beside the expert layer's fused kernels."""

import csv

import torch
from moe_support import expert_weights, routed_tokens
from tune_support import decisions, pretend, work_of

import gemmsmith as gs
from gemmsmith._core import plan
from gemmsmith._ops.moe import sorted_path
from gemmsmith._select import decision
from gemmsmith._select.table import Entry


def test_a_training_step_records_its_four_backward_products(tmp_path):
    x, ids, weights = routed_tokens(40, 64, 3, 2, "cpu")
    tensors = {name: each.requires_grad_() for name, each in expert_weights(3, 64, 48, "cpu").items()}
    with gs.configure(record=tmp_path / "run.csv"):
        gs.moe.experts(x.requires_grad_(), ids, weights, **tensors).backward(torch.ones_like(x))
    with (tmp_path / "run.csv").open() as file:
        found = {(row["operator"], *(int(row[size]) for size in "mnk")) for row in csv.DictReader(file)}
    products = {("grouped", 80, 48, 64), ("grouped", 80, 64, 96), ("wgrad", 80, 64, 48), ("wgrad", 80, 96, 64)}
    assert found == {("experts", 40, 48, 64), *products}


def test_an_entry_for_a_first_gemm_comes_before_the_one_that_quantizes(monkeypatch):
    with pretend(monkeypatch) as gpu:
        (call,) = work_of(m=2000, n=256, k=512, groups=8, top_k=2, weights="fp8_block").calls[:1]
        assert gpu.gemms(call)[0].endswith("_quantize")
        with monkeypatch.context() as without:
            without.setattr(sorted_path, "QUANTIZING_ROWS", 10**6)
            (made,) = (each for each in decisions(call) if each.query and each.query.gather)
        entry = Entry(made.problem, made.m, (made.m, made.m), made.choice)
        monkeypatch.setattr(decision, "tuned", lambda *asked: entry if asked[:2] == entry[:2] else None)
        plan._plans.clear()
        assert gpu.gemms(call)[0] == made.choice.partition("/")[0]
