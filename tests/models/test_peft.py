"""PEFT's adapters on quantized models, against the same adapters on the values that the weights stand for."""

import copy

import pytest
import torch
from model_support import VOCABULARY, prompt, tiny_model, transformers
from support import BF16, assert_same_bits, dequantize, relative_error

import gemmsmith as gs

peft = pytest.importorskip("peft")

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def values_of(weight, scale):
    return (weight.dequantize() if isinstance(weight, gs.PackedWeight) else dequantize(weight, scale)).to(BF16)


@torch.no_grad()
def quantized_and_dequantized(family, scheme, device, **settings):
    """A converted model, and a plain one that has the same values in its weights."""
    plain = tiny_model(family, device, **settings)
    quantized = gs.convert(copy.deepcopy(plain), scheme=scheme)
    for name, layer in quantized.named_modules():
        if isinstance(layer, gs.nn.Linear):
            plain.get_submodule(name).weight.copy_(values_of(layer.weight, layer.weight_scale))
        elif isinstance(layer, gs.nn.QuantizedExperts):
            plain.get_submodule(name).gate_up_proj.copy_(values_of(layer.gate_up, layer.gate_up_scale))
            plain.get_submodule(name).down_proj.copy_(values_of(layer.down, layer.down_scale))
    return quantized, plain


def adapted(model, targets="all-linear", **settings):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets, **settings))


def adapter_gradients(model, device):
    ids = prompt(device, batch=8)
    model(ids, labels=ids).loss.backward()
    return {name: each.grad for name, each in model.named_parameters() if each.requires_grad}


def assert_gradients_agree(found, expected, limit):
    assert found.keys() == expected.keys() and found
    assert relative_error(*(torch.cat([each.flatten() for each in own.values()]) for own in (found, expected))) < limit


# Both models round every activation to bfloat16. The last two schemes also quantize them in the forward pass.
SCHEMES = [("int4_weights", 0.03), ("fp8_weights", 0.03), ("mxfp4_weights", 0.03), ("int8", 0.06), ("fp8", 0.2)]


@pytest.mark.parametrize(("scheme", "limit"), SCHEMES)
def test_all_linear_finds_the_layers_and_their_gradients_agree(device, scheme, limit):
    models = quantized_and_dequantized("llama", scheme, device)
    found, expected = (adapter_gradients(adapted(each, init_lora_weights=False), device) for each in models)
    assert len(found) == 2 * 7 * 2
    assert_gradients_agree(found, expected, limit)


@pytest.mark.parametrize(("scheme", "limit"), SCHEMES)
def test_gradients_pass_through_quantized_experts(device, scheme, limit):
    """Every token takes all experts, because rounding could change a choice between two."""
    models = quantized_and_dequantized("qwen3_moe", scheme, device, num_experts_per_tok=6)
    found, expected = (adapter_gradients(adapted(each, ATTENTION, init_lora_weights=False), device) for each in models)
    assert_gradients_agree(found, expected, limit)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gpt2"])
def test_all_linear_on_other_families(family):
    model = adapted(gs.convert(tiny_model(family, layers=1), scheme="int8_weights"), init_lora_weights=False)
    quantized = [name for name, each in model.named_modules() if isinstance(each, gs.nn.Linear)]
    assert len(quantized) == 4 and all(name.endswith("base_layer") for name in quantized)
    assert all(each.any() for each in adapter_gradients(model, "cpu").values())


@pytest.mark.parametrize("dtype", [None, torch.int8, "int4"], ids=str)
@pytest.mark.parametrize("use_dora", [False, True])
def test_a_layer_that_replaced_none(dtype, use_dora):
    w, x = torch.randn(24, 64) / 8, torch.randn(9, 64).to(BF16)
    stored = (gs.PackedWeight.quantize(w, dtype), None) if dtype == "int4" else gs.quantize_rowwise(w, dtype=dtype)
    plain = torch.nn.Linear(64, 24, bias=False, dtype=BF16)
    plain.weight.data = values_of(*stored)
    models = [torch.nn.Sequential(layer, torch.nn.RMSNorm(24, dtype=BF16)) for layer in (gs.nn.Linear(*stored), plain)]
    ours, theirs = (adapted(each, ["0"], init_lora_weights=False, use_dora=use_dora) for each in models)
    assert relative_error(ours(x).detach(), theirs(x).detach()) < 0.04
    assert {each.dtype for each in ours.parameters() if each.requires_grad} == {torch.float32}
    assert models[0][0].base_layer.weight.dtype == stored[0].dtype


@pytest.mark.parametrize("scheme", ["int8", "int4_weights"])
def test_merging_is_refused_and_unloading_restores_the_model(scheme):
    base, ids = gs.convert(tiny_model("llama", layers=1), scheme=scheme), prompt("cpu")
    before, model = base(ids).logits.detach(), adapted(base, init_lora_weights=False)
    for safe_merge in (False, True):
        with pytest.raises(RuntimeError, match="merge adapters before"):
            model.merge_adapter(safe_merge=safe_merge)
    assert_same_bits(model.unload()(ids).logits.detach(), before)


def test_transformers_does_not_initialize_a_quantized_layer():
    model = gs.convert(tiny_model("llama", layers=1, attention_bias=True))
    layer = model.model.layers[0].self_attn.q_proj
    bias = layer.bias.detach().clone()
    vars(layer.bias).pop("_is_hf_initialized", None)
    model.initialize_weights()
    assert_same_bits(layer.bias.detach(), bias)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["convert", "from_pretrained"])
def test_the_trainer_lowers_the_loss_and_saves_an_adapter_that_loads(device, way, tmp_path):
    from gemmsmith.transformers import GemmsmithConfig

    tiny_model("qwen3_moe", layers=1).save_pretrained(tmp_path / "base")

    def load():
        if way == "convert":
            return gs.convert(
                transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base"), scheme="int4_weights"
            ).to(device)
        int4 = GemmsmithConfig(scheme="int4_weights")
        return transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path / "base", quantization_config=int4, device_map=device
        )

    model = adapted(peft.prepare_model_for_kbit_training(load()), task_type="CAUSAL_LM")
    rows = torch.randint(VOCABULARY, (4, 16))
    settings = {"max_steps": 12, "learning_rate": 0.02, "logging_steps": 1, "save_steps": 12, "report_to": []}
    arguments = transformers.TrainingArguments(
        tmp_path, use_cpu=device == "cpu", gradient_checkpointing=True, disable_tqdm=True, **settings
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in rows])
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < 0.8 * losses[0]
    loaded = peft.PeftModel.from_pretrained(peft.prepare_model_for_kbit_training(load()), tmp_path / "checkpoint-12")
    with torch.no_grad():
        assert_same_bits(loaded(rows.to(device)).logits, model.eval()(rows.to(device)).logits)
