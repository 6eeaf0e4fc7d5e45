"""Every family on the simulated NPU, with its published layers, experts and heads: counts, answers and training."""

import pytest
import torch

from benchmarks.ascend_decode import SAMPLED, count_step, new_engine
from mamba2_npu import Engine, cli
from mamba2_npu.cli import model_report
from mamba2_npu.cli.model_report import error, on_device, prompt
from mamba2_npu.cli.small_models import MODELS, small_model
from mamba2_npu.hf.loading import byte_tokenizer, load_model
from tests.ascend.standin.releases import OF_A_REPLAY, OLDER, as_release
from tests.finetune.runs import PLAIN_DESCENT, losses, sentences, train, weights, write_jsonl

DEVICE = torch.device("npu", 0)
NEMOTRON, GRANITE, FALCON, BAMBA, ZAMBA2, CODESTRAL, STATE_SPACES = MODELS


@pytest.fixture(autouse=True)
def tracebacks(monkeypatch):
    monkeypatch.setenv("MAMBA2_NPU_DEBUG", "1")


@pytest.mark.parametrize(
    ("name", "kind", "most"),
    [
        (NEMOTRON, "bf16", 500),
        (NEMOTRON, "int8", 500),
        (GRANITE, "bf16", 760),
        (GRANITE, "int8", 760),
        (FALCON, "bf16", 650),
        (FALCON, "int8", 650),
        (FALCON, "int4", 650),
    ],
)
def test_a_token_is_one_replay_and_one_wait(name, kind, most):
    with new_engine(name, kind) as engine:
        step = count_step(engine, 1 if kind == "bf16" else 8, **SAMPLED)
    assert (step.replays, step.waits) == (1, 1) and step.launches <= most
    assert {launch.name for launch in step.outside_graphs} - OF_A_REPLAY == {"aten.copy_.default"}


@pytest.mark.parametrize(("name", "kind", "most"), [(NEMOTRON, "int8", 500), (GRANITE, "int4", 760)])
def test_the_oldest_release_keeps_to_the_launches(name, kind, most):
    with as_release(OLDER[0]):
        test_a_token_is_one_replay_and_one_wait(name, kind, most)


def save(name, folder):
    small_model(name, shallow=True, width=64).bfloat16().save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("name", "kind"), list(zip(MODELS, ["int4", "int8", "int4", "bf16", "int8", "bf16", "int8"], strict=True))
)
def test_answers_are_the_cpus_and_no_count_follows_the_batch(name, kind):
    on_cpu, prompts = small_model(name, shallow=True), [prompt(2), prompt(7)]
    with Engine(on_device(on_cpu, kind, DEVICE), frozen=True, max_batch=4, piece_length=5, cache_bytes=0) as engine:
        engine.pause()
        requests = [engine.submit(each, max_new_tokens=3, logprobs=0) for each in prompts]
        engine.resume()
        assert error(on_cpu, prompts, requests) <= model_report.TOLERANCE / 2
        one, three, mixed = count_step(engine, 1), count_step(engine, 3), count_step(engine, 1, prompt(3))
    assert one.launches == three.launches and (one.waits, three.waits, mixed.waits) == (1, 1, 1)


@pytest.mark.parametrize(("name", "kind"), [(NEMOTRON, "int8"), (GRANITE, "int4")])
def test_the_oldest_release_gives_the_cpus_answers(name, kind):
    with as_release(OLDER[0]):
        test_answers_are_the_cpus_and_no_count_follows_the_batch(name, kind)


@pytest.mark.parametrize(("name", "kind"), [(NEMOTRON, "int8"), (GRANITE, None)])
def test_generate_runs_with_the_named_back_end(name, kind, tmp_path, monkeypatch, capsys):
    options = {"device": "npu", "quantize": kind}
    with Engine(save(name, tmp_path), **options) as engine:
        expected = engine.submit(byte_tokenizer().encode("Hi"), max_new_tokens=3).result()
    monkeypatch.setenv("MAMBA2_NPU_BACKEND", "ascend")
    flags = [f"--{key}={value}" for key, value in options.items() if value]
    assert cli.main(["generate", str(tmp_path), "--prompt=Hi", "--max-new-tokens=3", *flags]) == 0
    assert byte_tokenizer().decode(expected, skip_special_tokens=True) in capsys.readouterr().out


@pytest.mark.parametrize(("name", "kind"), [(NEMOTRON, None), (ZAMBA2, "int8")])
def test_the_service_completes_a_prompt(name, kind, tmp_path):
    from mamba2_npu.serve import fields, limits, service, text

    model = load_model(save(name, tmp_path), device="npu", quantize=kind)
    served = service.Service(model, byte_tokenizer(), "small", limits.Limits(), max_batch=2)
    with served.engine:
        asked = fields.CompletionFields(prompt=prompt(3), max_tokens=3, n=2, logprobs=0, seed=0)
        requests = [choice.request for choice in text.start(served, asked).choices]
    assert error(model.to("cpu", torch.float32), [prompt(3)] * 2, requests) <= model_report.TOLERANCE


@pytest.mark.parametrize(
    ("name", "kind"), list(zip([*MODELS][:-1], ["int8", "int4", None, "int4", None, "int8"], strict=True))
)
def test_a_step_of_lora_is_the_cpus(name, kind, tmp_path):
    """`finetune` takes no state-spaces hybrid."""
    data = write_jsonl(tmp_path / "data.jsonl", [{"text": text} for text in sentences(2)])
    options = PLAIN_DESCENT | {"model": save(name, tmp_path / "base"), "quantize": kind, "lora": {"r": 2}}
    options |= {"max_steps": 1, "batch_size": 1, "max_length": 16, "held_out": 0}
    train(data, tmp_path / "cpu", precision="fp32", **options | {"quantize": kind and f"{kind}-npu"})
    train(data, tmp_path / "npu", precision="bf16", device="npu", **options)
    assert losses(tmp_path / "npu") == pytest.approx(losses(tmp_path / "cpu"), rel=0.01)
    expected, actual = (
        torch.cat([value.flatten() for key, value in sorted(weights(tmp_path / run).items()) if "lora_B" in key])
        for run in ("cpu", "npu")
    )
    assert (actual - expected).norm() < 0.2 * expected.norm()


def test_the_report_tells_a_right_model_from_a_wrong_one(monkeypatch, capsys):
    sizes = {"MODELS": [FALCON], "WEIGHTS": ["bf16"], "PROMPT_LENGTHS": [3], "NEW_TOKENS": 3, "BATCHES": [1, 2]}
    for key, value in sizes.items():
        monkeypatch.setattr(model_report, key, value)
    monkeypatch.setattr(model_report, "small_model", lambda name: small_model(name, shallow=True, width=64))
    assert model_report.write(DEVICE)
    name, kind, *figures = capsys.readouterr().out.splitlines()[-1].strip("| ").split(" | ")
    assert (name, kind, len(figures)) == (FALCON, "bf16", 6) and min(map(float, figures[2:])) > 0

    def with_a_wrong_layer(model, *args):
        model = on_device(model, *args)
        model.model.layers[1].feed_forward.down_proj.weight.data.neg_()
        return model

    monkeypatch.setattr(model_report, "on_device", with_a_wrong_layer)
    assert not model_report.write(DEVICE) and "TOO LARGE" in capsys.readouterr().out
