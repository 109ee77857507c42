"""gemmsmith as a quantizer of transformers: its own entry points load our saves, and quantize while they load."""

import copy
import io
import json
import shutil
import subprocess
import sys

import checkpoint_writers as write
import pytest
import torch
from checkpoint_writers import change_tensors
from model_support import VOCABULARY, logits, prompt, tiny_model, token_errors, transformers
from promise_support import SAMPLES, our_globals
from promise_support import saved as pickled
from support import BF16, F16, assert_same_bits

import gemmsmith as gs
from gemmsmith._models.recipe import Recipe
from gemmsmith.transformers import GemmsmithConfig, from_pretrained

accelerate = pytest.importorskip("accelerate")
pytestmark = pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")

auto = transformers.AutoModelForCausalLM.from_pretrained
SCHEMES = ["fp8", "int4_weights", "nvfp4_weights"]


def converted(model, scheme="fp8", **keywords):
    return gs.convert(copy.deepcopy(model), scheme=scheme, progress=False, **keywords)


def assert_same_state(actual, expected):
    assert [type(each) for each in actual.modules()] == [type(each) for each in expected.modules()]
    found, state = actual.state_dict(), expected.state_dict()
    assert found.keys() == state.keys()
    for name, tensor in state.items():
        assert_same_bits(found[name].cpu(), tensor.cpu())


@pytest.mark.parametrize("scheme", SCHEMES)
def test_automodel_loads_our_save_and_saves_it_again(device, tmp_path, scheme):
    model = converted(tiny_model("mixtral", device, F16, layers=1), scheme, ignore="k_proj", fast_accum=False)
    model.save_pretrained(tmp_path / "first", max_shard_size="20KB")
    loaded, info = auto(tmp_path / "first", dtype="auto", device_map=device, output_loading_info=True)
    assert not any(info.values())
    assert (loaded.dtype, loaded.is_quantized, type(loaded.config.quantization_config)) == (F16, True, GemmsmithConfig)
    assert not loaded.model.layers[0].mlp.experts.fast_accum
    assert_same_state(loaded, model)
    assert_same_bits(logits(loaded), logits(model))
    loaded.save_pretrained(tmp_path / "second")
    assert_same_state(auto(tmp_path / "second", config=loaded.config), model)
    assert_same_state(from_pretrained(tmp_path / "second"), model)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama4_text-fp8", "mixtral-fp8", "mixtral-int4_weights"])
def test_automodel_loads_the_saves_of_earlier_releases(name):
    """tests/promises compares our own function's result with what that release computed."""
    folder = SAMPLES / "pretrained" / name
    assert_same_state(auto(folder), from_pretrained(folder))


@pytest.mark.slow
def test_other_heads_load_from_a_save(tmp_path):
    model = converted(tiny_model("olmoe", layers=1), fast_accum=False)
    model.save_pretrained(tmp_path)
    base = transformers.AutoModel.from_pretrained(tmp_path)
    assert_same_state(base, model.model)
    assert not base.layers[0].self_attn.q_proj.fast_accum
    base.save_pretrained(tmp_path / "base")
    assert_same_state(auto(tmp_path / "base").model, model.model)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", [*SCHEMES, "int8", "fp8_block"])
@pytest.mark.parametrize("family", ["phimoe", "gpt_oss", "llama4_text"])
def test_quantizing_while_loading_equals_convert(device, tmp_path, family, scheme):
    model = tiny_model(family, device, layers=1)
    model.save_pretrained(tmp_path)
    keywords = {"ignore": ["o_proj"]} | ({"group_size": 32} if scheme == "int4_weights" else {})
    loaded = auto(tmp_path, quantization_config=GemmsmithConfig(scheme, **keywords), device_map=device)
    expected = converted(model, scheme, **keywords)
    assert_same_state(loaded, expected)
    assert_same_bits(logits(loaded), logits(expected))
    loaded.save_pretrained(tmp_path / "again")
    record = json.loads((tmp_path / "again" / "config.json").read_text())["quantization_config"]
    assert record == {"quant_method": "gemmsmith", "version": 1, "options": {}}
    assert_same_state(auto(tmp_path / "again"), expected)


def test_each_layer_is_quantized_before_the_next_is_read(tmp_path, monkeypatch):
    tiny_model("llama").save_pretrained(tmp_path)
    events, loading = [], transformers.core_model_loading
    read, quantize = loading._materialize_copy, Recipe.layer
    monkeypatch.setattr(loading, "_materialize_copy", lambda *given: events.append("r") or read(*given))
    monkeypatch.setattr(Recipe, "layer", lambda *given: events.append("q") or quantize(*given))
    from_pretrained(tmp_path, quantization_config=GemmsmithConfig("int8"))
    assert "".join(events).count("rq") == events.count("q") == 14


@pytest.mark.slow
def test_a_head_that_the_checkpoint_lacks_stays_trainable(tmp_path):
    tiny_model("llama", layers=1).save_pretrained(tmp_path)
    kind = transformers.AutoModelForSequenceClassification
    model = kind.from_pretrained(tmp_path, quantization_config=GemmsmithConfig())
    assert type(model.score) is torch.nn.Linear and model.score.weight.isfinite().all()
    assert type(model.model.layers[0].mlp.up_proj) is gs.nn.Linear


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"scheme": "int3"}, ValueError, "scheme must be one of"),
        ({"scheme": "fp8", "group_size": 32}, ValueError, "group_size applies to"),
        ({"scheme": None, "ignore": "a"}, ValueError, "scheme=None makes none"),
        ({"ignore": [1]}, TypeError, "names of modules"),
    ],
)
def test_a_wrong_config_is_refused_at_once(keywords, error, message):
    with pytest.raises(error, match=message):
        GemmsmithConfig(**keywords)


def test_a_config_survives_its_dict():
    config = GemmsmithConfig("int4_weights", ignore="o_proj", group_size=64)
    assert GemmsmithConfig.from_dict(json.loads(config.to_json_string())) == config != GemmsmithConfig()


@pytest.mark.slow
def test_what_does_not_fit_while_quantizing_is_named(tmp_path):
    tiny_model("llama", layers=1, attention_bias=True).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="ignore has 'nothing'"):
        auto(tmp_path, quantization_config=GemmsmithConfig(ignore="nothing"))
    change_tensors(tmp_path, {"model.layers.0.self_attn.k_proj.bias": None})
    with pytest.raises(ValueError, match=r"only some tensors .* model\.layers\.0\.self_attn\.k_proj"):
        auto(tmp_path, quantization_config=GemmsmithConfig())
    change_tensors(tmp_path, {"model.layers.0.mlp.up_proj.weight": lambda w: w[1:]})
    with pytest.raises(ValueError, match=r"up_proj\.weight must be shaped \[48, 64\], not \[47, 64\]"):
        auto(tmp_path, quantization_config=GemmsmithConfig())


@pytest.mark.slow
@pytest.mark.parametrize("saved", [True, False], ids=["our_save", "while_loading"])
def test_pipeline(device, tmp_path, saved):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{each}": each for each in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    model = tiny_model("olmoe", device, layers=1)
    (converted(model) if saved else model).save_pretrained(tmp_path)
    keywords = {} if saved else {"quantization_config": GemmsmithConfig()}
    generate = transformers.pipeline(
        "text-generation", str(tmp_path), device_map="auto" if device == "cuda" else "cpu", model_kwargs=keywords
    )
    settings = {"max_new_tokens": 4, "do_sample": False}
    expected = converted(model).generate(torch.tensor([[5, 6, 7]], device=device), **settings)
    assert isinstance(generate.model.model.layers[0].mlp.experts, gs.Experts)
    found = generate("w5 w6 w7", return_tensors=True, **settings)
    assert found[0]["generated_token_ids"] == expected[0].tolist()


def offloading(device, second):
    main = 0 if device == "cuda" else "cpu"
    return dict.fromkeys(
        ["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head"], main
    ) | {"model.layers.1": second}


@pytest.mark.slow
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("saved", [True, False], ids=["our_save", "while_loading"])
@pytest.mark.parametrize("target", ["cpu", "disk"])
def test_offloading(device, tmp_path, scheme, saved, target):
    if device == target:
        pytest.skip("offloading to the host needs a GPU")
    model = tiny_model("phimoe", device)
    expected, folder = converted(model, scheme), tmp_path / "offloaded"
    (expected if saved else model).save_pretrained(tmp_path)
    keywords = {} if saved else {"quantization_config": GemmsmithConfig(scheme)}
    loaded = auto(tmp_path, device_map=offloading(device, target), offload_folder=folder, **keywords)
    for _ in range(2):
        assert_same_bits(logits(loaded), logits(expected))
    first, second = (each.mlp.experts for each in loaded.model.layers)
    assert [{each.device.type for each in experts.buffers()} for experts in (first, second)] == [{device}, {"cpu"}]
    if target == "disk":
        written = sum(file.stat().st_size for file in folder.glob("*.experts.*"))
        assert 1 <= written / sum(each.nbytes for each in second.buffers()) < 1.2
    loaded.save_pretrained(tmp_path / "again", save_original_format=False)  # 5.7 cannot rename offloaded tensors
    assert_same_state(auto(tmp_path / "again"), expected)


def test_offloading_from_a_folder_whose_json_has_a_byte_order_mark(tmp_path):
    (model := converted(tiny_model("llama"))).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text((tmp_path / "config.json").read_text(), "utf-8-sig")
    loaded = from_pretrained(tmp_path, device_map=offloading("cpu", "disk"), offload_folder=tmp_path / "offloaded")
    assert_same_bits(logits(loaded), logits(model))


@pytest.mark.parametrize("name", ["self_attn.q_proj.weight.header", "mlp.experts.down.header"])
def test_a_lost_tensor_of_a_packed_layer_is_named(tmp_path, name):
    """transformers alone would fill the layer with random numbers."""
    converted(tiny_model("olmoe", layers=1), "int4_weights").save_pretrained(tmp_path)
    change_tensors(tmp_path, {f"model.layers.0.{name}": None})
    with pytest.raises(ValueError, match=rf"lack the tensor model\.layers\.0\.{name}"):
        auto(tmp_path)


@pytest.mark.slow
def test_offloading_what_a_foreign_checkpoint_leaves_to_be_joined_or_dequantized(tmp_path):
    write.compressed_tensors(tiny_model("gpt_oss"), tmp_path, ignore=[r"re:.*\.experts\..*"])
    router = "model.layers.1.mlp.router.weight"
    change_tensors(
        tmp_path, {router: lambda w: (8 * w).to(torch.float8_e4m3fn), f"{router}_scale": torch.tensor(1 / 8)}
    )
    with pytest.warns(UserWarning, match=r"dequantized.*model\.layers\.1\.mlp\.router$"):
        expected = logits(from_pretrained(tmp_path))
        loaded = from_pretrained(tmp_path, device_map=offloading("cpu", "disk"), offload_folder=tmp_path / "offloaded")
        with pytest.raises(ValueError, match="give an offload_folder"):
            from_pretrained(tmp_path, device_map=offloading("cpu", "disk"))
    assert loaded.get_parameter(router).is_meta
    assert_same_bits(logits(loaded), expected)
    loaded.save_pretrained(tmp_path / "again")
    assert_same_bits(logits(from_pretrained(tmp_path / "again")), expected)


@pytest.mark.slow
@pytest.mark.parametrize("saved", [True, False], ids=["our_save", "while_loading"])
def test_auto_plans_with_the_quantized_sizes(tmp_path, saved):
    model = tiny_model("mixtral", layers=4, hidden_size=128, intermediate_size=256)
    expected = converted(model, "int4_weights")
    (expected if saved else model).save_pretrained(tmp_path)
    keywords = {} if saved else {"quantization_config": GemmsmithConfig("int4_weights")}
    for share, devices in ((1.4, {"cpu"}), (0.8, {"cpu", "disk"})):
        memory = {"cpu": int(share * expected.get_memory_footprint())}
        loaded = auto(tmp_path, device_map="auto", max_memory=memory, offload_folder=tmp_path / "offloaded", **keywords)
        assert set(getattr(loaded, "hf_device_map", {"": "cpu"}).values()) == devices
        assert_same_bits(logits(loaded), logits(expected))


@pytest.mark.slow
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("buffers", [False, True])
@pytest.mark.parametrize("way", ["disk_offload", "cpu_offload", "dispatch_model"])
def test_accelerate_offloads_a_converted_model(device, tmp_path, scheme, way, buffers):
    model = converted(tiny_model("phimoe", device), scheme)
    expected, keywords = logits(model), {"offload_buffers": buffers}
    if way == "dispatch_model":
        accelerate.dispatch_model(model, offloading(device, "disk"), offload_dir=tmp_path, **keywords)
    else:
        folder = [tmp_path] if way == "disk_offload" else []
        getattr(accelerate, way)(model, *folder, execution_device=torch.device(device), **keywords)
    for _ in range(2):
        assert_same_bits(logits(model, prompt(device)), expected)


@pytest.mark.slow
def test_without_gemmsmith_transformers_refuses_our_saves(tmp_path):
    converted(tiny_model("llama", layers=1)).save_pretrained(tmp_path / "dense")
    tiny_model("mixtral", layers=1).save_pretrained(tmp_path / "plain")
    auto(tmp_path / "plain", quantization_config=GemmsmithConfig("int4_weights")).save_pretrained(tmp_path / "experts")
    code = """if True:
        import sys, transformers
        for folder in sys.argv[1:]:
            try:
                transformers.AutoModelForCausalLM.from_pretrained(folder)
            except ValueError as error:
                print(error)
    """
    folders = [tmp_path / "dense", tmp_path / "experts"]
    result = subprocess.run([sys.executable, "-c", code, *folders], capture_output=True, text=True, check=True)
    assert result.stdout.count('"gemmsmith"` is not supported') == 2


@pytest.mark.slow
def test_transformers_still_loads_foreign_checkpoints_in_its_own_way(tmp_path):
    theirs = write.gpt_oss(tiny_model("gpt_oss", layers=1), tmp_path)
    assert not any(isinstance(each, gs.Experts) for each in theirs.modules())
    ours = [
        name
        for name, kind in transformers.quantizers.auto.AUTO_QUANTIZER_MAPPING.items()
        if "gemmsmith" in kind.__module__
    ]
    assert ours == ["gemmsmith"]


@pytest.mark.slow
def test_loaded_models_pickle_under_public_names(tmp_path):
    converted(tiny_model("mixtral", layers=1)).save_pretrained(tmp_path)
    change_tensors(tmp_path, {"model.norm.weight": torch.Tensor.float})
    for model in (auto(tmp_path), from_pretrained(tmp_path)):
        data = pickled(model)
        assert not [module for module, _ in our_globals(data) if "._" in module]
        assert_same_bits(logits(torch.load(io.BytesIO(data), weights_only=False)), logits(model))


@pytest.mark.slow
def test_our_function_takes_the_arguments_of_transformers(tmp_path):
    model = converted(tiny_model("olmoe", layers=1), ignore="experts")
    model.save_pretrained(tmp_path / "inner", variant="small")
    keywords = {"subfolder": "inner", "variant": "small", "local_files_only": True, "trust_remote_code": False}
    loaded, info = from_pretrained(
        tmp_path, dtype="auto", use_cache=False, experts_implementation="eager", output_loading_info=True, **keywords
    )
    assert (loaded.config.use_cache, loaded.config._experts_implementation, loaded.dtype) == (False, "eager", BF16)
    assert not any(info.values())
    assert_same_bits(logits(loaded), logits(model))
    assert token_errors(logits(loaded.half()), logits(model)).median() < 0.04
    assert from_pretrained(tmp_path, torch_dtype="float16", **keywords).dtype == F16
    with pytest.raises(TypeError, match="dtype must be"):
        from_pretrained(tmp_path, dtype=torch.float32, **keywords)
    with pytest.raises(TypeError, match="must be a GemmsmithConfig"):
        from_pretrained(tmp_path, quantization_config=transformers.Mxfp4Config(), **keywords)
    with pytest.raises(ValueError, match="give only one"):
        from_pretrained(tmp_path, device="meta", device_map="auto", **keywords)
    with pytest.raises(TypeError, match="nonsense"):
        from_pretrained(tmp_path, nonsense=1, **keywords)


@pytest.mark.slow
def test_a_model_outlives_its_files(tmp_path):
    converted(tiny_model("phimoe", layers=1)).save_pretrained(tmp_path / "model")
    model = from_pretrained(tmp_path / "model")
    before, file = logits(model), tmp_path / "model" / "model.safetensors"
    with file.open("r+b") as opened:
        opened.write(bytes(file.stat().st_size))
    shutil.rmtree(tmp_path / "model")
    assert_same_bits(logits(model), before)
