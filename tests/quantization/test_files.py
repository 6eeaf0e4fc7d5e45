"""Saving and loading, other tools' reading of the files, and the commands."""

import copy
import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from mamba2_npu import Engine, Mamba2ForCausalLM, load_model, quantize
from mamba2_npu.backends import packing
from mamba2_npu.cli import main
from mamba2_npu.hf import Mamba2ForSequenceClassification
from mamba2_npu.hf.checkpoints.weights import StoredTensor
from mamba2_npu.hf.loading import byte_tokenizer
from mamba2_npu.quantization import quantized_kind
from tests.finetune.runs import contents, sentences, train, write_jsonl
from tests.hf.tiny import close, save_state_spaces, tiny_model, tokens

from .models import NAMES, SIZES, assert_same_model, float_model, float_twin, quantized_weights


@pytest.mark.parametrize("name", NAMES)
def test_loading_never_makes_a_float_weight(name, tmp_path, monkeypatch):
    model, read = float_model(name), StoredTensor.__getitem__
    model.generation_config.max_new_tokens = 7
    model.save_pretrained(tmp_path / "float")
    quantize(model, "int4").save_pretrained(tmp_path / "int4")

    def only_small(tensor, index):
        assert not tensor.name.endswith(("proj.weight", "embeddings.weight", "embed_tokens.weight"))
        return read(tensor, index)

    with monkeypatch.context() as patch:
        patch.setattr(StoredTensor, "__getitem__", only_small)
        patch.delattr(packing, "dequantize")
        loaded = [load_model(tmp_path / "int4"), load_model(tmp_path / "float", quantize="int4")]
    ids = tokens(1, 6)
    for each in loaded:
        assert_same_model(each, model)
        assert torch.equal(each(ids).logits, model(ids).logits) and each.generation_config.max_new_tokens == 7
    half = load_model(tmp_path / "int4", dtype="bf16")
    assert {weight.dtype for weight in quantized_weights(half).values()} == {torch.bfloat16}
    close(half(ids).logits.float(), model(ids).logits, 0.2)


def test_the_state_spaces_layout_is_quantised_while_it_is_read(tmp_path):
    model = float_model()
    save_state_spaces(model, tmp_path)
    assert_same_model(load_model(tmp_path, quantize="int8"), quantize(model, "int8"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_transformers_opens_the_files_with_compressed_tensors(name, tmp_path):
    original, ids = float_model(name), tokens(1, 9)
    model = quantize(copy.deepcopy(original), "int4")
    model.save_pretrained(tmp_path)
    options = {"quantization_config": transformers.CompressedTensorsConfig(dequantize=True)}
    if name == "granite":  # it cannot read stacked experts, and must not make them up
        with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
            transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options)
        return
    stock, twin = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options).float(),
        float_twin(original, model),
    )
    torch.testing.assert_close(stock.state_dict(), twin.state_dict(), rtol=1e-3, atol=1e-7)  # it unpacks into fp16
    close(stock(ids).logits, twin(ids).logits, 2e-2)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda t, key: t.pop(f"{key}_scale"), r"lacks .*out_proj.weight_scale"),
        (lambda t, key: t.update({f"{key}_packed": t[f"{key}_packed"][:, :3].clone()}), "expected int32 words"),
        (lambda t, key: t.pop(f"{key}_packed"), r"missing: .*out_proj.weight"),
        (lambda t, key: t[f"{key}_scale"][3].fill_(torch.nan), "out_proj.weight_scale has values from nan"),
    ],
)
def test_a_damaged_checkpoint_is_refused(damage, message, tmp_path):
    quantize(float_model(), "int8").save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    damage(tensors, "backbone.layers.0.mixer.out_proj.weight")
    save_file({key: value.clone() for key, value in tensors.items()}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        load_model(tmp_path)


@pytest.mark.parametrize("name", ["tied", "bamba"])
def test_float_embeddings_in_fp16_are_not_rounded_by_saving(name, tmp_path):
    model = float_model(name).half()
    quantize(model.base_model.layers, "int8")
    model.save_pretrained(tmp_path)
    loaded = load_model(tmp_path, dtype="auto")
    assert quantized_weights(loaded).keys() == quantized_weights(model).keys()
    assert torch.equal(loaded.lm_head.weight, model.lm_head.weight) and loaded.lm_head.weight.dtype == torch.float16


@pytest.mark.parametrize("name", ["tied", "granite"])
def test_saving_and_loading_in_inference_mode(name, tmp_path):
    model, ids = quantize(float_model(name), "int8"), tokens(1, 5)
    with torch.inference_mode():
        model.save_pretrained(tmp_path)
        assert torch.equal(load_model(tmp_path)(ids).logits, model(ids).logits)


def test_experts_that_transformers_would_misread_are_not_saved(tmp_path):
    model = quantize(float_model("nemotron_h", moe_intermediate_size=24), "int8")
    with pytest.raises(ValueError, match="down_proj is not quantised"):
        model.save_pretrained(tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.fixture
def source(tmp_path):
    float_model(vocab_size=257).save_pretrained(tmp_path / "float")
    byte_tokenizer().save_pretrained(tmp_path / "float")
    return str(tmp_path / "float")


def test_the_commands(source, tmp_path, capsys):
    output, text = str(tmp_path / "int4"), tmp_path / "text.txt"
    text.write_text("A state space model.")
    assert main(["quantize", source, output, "--type", "int4"]) == 0

    def perplexity(*arguments):
        capsys.readouterr()
        assert main(["eval", *arguments, str(text), "--json", "--device", "cpu"]) == 0
        return json.loads(capsys.readouterr().out)["perplexity"]

    assert perplexity(output) == perplexity("--quantize", "int4", source) != perplexity(source)
    assert main(["generate", source, "--quantize", "int8", "--prompt", "A", "--max-new-tokens", "2"]) == 0
    before = contents(tmp_path)
    assert main(["quantize", source, source]) == 1 and "not an empty folder" in capsys.readouterr().err
    assert main(["quantize", output, str(tmp_path / "again")]) == 1 and "int4 already" in capsys.readouterr().err
    assert contents(tmp_path) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "lora"), [("untied", {"target_modules": ["in_proj", "lm_head"]}), ("tied", {}), ("granite", {})]
)
def test_lora_trains_on_a_quantised_folder(name, lora, tmp_path):
    base, run = tmp_path / "base", tmp_path / "run"
    quantize(float_model(name, vocab_size=257), "int4").save_pretrained(base)
    byte_tokenizer().save_pretrained(base)
    corpus = write_jsonl(tmp_path / "corpus.jsonl", ({"text": text} for text in sentences(20)))
    with pytest.raises(ValueError, match="is quantized, so the run needs lora"):
        train(corpus, run, model=base)
    held_out = write_jsonl(tmp_path / "new.jsonl", [{"text": "state space model"}])
    results = train(corpus, run, model=base, lora={"r": 2, **lora}, eval_data=held_out)
    assert results["loss_after"] < results["loss_before"] - 0.05
    model, ids = load_model(run), torch.tensor([[*b"state space model", 256]])
    assert quantized_weights(model)
    assert model(ids, labels=ids).loss.item() == pytest.approx(results["loss_after"], rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tied", "granite"])
def test_finetune_quantises_a_float_folder_and_the_adapter_remembers_it(name, tmp_path):
    base, run = tmp_path / "base", tmp_path / "run"
    float_model(name, vocab_size=257).save_pretrained(base)
    byte_tokenizer().save_pretrained(base)
    corpus = write_jsonl(tmp_path / "corpus.jsonl", ({"text": text} for text in sentences(20)))
    with pytest.raises(ValueError, match="needs lora"):
        train(corpus, run, model=base, quantize="int4")
    held_out = write_jsonl(tmp_path / "new.jsonl", [{"text": "state space model"}])
    keys = {"model": base, "lora": {"r": 2}, "eval_data": held_out}
    results, ids = train(corpus, run, quantize="int4", merge=True, **keys), torch.tensor([[*b"state space model", 256]])
    merged = transformers.AutoModelForCausalLM.from_pretrained(run / "merged")
    assert merged(ids, labels=ids).loss.item() == pytest.approx(results["loss_after"], rel=1e-3)
    for model in [load_model(run)] + ([Mamba2ForCausalLM.from_pretrained(run)] if name == "tied" else []):
        assert quantized_kind(model) == "int4"
        assert model(ids, labels=ids).loss.item() == pytest.approx(results["loss_after"], rel=1e-4)
    with pytest.raises(FileExistsError, match="quantize was int4 and is now None"):
        train(corpus, run, **keys)


def test_an_adapter_that_peft_saved_opens_on_the_quantised_folder(source, tmp_path):
    folder, ids = tmp_path / "int4", tokens(1, 5)
    assert main(["quantize", source, str(folder), "--type", "int4"]) == 0
    for name, base, moved in (("a", load_model(folder), None), ("b", load_model(source, quantize="int4"), folder)):
        model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["in_proj"], init_lora_weights=False)).eval()
        model.save_pretrained(tmp_path / name)
        close(load_model(tmp_path / name, base=moved)(ids).logits, model(ids).logits)


def test_the_engine_quantises_a_checkpoint_that_it_loads(tmp_path):
    (model := float_model()).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="quantize is for loading a checkpoint"):
        Engine(model, quantize="int4")
    with Engine(tmp_path, quantize="int4") as engine:
        request = engine.submit([1, 2, 3], max_new_tokens=1, logprobs=0)
        (token,) = request.result()
    expected = quantize(model, "int4")(torch.tensor([[1, 2, 3]])).logits[0, -1].log_softmax(-1)[token]
    assert request.logprobs[0].logprob == pytest.approx(expected.item(), abs=1e-4)


@pytest.mark.parametrize("name", ["untied", "granite"])
def test_loading_gives_the_same_integers_in_every_dtype(name, tmp_path):
    float_model(name).save_pretrained(tmp_path)
    full, half = (quantized_weights(load_model(tmp_path, quantize="int4", dtype=each)) for each in ("fp32", "bf16"))
    assert full and full.keys() == half.keys()
    for key, weight in full.items():
        assert torch.equal(half[key].packed, weight.packed) and torch.equal(half[key].scales, weight.scales), key


def test_a_classifier_is_quantised_and_cannot_generate(source, tmp_path, capsys):
    model = tiny_model(Mamba2ForSequenceClassification, **SIZES, id2label=dict(enumerate("abc")))
    model.save_pretrained(source)
    ids, output = tokens(1, 5), str(tmp_path / "int8")
    assert main(["quantize", source, output]) == 0
    for loaded in (load_model(output), load_model(output, quantize="int8"), load_model(source, quantize="int8")):
        assert quantized_kind(loaded) == "int8" and loaded.config.id2label == model.config.id2label
        assert torch.equal(loaded(ids).logits, quantize(model, "int8")(ids).logits)
    with pytest.raises(ValueError, match="int8 already"):
        load_model(output, quantize="int4")
    refusal = "holds a Mamba2ForSequenceClassification; expected a language model"
    assert main(["generate", source, "--prompt", "A"]) == 1 and refusal in capsys.readouterr().err
    with pytest.raises(ValueError, match=refusal):
        Engine(output)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "rows"), [(None, 257), ("int4", 257), ("int4", 288)])
def test_from_pretrained_opens_an_adapter_with_new_tokens_of_a_tied_model(kind, rows, tmp_path):
    base, run, larger, tokenizer = tmp_path / "base", tmp_path / "run", tmp_path / "larger", byte_tokenizer()
    float_model(vocab_size=rows).save_pretrained(base)
    tokenizer.save_pretrained(base)
    tokenizer.add_tokens(["state"])
    tokenizer.save_pretrained(larger)
    corpus = write_jsonl(tmp_path / "corpus.jsonl", ({"text": text} for text in sentences(20)))
    train(corpus, run, model=base, tokenizer=larger, lora={"r": 2}, quantize=kind, max_steps=2)
    ids = torch.tensor([[5, 257, 9]])
    close(Mamba2ForCausalLM.from_pretrained(run)(ids).logits, load_model(run)(ids).logits, 1e-4)
