"""The engine and the loader on a simulated NPU that reports little memory."""

import copy
import dataclasses
import gc

import pytest
import torch
from transformers import AutoModelForCausalLM

from mamba2_npu import Engine, cli, load_model, quantize
from mamba2_npu.backends import portable
from mamba2_npu.backends.ascend.decoder import attention
from mamba2_npu.backends.memory import RUNTIME_BYTES, free_bytes
from mamba2_npu.cli.small_models import small_model
from mamba2_npu.compat.model import MambaConfig, MambaLMHeadModel
from mamba2_npu.decoder.decoder import Decoder
from mamba2_npu.engine.memory import SCRATCH_BYTES, Footprint, Limits, Plan
from mamba2_npu.hf.fit import check_checkpoint
from tests.engine.support import WAIT, hybrid, prompt, record_steps, stock_tokens, submit_together, tiny_model
from tests.finetune.runs import train

MIB = 2**20


@pytest.fixture
def leave_free(monkeypatch):
    """From now on, the device has room for this many bytes of tensors."""

    def run(size):
        monkeypatch.setattr(torch.npu, "mem_get_info", lambda device: (2**40 - torch.npu.memory_reserved(), 2**40))
        total = 2**40 - free_bytes(torch.device("npu:0")) + size
        monkeypatch.setattr(torch.npu, "mem_get_info", lambda device: (total - torch.npu.memory_reserved(), total))

    return run


def test_free_memory_includes_what_the_allocator_has_cached(leave_free):
    device = torch.device("npu:0")
    assert free_bytes(device) >= torch.npu.mem_get_info(device)[0] - RUNTIME_BYTES > 0
    torch.npu.empty_cache()
    leave_free(100 * MIB)
    tensor = torch.empty(64 * MIB, dtype=torch.uint8, device=device)
    assert free_bytes(device) == pytest.approx(36 * MIB, abs=2 * MIB)  # the allocator rounds up
    del tensor
    assert free_bytes(device) == 100 * MIB


def test_a_small_device_gets_short_chunks_and_a_small_cache(leave_free, monkeypatch):
    on_cpu = hybrid("falcon_h1")
    model, steps = copy.deepcopy(on_cpu).to("npu:0"), record_steps(monkeypatch)
    assert Limits(2).plan(model).piece_length == 2048
    leave_free(SCRATCH_BYTES + (free := 1_900_000))
    plan = Limits(2).plan(model)
    assert plan.piece_length == 32 and 0 < plan.cache_bytes < free // 4
    with Engine(model, frozen=True, max_batch=2) as engine:
        assert engine.submit(prompt(40), max_new_tokens=2).result(WAIT) == stock_tokens(on_cpu, prompt(40), 2)
        assert 0 < engine.status().cache_bytes <= plan.cache_bytes
    assert steps[:2] == [(0, [32]), (0, [8])]
    for name, value in (("max_batch", 99), ("piece_length", 2048), ("cache_bytes", MIB)):
        with pytest.raises(ValueError, match=rf"{name}={value} needs .* it would fit with {name}=\d+"):
            Engine(model, **{"max_batch": 2} | {name: value})


def test_a_long_prompt_among_short_ones_stays_within_the_plan(monkeypatch):
    model = tiny_model(torch.bfloat16, hidden_size=64, head_dim=64, state_size=64, num_hidden_layers=1).npu()
    plan, steps = Plan(8, 256, 0, 1), record_steps(monkeypatch)
    gc.collect()
    before = torch.npu.memory_allocated()
    torch.npu.reset_peak_memory_stats()
    with Engine(model, frozen=True, graphs=False, **Limits(*plan[:4])._asdict()) as engine:
        requests = submit_together(engine, [prompt(242), *([row, 1] for row in range(7))], max_new_tokens=1, top_p=0.9)
    assert [len(request.result(0)) for request in requests] == [1] * 8
    assert steps == [(0, [242, 2, 2]), (0, [2] * 5)]
    assert torch.npu.max_memory_allocated() - before <= Footprint.of(model, Decoder(model)).bytes(plan)


def test_the_plan_counts_what_attention_holds_for_the_longest_context(monkeypatch):
    model, held, new_parts = (
        small_model("Falcon-H1-0.5B", shallow=True, width=64).bfloat16().npu(),
        [],
        attention._new_parts,
    )
    model.config.max_position_embeddings = 2**17
    footprint = Footprint.of(model, Decoder(model))
    plan = Plan(2, 256, 0, 19 * footprint.page)
    monkeypatch.setattr(attention, "_new_parts", lambda *args: held.append(new_parts(*args)) or held[-1])
    monkeypatch.setattr(attention.runtime, "launch", lambda *_: None)
    query, key, cache = (torch.empty(shape).bfloat16().npu() for shape in ((2, 2, 64), (2, 1, 64), (19, 1, 64, 64)))
    tables, lengths = torch.zeros(2, 32, dtype=torch.int32).npu(), torch.zeros(3, dtype=torch.int32).npu()
    attention.paged_attention(query, key, key, cache, cache, tables, lengths[:2], lengths, 1.0, 2, 1)
    assert sum(part.nbytes for part in held[0]) == footprint.attention_bytes(plan)

    largest = plan._replace(max_batch=64, kv_cache_bytes=2**40)
    assert footprint.attention_bytes(largest) == 32 * 64 * footprint.attention_bytes(plan)
    without = dataclasses.replace(footprint, attended_page=0)
    assert footprint.bytes(largest) >= without.bytes(largest) + footprint.attention_bytes(largest)


@pytest.mark.parametrize(("rows", "pages"), [(3, 16), (4, 512)])
def test_the_plan_counts_what_the_portable_attention_gathers(rows, pages):
    """The second is gathered two rows at a time."""
    model = small_model("Falcon-H1-0.5B", shallow=True, width=64).npu()  # our kernels take no fp32
    model.config.max_position_embeddings = 2**17
    footprint = Footprint.of(model, Decoder(model))
    counted = footprint.attention_bytes(Plan(rows, 256, 0, pages * footprint.page))
    query, key, cache = torch.randn(rows, 2, 64), torch.randn(rows, 1, 64), torch.randn(pages, 1, 64, 64)
    tables = torch.stack([torch.arange(pages, dtype=torch.int32).roll(row) for row in range(rows)])
    integers = tables, torch.full([rows], 70, dtype=torch.int32), torch.arange(rows + 1, dtype=torch.int32)
    args = [each.npu() for each in (query, key, key, cache, cache, *integers)]
    before = torch.npu.memory_allocated()
    torch.npu.reset_peak_memory_stats()
    y = portable.paged_attention(*args, 0.1, rows, 1).cpu()
    assert counted / 2 < torch.npu.max_memory_allocated() - before <= counted
    for row, table in enumerate(tables):
        keys, values = (each.cpu()[table[:2].long(), 0].flatten(0, 1)[:71] for each in args[3:5])
        torch.testing.assert_close(y[row], (0.1 * query[row] @ keys.T).softmax(1) @ values)


@pytest.mark.parametrize("stored", [None, "int8", "int4-npu"])
def test_quantised_weights_take_what_was_counted_for_them(stored, tmp_path, monkeypatch):
    model, left = small_model("Granite 4.0-H-Tiny", shallow=True).bfloat16(), []
    (quantize(model, stored) if stored else model).save_pretrained(tmp_path)
    monkeypatch.setattr("mamba2_npu.hf.fit.free_bytes", lambda device: 2**30)
    kind, classes = None if stored else "int4", (None, AutoModelForCausalLM)
    check_checkpoint(str(tmp_path), None, classes, "auto", kind, torch.device("npu:0"), lambda _, n: left.append(n))
    weights = load_model(tmp_path, quantize=kind).parameters()
    sizes = (w.packed.nbytes + w.scales.nbytes if hasattr(w, "packed") else 2 * w.numel() for w in weights)
    assert left == [2**30 - sum(sizes)]


def test_what_cannot_fit_is_refused_before_its_weights_are_read(leave_free, tmp_path, capsys):
    model = tiny_model(torch.bfloat16, hidden_size=256)
    model.save_pretrained(tmp_path)
    weights = sum(weight.nbytes for weight in model.parameters())
    leave_free(weights * 2 // 3)
    assert next(load_model(tmp_path, quantize="int8").parameters()).device.type == "npu"

    (tmp_path / "model.safetensors").write_bytes(b"never read")
    leave_free(weights * 2 // 3)
    with pytest.raises(ValueError, match=r"does not fit on npu.*would fit with quantize='int8' .* or quantize='int4'"):
        load_model(tmp_path)
    leave_free(weights + SCRATCH_BYTES + 4 * MIB)
    with pytest.raises(ValueError, match=r"max_batch=64 needs .* it would fit with max_batch=\d+"):
        Engine(tmp_path, max_batch=64)
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "a"}\n' * 64)
    assert cli.main(["generate", str(tmp_path), f"--prompts={tmp_path}/prompts.jsonl", "--max-batch=64"]) == 1
    assert "it would fit with max_batch=" in capsys.readouterr().err


def test_a_run_that_cannot_fit_is_refused_before_it_reads_or_writes(leave_free, tmp_path):
    model = tiny_model(torch.bfloat16, hidden_size=256, vocab_size=320)
    model.save_pretrained(tmp_path / "base")
    (tmp_path / "base/model.safetensors").write_bytes(b"never read")
    weights, base = 2 * model.num_parameters(), {"model": tmp_path / "base", "tokenizer": "bytes"}
    for free, options, advice in (
        (3 * weights, base, r"optimiser state .* --fsdp on at least 3 devices, or lora \(.*lora and --quantize int8"),
        (weights * 2 // 3, base | {"lora": {"r": 2}}, r"frozen weights .* 2 devices, or --quantize int8"),
        (weights // 9, base | {"lora": {"r": 2}, "quantize": "int4"}, r"--fsdp on at least \d+ devices$"),
        (9000, {}, r"optimiser state .* --fsdp on at least \d+ devices$"),
    ):
        leave_free(free)
        with pytest.raises(ValueError, match=f"the run does not fit on npu.*{advice}"):
            train(tmp_path / "absent.txt", tmp_path / "run", device="npu", **options)
        assert not (tmp_path / "run").exists()


def test_a_state_spaces_checkpoint_with_attention_is_refused_too(leave_free, tmp_path):
    mixer = {"layer": "Mamba2", "headdim": 8, "d_state": 8}
    config = MambaConfig(d_model=16, n_layer=2, vocab_size=64, ssm_cfg=mixer, attn_layer_idx=[1])
    config.attn_cfg = {"num_heads": 2, "causal": True, "rotary_emb_dim": 4}
    MambaLMHeadModel(config).save_pretrained(tmp_path)
    leave_free(SCRATCH_BYTES + 2 * MIB)
    with pytest.raises(ValueError, match=r"does not fit on npu.*kv_cache_bytes=4194304 needs"):
        Engine(tmp_path, kv_cache_bytes=4 * MIB)
