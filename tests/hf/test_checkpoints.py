"""Every published layout opens as it is, exactly, and a damaged checkpoint never does."""

import json
import math
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from mamba2_npu.hf import Mamba2Config, Mamba2ForCausalLM, Mamba2ForSequenceClassification, Mamba2Model
from mamba2_npu.hf.loading import load_tokenizer, model_config, new_model

from .tiny import MISTRAL_SIZES, close, save_mistral, save_state_spaces, stock_twin, tiny_model, tokens

LAYOUTS = {
    "transformers": lambda model, folder: stock_twin(model).save_pretrained(folder),
    "sharded": lambda model, folder: stock_twin(model).save_pretrained(folder, max_shard_size="200KB"),
    "state-spaces": save_state_spaces,
    "mistral": save_mistral,
}
WEIGHTS = {
    "transformers": "model.safetensors",
    "state-spaces": "pytorch_model.bin",
    "mistral": "consolidated.safetensors",
}
load = Mamba2ForCausalLM.from_pretrained


def saved(layout, folder, **config):
    model = tiny_model(**MISTRAL_SIZES | config)
    LAYOUTS[layout](model, folder)
    return model


def edit_config(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def bit_equal(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_loads_exactly_and_saves_for_transformers(layout, tied, tmp_path):
    original, ids = saved(layout, tmp_path / "in", tie_word_embeddings=tied), tokens(1, 9)
    model = load(tmp_path / "in")
    bit_equal(model, original)
    assert (model.lm_head.weight is model.backbone.embeddings.weight) == tied
    assert model.generation_config.eos_token_id == {"state-spaces": 0, "mistral": 2}.get(layout)
    model.save_pretrained(tmp_path / "out")
    stock, info = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert type(stock) is transformers.Mamba2ForCausalLM and not any(info.values())
    bit_equal(stock, original)
    close(stock(ids).logits, model(ids).logits)
    bit_equal(load(tmp_path / "out"), original)


def test_loading_initialises_nothing_and_saving_over_the_source_is_safe(tmp_path):
    original = saved("transformers", tmp_path)
    edit_config(tmp_path / "config.json", rescale_prenorm_residual=True)
    model = load(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"")
    model.save_pretrained(tmp_path)
    bit_equal(load(tmp_path), original)


@pytest.mark.parametrize("layout", WEIGHTS)
def test_dtype_keeps_the_decay_in_fp32(layout, tmp_path):
    original = saved(layout, tmp_path / "in")
    model = load(tmp_path / "in", dtype=torch.bfloat16, backend="portable")
    bit_equal(model, original.to(torch.bfloat16))
    assert model.backend == model.backbone.layers[0].mixer.backend == "portable"
    model.save_pretrained(tmp_path / "out")
    bit_equal(load(tmp_path / "out"), original)


@pytest.mark.parametrize("layout", WEIGHTS)
def test_a_device_map_can_offload_to_disk(layout, tmp_path):
    original, ids = saved(layout, tmp_path / "in", eos_token_id=None), tokens(1, 5)
    places = {"backbone.embeddings": "cpu", "backbone.layers.0": "cpu", "backbone.layers.1": "disk"}
    places |= {"backbone.norm_f": "disk", "lm_head": "cpu"}
    model = load(tmp_path / "in", device_map=places, offload_folder=tmp_path / "offload")
    assert model.backbone.layers[1].mixer.conv1d.weight.is_meta
    close(model(ids).logits, original(ids).logits)
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "eos_token_id": 0}
    assert torch.equal(model.generate(ids, **options), original.generate(ids, **options))
    bit_equal(load(tmp_path / "in", device_map="auto"), original)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_hub_id_and_revision_resolve_offline(layout, tmp_path):
    repository, originals = tmp_path / "models--tests--tiny", {}
    (repository / "refs").mkdir(parents=True)
    for revision, commit in {"main": "a" * 40, "v2": "b" * 40}.items():
        (repository / "snapshots" / commit).mkdir(parents=True)
        (repository / "refs" / revision).write_text(commit)
        originals[revision] = saved(layout, repository / "snapshots" / commit)
    for revision, original in originals.items():
        bit_equal(load("tests/tiny", revision=revision, cache_dir=tmp_path, local_files_only=True), original)


@pytest.mark.parametrize("infinity", ["Infinity", '"Infinity"', '{"__float__": "Infinity"}'])
def test_old_configs_load_and_their_norm_before_gate_is_ignored(infinity, tmp_path):
    original, path, ids = saved("transformers", tmp_path), tmp_path / "config.json", tokens(1, 5)
    edit_config(path, time_step_limit=[0.0, "?"], norm_before_gate=True, rms_norm=True, architectures=None)
    path.write_text(path.read_text().replace('"?"', infinity))
    model = load(tmp_path)
    assert model.config.time_step_limit == [0, math.inf]
    close(model(ids).logits, original(ids).logits)


def test_mixer_options_of_the_state_spaces_layout(tmp_path):
    options = {"conv_kernel": 3, "use_bias": True, "use_conv_bias": False, "time_step_limit": (0.1, 0.5)}
    original, ids = tiny_model(expand=3, num_heads=6, **options), tokens(1, 7)
    mixer = {"layer": "Mamba2", "d_state": 6, "headdim": 8, "ngroups": 2, "expand": 3, "d_conv": 3, "d_ssm": 48}
    save_state_spaces(original, tmp_path, ssm_cfg=mixer | {"bias": True, "conv_bias": False, "dt_limit": [0.1, 0.5]})
    close(load(tmp_path)(ids).logits, original(ids).logits)


DAMAGE = {
    "missing": lambda tensors, name: tensors.pop(name),
    "extra": lambda tensors, name: tensors.update({name + "2": torch.ones(1)}),
    "misshapen": lambda tensors, name: tensors.update({name: tensors[name][:1].clone()}),
}


@pytest.mark.parametrize("name", ["layers.1.mixer.dt_bias", "lm_head.weight"])
@pytest.mark.parametrize("fault", DAMAGE)
@pytest.mark.parametrize("layout", WEIGHTS)
def test_a_tensor_that_does_not_fit_is_named(layout, fault, name, tmp_path):
    saved(layout, tmp_path)
    path = tmp_path / WEIGHTS[layout]
    read, write = (torch.load, torch.save) if path.suffix == ".bin" else (load_file, save_file)
    tensors = {key: value.clone() for key, value in read(path).items()}
    DAMAGE[fault](tensors, next(key for key in tensors if key.endswith(name)))
    write(tensors, path)
    with pytest.raises(ValueError, match=f"{fault}: .*{name}"):
        load(tmp_path)


@pytest.mark.parametrize("layout", WEIGHTS)
@pytest.mark.parametrize("kept", [0, 20, -100])
def test_a_truncated_file_is_named_with_its_cut_tensor(layout, kept, tmp_path):
    saved(layout, tmp_path)
    path = tmp_path / WEIGHTS[layout]
    path.write_bytes(path.read_bytes()[:kept])
    tensor = r".*\.weight" if kept < 0 and path.suffix == ".safetensors" else ""
    with pytest.raises(ValueError, match=f"{path.name} is (truncated|damaged){tensor}"):
        load(tmp_path)


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("unable to mmap 8 bytes: Cannot allocate memory (12)")])
def test_a_lack_of_memory_is_not_called_damage(error, tmp_path, monkeypatch):
    saved("transformers", tmp_path)
    monkeypatch.setattr("mamba2_npu.hf.checkpoints.weights.safe_open", Mock(side_effect=error))
    with pytest.raises(MemoryError, match=r"not enough memory to map .*model\.safetensors"):
        load(tmp_path)


def test_a_missing_shard_or_config_is_named(tmp_path):
    saved("sharded", tmp_path)
    shard = sorted(tmp_path.glob("model-*"))[1]
    shard.unlink()
    with pytest.raises((OSError, ValueError), match=shard.name):
        load(tmp_path)
    (tmp_path / "config.json").unlink()
    with pytest.raises(OSError, match=r"neither config\.json nor params\.json"):
        load(tmp_path)


def test_a_pickle_of_more_than_tensors_is_not_loaded(tmp_path):
    saved("state-spaces", tmp_path)
    torch.save({"backbone.norm_f.weight": Path("not a tensor")}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="weights_only"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ssm_cfg": {}}, "Mamba-1"),
        ({"ssm_cfg": {"layer": "Mamba1"}}, "Mamba-1"),
        ({"model_type": "mamba"}, "Mamba-1"),
        ({"attn_layer_idx": [1]}, "attention layers.*compat.install"),
        ({"d_intermediate": 128}, "MLP layers"),
        ({"rms_norm": False}, "LayerNorm"),
        ({"ssm_cfg": {"layer": "Mamba2", "norm_before_gate": True}}, "norm_before_gate"),
        ({"ssm_cfg": {"layer": "Mamba2", "d_sate": 4}}, "unknown key 'd_sate'"),
        ({"model_type": "bamba"}, r"'bamba'.*convert"),
    ],
)
def test_other_architectures_are_refused_by_name(changes, message, tmp_path):
    save_state_spaces(tiny_model(), tmp_path, **changes)
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


@pytest.mark.parametrize("layout", WEIGHTS)
def test_a_classifier_or_backbone_starts_from_a_language_model(layout, tmp_path):
    original = saved(layout, tmp_path / "lm")
    bit_equal(Mamba2Model.from_pretrained(tmp_path / "lm"), original.backbone)
    classifier = Mamba2ForSequenceClassification.from_pretrained(tmp_path / "lm", num_labels=3)
    bit_equal(classifier.backbone, original.backbone)
    assert classifier.score.weight.shape == (3, 64) and 0.005 < classifier.score.weight.std() < 0.2
    classifier.save_pretrained(tmp_path / "classifier")
    bit_equal(Mamba2ForSequenceClassification.from_pretrained(tmp_path / "classifier"), classifier)


def test_a_classifier_that_lost_its_head_is_refused(tmp_path):
    classifier = tiny_model(Mamba2ForSequenceClassification)
    tensors = {name: value for name, value in classifier.state_dict().items() if name != "score.weight"}
    classifier.save_pretrained(tmp_path, state_dict=tensors)
    with pytest.raises(ValueError, match=r"missing: score\.weight"):
        Mamba2ForSequenceClassification.from_pretrained(tmp_path)


PARAMETERS = {
    "mamba2-130m": 128_989_632,
    "mamba2-370m": 368_346_624,
    "mamba2-780m": 780_161_280,
    "mamba2-1.3b": 1_343_757_312,
    "mamba2-2.7b": 2_702_599_680,
    "codestral-7b": 7_285_403_648,
}


@pytest.mark.parametrize("name", PARAMETERS)
def test_the_published_sizes(name):
    with torch.device("meta"):
        assert new_model(name).num_parameters() == PARAMETERS[name]


def test_the_original_130m_config_is_the_published_size():
    original = {"d_model": 768, "n_layer": 24, "vocab_size": 50277, "pad_vocab_size_multiple": 16}
    config = Mamba2Config.from_dict(original | {"ssm_cfg": {"layer": "Mamba2"}})
    assert config.to_dict() == model_config("mamba2-130m").to_dict()


_MEASURE = """
import sys, torch
from benchmarks.harness import peak_memory_growth
from mamba2_npu import Mamba2ForCausalLM
Mamba2ForCausalLM.from_pretrained(sys.argv[1])  # so that imports are not counted
models = []
for folder in sys.argv[2:]:
    grown = peak_memory_growth(lambda: models.append(Mamba2ForCausalLM.from_pretrained(folder, dtype=torch.float32)))
    print(grown * 2**20 / sum(parameter.nbytes for parameter in models[-1].parameters()))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak of resident memory from /proc")
@pytest.mark.slow
def test_loading_peaks_below_1_2_times_the_weights(tmp_path):
    saved("transformers", tmp_path / "warm-up")
    sizes = {"hidden_size": 512, "num_hidden_layers": 8, "vocab_size": 32000}
    save_state_spaces(new_model(sizes).half(), tmp_path / "tied-fp16-pickle")
    untied = new_model(sizes, tie_word_embeddings=False)
    untied.save_pretrained(tmp_path / "fp32-safetensors")
    save_mistral(untied.bfloat16(), tmp_path / "bf16-mistral")
    folders = [tmp_path / name for name in ("warm-up", "tied-fp16-pickle", "fp32-safetensors", "bf16-mistral")]
    root = Path(__file__).parents[2]
    result = subprocess.run([sys.executable, "-c", _MEASURE, *folders], cwd=root, capture_output=True, text=True)
    ratios = [float(line) for line in result.stdout.split()]
    assert len(ratios) == 3 and min(ratios) > 0.8 and max(ratios) <= 1.2, (ratios, result.stderr)


@pytest.mark.slow
def test_the_real_130m_weights():
    try:
        folder = snapshot_download("state-spaces/mamba2-130m", allow_patterns=["config.json", "pytorch_model.bin"])
        snapshot_download("EleutherAI/gpt-neox-20b", allow_patterns=["tokenizer*", "config.json"])
    except Exception as error:  # the hub's client has no one class for "cannot be reached from here"
        pytest.skip(f"state-spaces/mamba2-130m or its tokenizer cannot be downloaded: {type(error).__name__}")
    model, tokenizer = load(folder, dtype=torch.float32), load_tokenizer(folder)
    assert model.num_parameters() == PARAMETERS["mamba2-130m"]
    ids = tokenizer("Hey how are you doing?", return_tensors="pt").input_ids
    text = tokenizer.decode(model.generate(ids, max_new_tokens=10)[0, ids.shape[1] :])
    assert text.startswith("\n\nI'm in the middle of a project")
    with torch.no_grad():
        close(model(ids).logits, stock_twin(model)(ids).logits, 1e-3)
