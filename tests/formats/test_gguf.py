"""GGUF files: their types, their families, the ways to name one, and their tokenizers."""

import copy
import json

import gguf
import numpy as np
import pytest
import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

from mamba2_npu import Mamba2ForCausalLM, load_model, load_tokenizer, quantize
from mamba2_npu.cli import main
from mamba2_npu.hf.checkpoints.gguf.blocks import streamed
from mamba2_npu.hf.checkpoints.gguf.container import read_contents
from mamba2_npu.hf.checkpoints.gguf.names import chosen_model, models_among, on_hub
from mamba2_npu.hf.tokenizers.gguf import gguf_tokenizer
from tests.finetune.runs import sentences, train, write_jsonl
from tests.quantization.models import assert_same_model, float_model, quantized_weights

from .checks import assert_same_logits, assert_the_engine_agrees
from .llama_cpp import TEMPLATE, Kind, tokenizer_keys, write, write_model

TYPES = "Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4 NVFP4"
FOLDED = {"ssm_in_multiplier": 1.0, "ssm_multipliers": [1.0] * 5, "ssm_out_multiplier": 1.0}


def tiny(family, **changes):
    return float_model(family, vocab_size=257, **changes)


def random_blocks(kind, *rows):
    """Rows of 512 weights. Of random blocks, those whose scales are of a usual size."""
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(0, 256, (3000, block_bytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(blocks, kind)).max(-1)
    usual = blocks[(largest > 1e-3) & (largest < 1e4)]
    return usual[np.random.default_rng(1).integers(0, len(usual), (*rows, 512 // size))].reshape(*rows, -1)


@pytest.mark.parametrize("name", TYPES.split())
def test_a_stack_has_the_values_that_the_gguf_package_gives_it(name, tmp_path):
    blocks, factors = random_blocks(kind := Kind[name], 2, 275), np.float32([0.5, 3])
    path = write(tmp_path / "a.gguf", "mamba2", {}, {"w": (blocks, kind), "f": (factors, Kind.F32)})
    entries, expected = read_contents(str(path)).tensors, torch.from_numpy(gguf.dequantize(blocks, kind))
    weight = streamed(entries["w"], torch.float32, entries["f"] if name == "NVFP4" else None)[...]
    expected = expected * torch.from_numpy(factors)[:, None, None] if name == "NVFP4" else expected
    largest = expected.unflatten(-1, (-1, 32)).abs().amax(-1).repeat_interleave(32, -1)
    assert ((weight.dequantize() - expected).abs() <= 1e-5 * largest).all()
    if name not in ("Q2_K", "Q3_K"):  # no encoding has fewer than 4 bits
        assert weight.packed.nbytes + weight.scales.nbytes < 1.5 * blocks.nbytes


def mixture(name):
    kinds = {"token_embd": Kind.Q5_0, "ssm_in": Kind.Q4_1, "attn_q": Kind.Q4_0, "attn_k": Kind.BF16, "down": Kind.MXFP4}
    return next((kind for part, kind in kinds.items() if part in name), Kind.Q8_0)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("tied", {}),
        ("granite", {"position_embedding_type": "rope", "logits_scaling": 3.0, "tie_word_embeddings": True}),
        ("nemotron_h", {"moe_latent_size": 32, "routed_scaling_factor": 2.5}),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("granite", {"num_local_experts": 0, "num_key_value_heads": 1}),
                ("bamba", {"attention_bias": True, "num_key_value_heads": 1}),
                ("falcon_h1", FOLDED),
                ("falcon_h1", FOLDED | {"mamba_rms_norm": True, "mamba_norm_before_gate": False}),
            ]
        ),
    ],
)
def test_a_model_runs_on_the_values_of_its_file(family, changes, tmp_path):
    path = write_model(expected := tiny(family, **changes), tmp_path / "model.gguf", mixture)
    model = load_model(path)
    assert type(model) is type(expected) and model.generation_config.eos_token_id == [256]
    torch.testing.assert_close(
        {name: value.dequantize() for name, value in model.state_dict().items()}, dict(expected.state_dict())
    )
    projections = ("in_proj.weight", "q_proj.weight", "up_proj", "down_proj", "input_linear.weight")
    assert {name for name in model.state_dict() if name.endswith(projections)} <= quantized_weights(model).keys()
    assert_same_logits(model, expected)
    assert_the_engine_agrees(path, expected)


def test_a_gate_and_an_up_projection_of_two_types(tmp_path):
    expected = tiny("granite")
    path = write_model(expected, tmp_path / "model.gguf", lambda name: Kind.Q4_0 if "gate" in name else Kind.Q5_1)
    assert_same_logits(load_model(path), expected)


def test_a_draft_layer_and_the_sampling_settings(tmp_path):
    keys = {"block_count": 5, "nextn_predict_layers": 1, "general.sampling.temp": 0.6, "general.sampling.top_p": 0.95}
    draft = {"blk.4.nextn.enorm.weight": (np.ones(32, np.float32), Kind.F32)}
    model = load_model(write_model(expected := tiny("nemotron_h"), tmp_path / "m.gguf", keys=keys, tensors=draft))
    assert_same_logits(model, expected)
    settings = model.generation_config
    assert (settings.do_sample, settings.temperature, settings.top_p) == (True, 0.6, 0.95)


@pytest.mark.parametrize("family", ["tied", pytest.param("nemotron_h", marks=pytest.mark.slow)])
def test_a_float_file_is_saved_and_quantised_like_a_folder(family, tmp_path):
    path = write_model(expected := tiny(family), tmp_path / "model.gguf", lambda name: Kind.F16)
    assert load_model(path, dtype="auto").dtype == torch.float16
    load_model(path).save_pretrained(tmp_path / "float")
    assert_same_logits(load_model(tmp_path / "float"), expected)
    assert main(["quantize", str(path), str(tmp_path / "int8")]) == 0
    assert load_tokenizer(tmp_path / "int8").chat_template == TEMPLATE
    assert_same_model(load_model(path, quantize="int8"), quantize(load_model(path), "int8"))


def test_a_split_file_opens_by_any_part_or_by_its_folder(tmp_path):
    write_model(expected := tiny("tied"), tmp_path / "model.gguf", split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    (tmp_path / "mmproj-F16.gguf").write_bytes(b"")
    for name in (first, str(second), tmp_path):
        assert_same_logits(load_model(name), expected)
    assert_same_logits(Mamba2ForCausalLM.from_pretrained(first, dtype="fp32"), expected)
    assert load_tokenizer(third).encode("a<|im_end|>") == [97, 256]
    write_model(copy.deepcopy(expected), tmp_path / "other.gguf")
    with pytest.raises(ValueError, match=r"has 2 GGUF models.*other\.gguf"):
        load_model(tmp_path)
    third.unlink()
    with pytest.raises(FileNotFoundError, match=third.name):
        load_model(first)
    with pytest.raises(ValueError, match="one of 3 parts"):
        load_model(first.rename(tmp_path / "renamed.gguf"))


def test_names_on_the_hub():
    for prefix in ("", "hf.co/", "https://huggingface.co/"):
        assert on_hub(f"{prefix}ibm/granite-4.0-GGUF:Q4_K_M") == ("ibm/granite-4.0-GGUF", "Q4_K_M")
        assert on_hub(f"{prefix}ibm/granite/Q8_0/a.gguf") == ("ibm/granite", "Q8_0/a.gguf")
    assert not any(map(on_hub, ["ibm/granite", "models/a.gguf", "/a/b/c.gguf", "./a/b.gguf", "a/b/../c.gguf"]))
    files = ["m-F16.gguf", "m-BF16.gguf", "mmproj-F16.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf", "m-UD-Q4_K_XL.gguf"]
    found = models_among([*files, "README.md"])
    assert [chosen_model("a/b", found, kind) for kind in ("f16", "Q8_0", "Q4_K_XL")] == [
        "m-F16.gguf",
        "Q8_0/m-Q8_0-00001-of-00002.gguf",
        "m-UD-Q4_K_XL.gguf",
    ]
    with pytest.raises(FileNotFoundError, match=r"0 GGUF models of the type Q4_K;.*m-BF16\.gguf"):
        chosen_model("a/b", found, "Q4_K")


def test_what_cannot_be_read_is_refused(tmp_path):
    model, ones = tiny("tied"), np.ones(32, np.float32)
    for index, (options, message) in enumerate(
        [
            ({"tensors": {"blk.0.ssm_out.weight": (np.zeros((32, 66), np.uint8), Kind.IQ2_XXS)}}, "IQ2_XXS.*Q4_K_M"),
            ({"tensors": {"blk.0.ssm_in.scale": (ones[:1], Kind.F32)}}, r"extra: .*in_proj\.scale"),
            ({"tensors": {"blk.0.other.weight": (ones, Kind.F32)}}, r"extra: blk\.0\.other"),
            ({"keys": {"block_count": 3}}, r"missing: backbone\.layers\.2"),
            ({"keys": {"general.type": "adapter"}}, "'adapter'; expected a model"),
        ]
    ):
        with pytest.raises(ValueError, match=message):
            load_model(write_model(model, tmp_path / f"{index}.gguf", **options))
    with pytest.raises(ValueError, match="architecture is 'llama'"):
        load_model(write(tmp_path / "llama.gguf", "llama", {}, {}))
    whole = (path := write_model(model, tmp_path / "model.gguf")).read_bytes()
    with pytest.raises(ValueError, match="quantised already, in GGUF"):
        load_model(path, quantize="int4")
    for damaged in (whole[:-100], whole[:300], b"", b"<html>" * 9):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="truncated"):
            load_model(path)
    with pytest.raises(FileNotFoundError, match=r"absent\.gguf"):
        load_model(tmp_path / "absent.gguf")


TEXT = "They're HTTPServers of 12345 bytes/\n\n    naïve 日本語<think>x<|end|>"


def test_a_byte_level_tokenizer_gives_the_ids_of_its_original(tmp_path):
    original = Tokenizer(models.BPE())
    original.pre_tokenizer, original.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=290, initial_alphabet=alphabet, show_progress=False)
    original.train_from_iterator([TEXT], trainer)
    original.add_tokens([AddedToken("<think>"), AddedToken("<|end|>", special=True)])
    end, ids = original.token_to_id("<|end|>"), original.encode(TEXT).ids
    keys = tokenizer_keys(original, "gpt-2") | {"tokenizer.ggml.bos_token_id": end, "tokenizer.chat_template": "A"}
    tokenizer = load_tokenizer(write(tmp_path / "a.gguf", "mamba2", keys, {}))
    assert tokenizer.encode(TEXT) == ids and len(tokenizer) == original.get_vocab_size()
    assert tokenizer.decode(ids, skip_special_tokens=True) == TEXT.removesuffix("<|end|>")
    named = {"tokenizer.chat_templates": ["tool_use"], "tokenizer.chat_template.tool_use": "B"}
    gguf_tokenizer(keys | named | {"tokenizer.ggml.add_bos_token": True}).save_pretrained(tmp_path / "saved")
    saved = load_tokenizer(tmp_path / "saved")
    assert saved.encode(TEXT) == [end, *ids] and saved.chat_template == {"default": "A", "tool_use": "B"}
    with pytest.raises(ValueError, match=r"rule 'new'.*--tokenizer"):
        gguf_tokenizer(keys | {"tokenizer.ggml.pre": "new"})


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ("gpt-2", "We|'re| myHTTP| 12345|;/|\n|x"),
        ("smollm", "We|'re| myHTTP| |1|2|3|4|5|;/|\n|x"),
        ("dbrx", "We|'re| myHTTP| |123|45|;/\n|x"),
        ("pixtral", "We|'re| my|HTTP| |1|2|3|4|5|;/\n|x"),
    ],
)
def test_text_is_split_by_the_rule_that_the_file_names(rule, words):
    keys = {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": rule, "tokenizer.ggml.tokens": ["a"]}
    text = words.replace("|", "")
    spans = gguf_tokenizer(keys).backend_tokenizer.pre_tokenizer.pre_tokenize_str(text)
    assert [text[start:end] for _, (start, end) in spans] == words.split("|")


def test_a_sentencepiece_tokenizer_merges_by_score():
    pieces = {"<unk>": 0, "<s>": 0, "<0x21>": 0, "▁": -9, "a": -9, "b": -9, "▁a": -2, "ab": -1}
    keys = {"model": "llama", "tokens": list(pieces), "scores": list(pieces.values()), "bos_token_id": 1}
    keys["token_type"] = [2, 3, 6, 1, 1, 1, 1, 1]
    tokenizer = gguf_tokenizer({f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    assert tokenizer.encode("ab a!") == [1, 3, 7, 6, 2] and tokenizer.decode([3, 7, 6, 2]) == "ab a!"


@pytest.mark.slow
@pytest.mark.parametrize("family", ["tied", "granite"])
def test_lora_trains_on_top_and_the_commands_run(family, tmp_path, capsys):
    base, run = write_model(tiny(family), tmp_path / "model.gguf", mixture), tmp_path / "run"
    corpus = write_jsonl(tmp_path / "corpus.jsonl", ({"text": text} for text in sentences(20)))
    held_out = write_jsonl(tmp_path / "new.jsonl", [{"text": "state space model"}])
    results = train(corpus, run, model=base, lora={"r": 2}, eval_data=held_out)
    assert results["loss_after"] < results["loss_before"] - 0.02
    for model, key in ((base, "loss_before"), (run, "loss_after")):
        capsys.readouterr()
        assert main(["eval", str(model), held_out, "--json"]) == 0
        assert np.log(json.loads(capsys.readouterr().out)["perplexity"]) == pytest.approx(results[key], rel=1e-3)
        assert main(["generate", str(model), "--chat", "--prompt", "A", "--max-new-tokens", "2"]) == 0
    write_model(tiny(family), base, mixture)
    with pytest.raises(ValueError, match="other weights"):
        load_model(run)
