"""Which layers `convert` takes, in which scheme, and what it says about them."""

import copy
import re

import pytest
import torch
from family_support import output_of, output_or_skip, tiny_family
from model_support import FP8_LOGITS, logits, prompt, randomize, tiny_model, token_errors, transformers
from support import BF16, assert_same_bits, relative_error
from torch import nn

import gemmsmith as gs
from gemmsmith._models import choice
from gemmsmith._models.recipe import Recipe, format_of_layer

NEW_SCHEMES = {"fp8_block": 1.5 * FP8_LOGITS, "mxfp4_weights": 0.35, "nvfp4_weights": 0.3}  # and their logits' errors


def convert(model, **keywords):
    return gs.convert(model, progress=False, **keywords)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", NEW_SCHEMES)
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_a_model_in_blocks_or_fp4(device, family, scheme, tmp_path, recwarn):
    """With sizes that are no multiples of a block."""
    original = tiny_model(family, device, layers=1, hidden_size=160, intermediate_size=144)
    model = convert(copy.deepcopy(original), scheme=scheme)
    assert {format.name for each in model.modules() if (format := format_of_layer(each))} == {scheme}
    found = logits(model)
    assert 0.01 < token_errors(found, logits(original)).median() < NEW_SCHEMES[scheme]
    assert_same_bits(logits(convert(model, scheme=scheme)), found)
    assert not [each for each in recwarn if "stay so" in str(each.message)]
    gs.nn.save(model, tmp_path / "model")
    assert_same_bits(logits(gs.nn.load(original, tmp_path / "model")), found)


def test_blocks_are_those_of_quantize_blockwise(device):
    layer = nn.Linear(300, 200, device=device, dtype=BF16)
    q, scale = gs.quantize_blockwise(layer.weight.detach(), block=(128, 128))
    new = convert(layer, scheme="fp8_block")
    assert_same_bits(new.weight, q)
    assert_same_bits(new.weight_scale, scale)


@pytest.mark.parametrize(
    ("scheme", "given", "size"),
    [
        ("int4_weights", None, 128),
        ("int4_weights", 32, 32),
        ("int8_weights", None, None),
        ("fp8_weights", 64, 64),
        ("mxfp4_weights", 32, 32),
        ("nvfp4_weights", None, 16),
    ],
)
def test_group_size(scheme, given, size):
    model = convert(tiny_model("mixtral", layers=1), scheme=scheme, group_size=given)
    assert {each.group_size for each in model.modules() if isinstance(each, gs.PackedWeight)} == {size}


@pytest.mark.parametrize(
    ("scheme", "size"),
    [("fp8", 128), ("fp8_block", 128), (None, 32), ("int4_weights", 48), ("int4_weights", "32"), ("nvfp4_weights", 32)],
)
def test_a_group_size_that_cannot_be_honoured_changes_nothing(scheme, size):
    with pytest.raises((TypeError, ValueError), match="group_size"):
        convert(model := nn.Sequential(nn.Linear(64, 8)), scheme=scheme, group_size=size)
    assert type(model[0]) is nn.Linear


def test_the_summary_accounts_for_every_matrix(capsys):
    model = nn.ModuleDict(
        {
            "table": nn.Embedding(10, 10),
            "head": nn.Linear(10, 10, bias=False),
            "blocks": nn.ModuleList(nn.ModuleDict({"up": nn.Linear(10, 30, bias=False)}) for _ in range(2)),
            "skip": nn.Linear(10, 20, bias=False),
            "conv": nn.Conv1d(10, 10, 1, bias=False),
        }
    )
    model.head.weight = model.table.weight
    gs.convert(model, ignore="skip")
    printed = capsys.readouterr()
    assert not printed.out
    assert [line.strip() for line in printed.err.splitlines()[-6:]] == [
        "Quantized 60.0% of 1,000 parameters.",
        "60.0% converted to fp8_rowwise (2 x up)",
        "20.0% left: named in ignore (skip)",
        "10.0% left: embeddings (table)",
        "10.0% left: neither linear layers nor experts (conv)",
        "0.0% left: tied or computed weights (head)",
    ]


@pytest.mark.slow
def test_jetmoe_keeps_its_routers_and_says_that_its_experts_stay(capsys):
    with pytest.warns(UserWarning, match="stay unquantized, as they are experts that run the model's own code"):
        model = gs.convert(tiny_family("jetmoe"))
    assert {type(each) for name, each in model.named_modules() if name.endswith("router.layer")} == {nn.Linear}
    summary = capsys.readouterr().err
    assert re.search(r"left: routers.*mlp\.router\.layer", summary)
    assert re.search(r"[5-9]\d\.\d% left: experts that run the model's own code", summary)


def test_a_forward_that_someone_has_replaced_stays():
    model = tiny_model("mixtral", layers=1)
    attention, experts = model.model.layers[0].self_attn, model.model.layers[0].mlp.experts

    class Doubled(type(experts)):
        def forward(self, *args):
            return 2 * super().forward(*args)

    experts.__class__ = Doubled
    attention.v_proj.forward = lambda x, weight=attention.v_proj.weight: -x @ weight.T
    expected = logits(model)
    with pytest.warns(UserWarning, match="experts that run the model's own code"):
        assert 0 < token_errors(logits(convert(model)), expected).median() < FP8_LOGITS


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*stay unquantized")
def test_experts_that_are_ignored_give_no_warning():
    output_or_skip(model := tiny_family("dbrx"))
    assert output_of(convert(model, ignore="experts")).isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["fp8", "int8_weights"])
def test_gpt2s_conv1d(device, scheme, tmp_path):
    config = transformers.GPT2Config(vocab_size=96, n_embd=64, n_layer=1, n_head=2)
    original = randomize(transformers.GPT2LMHeadModel(config).to(BF16)).to(device)
    model = convert(copy.deepcopy(original), scheme=scheme)
    assert sum(isinstance(each, gs.nn.Linear) for each in model.modules()) == 4
    assert 0 < token_errors(logits(model), logits(original)).median() < FP8_LOGITS

    class Reader(nn.Module):
        def forward(self, model):
            return model.transformer.h[0].mlp.c_fc.weight.detach().clone()

    assert relative_error(Reader()(model), Reader()(original)) < 0.04
    gs.nn.save(model, tmp_path / "model")
    assert_same_bits(logits(gs.nn.load(original, tmp_path / "model")), logits(model))


@pytest.mark.parametrize("scheme", ["fp8", "int4_weights"])
def test_num_parameters_stays_the_models(scheme):
    original = tiny_model("gpt_oss", layers=1)
    counts = [original.num_parameters(), original.num_parameters(exclude_embeddings=True)]
    model = convert(copy.deepcopy(original), scheme=scheme)
    for each in (original, model):
        assert [each.num_parameters(), each.num_parameters(exclude_embeddings=True)] == counts
    assert model.model.num_parameters() == original.model.num_parameters()
    assert model.num_parameters(only_trainable=True) == sum(each.numel() for each in model.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["fp8", "int8_weights"])
@pytest.mark.parametrize(
    "settings", [{}, {"use_dora": True}, {"modules_to_save": ["o_proj"]}, {"target_parameters": ["experts.down_proj"]}]
)
@pytest.mark.filterwarnings("ignore")
def test_adapters_are_left_alone(scheme, settings):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], init_lora_weights=False, **settings)
    model = peft.get_peft_model(tiny_model("mixtral", layers=1), config).eval()
    trained, expected = {n: each for n, each in model.named_parameters() if each.requires_grad}, logits(model)
    convert(model, scheme=scheme)
    assert isinstance(model.base_model.model.model.layers[0].self_attn.q_proj.base_layer, gs.nn.Linear)
    assert all(model.get_parameter(name) is each for name, each in trained.items())
    with torch.no_grad():
        assert 0 < token_errors(model(prompt("cpu")).logits, expected).median() < FP8_LOGITS


def test_a_model_on_the_meta_device_gets_the_same_choice_and_layers():
    model = tiny_model("gpt_oss", layers=1)
    empty, recipe = copy.deepcopy(model).to("meta"), Recipe.checked("int4_weights", 32)
    assert choice.choose(empty) == choice.choose(model)
    for name, *_ in choice.choose(empty).chosen:
        layer = model.get_submodule(name)
        state = recipe.layer(empty.get_submodule(name), tensors=layer.state_dict()).state_dict()
        for key, tensor in recipe.layer(layer).state_dict().items():
            assert_same_bits(state[key], tensor)
