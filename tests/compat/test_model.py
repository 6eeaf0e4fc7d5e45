"""`MambaLMHeadModel`: its values, its checkpoints and `generate`."""

import copy
import json
import re
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from torch.nn.utils import prune

from mamba2_npu import Mamba2ForCausalLM
from tests.closeness import assert_close, assert_identical, with_gradients
from tests.hf.tiny import scramble, tiny_hybrid

MIXER = {"layer": "Mamba2", "d_state": 6, "headdim": 8}
WITH_ATTENTION = {"attn_layer_idx": [1], "attn_cfg": {"num_heads": 2, "causal": True, "d_conv": 4, "rotary_emb_dim": 4}}
PROMPTS = torch.tensor([[3, 9, 27, 17, 51], [8, 8, 1, 40, 2]])


@pytest.fixture
def build(upstream):
    def build(**changes):
        values = {"d_model": 16, "n_layer": 3, "vocab_size": 60, "ssm_cfg": MIXER} | changes
        return upstream("MambaLMHeadModel")(upstream("models.config_mamba.MambaConfig")(**values))

    return build


def greedy(model, ids, length, penalty=1.0):
    while ids.shape[1] < length:
        logits = model(ids).logits[:, -1].detach()
        seen = logits.gather(1, ids)
        logits.scatter_(1, ids, torch.where(seen > 0, seen / penalty, seen * penalty))
        ids = torch.cat([ids, logits.argmax(1, keepdim=True)], dim=1)
    return ids


@pytest.mark.parametrize("fused", [False, True])
def test_a_saved_model_is_the_same_in_our_own_class(build, tmp_path, fused):
    model = scramble(build(fused_add_norm=fused))
    model.save_pretrained(tmp_path)
    assert_close(model(PROMPTS).logits, Mamba2ForCausalLM.from_pretrained(tmp_path)(PROMPTS).logits)


def test_bambas_original_layout_agrees_with_transformers(upstream, tmp_path):
    stock = tiny_hybrid("bamba", intermediate_size=128, mamba_n_groups=1, tie_word_embeddings=False).eval()
    tensors, sizes = {}, stock.config
    names = {
        **{"^model": "backbone", "embed_tokens": "embedding", "final_layernorm": "norm_f", "mamba|self_attn": "mixer"},
        **{"input_layernorm": "norm", "pre_ff_layernorm": "norm2", "feed_forward": "mlp", "down_proj": "fc2"},
        **{"o_proj": "out_proj", "[qkv]_proj": "in_proj", "up_proj|gate_proj": "fc1"},
    }
    order = {"k_proj": 1, "v_proj": 2, "gate_proj": 1}
    for name, value in sorted(stock.state_dict().items(), key=lambda item: order.get(item[0].split(".")[-2], 0)):
        for pattern, replacement in names.items():
            name = re.sub(pattern, replacement, name)
        tensors[name] = torch.cat([tensors[name], value]) if name in tensors else value
    heads = {"num_heads": sizes.num_attention_heads, "num_heads_kv": sizes.num_key_value_heads}
    attention = {"causal": True, "qkv_proj_bias": False, "out_proj_bias": False, **heads}
    attention["rotary_emb_dim"] = 2 * len(stock.model.rotary_emb.inv_freq)
    config = {"d_model": 16, "d_intermediate": 128, "n_layer": 3, "vocab_size": 64, "tie_embeddings": False}
    config |= {"ssm_cfg": MIXER, "attn_layer_idx": [1], "attn_cfg": attention}
    (tmp_path / "config.json").write_text(json.dumps(config))
    torch.save(tensors, tmp_path / "pytorch_model.bin")

    model = upstream("MambaLMHeadModel").from_pretrained(tmp_path)
    assert_close(model(PROMPTS).logits, stock(PROMPTS).logits)
    assert_identical(model.generate(PROMPTS, 9), greedy(stock, PROMPTS, 9))


@pytest.mark.parametrize("options", [{}, {"d_intermediate": 8, "rms_norm": False}], ids=str)
def test_a_model_with_attention_reopens_and_generates(upstream, build, device, tmp_path, options):
    model = scramble(build(**WITH_ATTENTION, **options))
    model.save_pretrained(tmp_path)
    opened = upstream("MambaLMHeadModel").from_pretrained(tmp_path).to(device)
    assert_identical(opened.state_dict(), model.state_dict())
    output = opened.generate(PROMPTS.to(device), 10, cg=True, return_dict_in_generate=True, output_scores=True)
    logits = opened(output.sequences).logits[:, 4:-1]
    assert_close(torch.stack(output.scores, dim=1), logits, times=5)
    assert_identical(output.sequences[:, 5:], logits.argmax(-1))


def test_loading(upstream, build, tmp_path):
    model, load = build(), upstream("MambaLMHeadModel").from_pretrained
    model.save_pretrained(tmp_path)
    tensors = upstream("utils.hf.load_state_dict_hf")(tmp_path, dtype=torch.bfloat16)
    assert_identical(tensors, {name: value.bfloat16() for name, value in model.state_dict().items()})
    del tensors["lm_head.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    assert_identical(load(tmp_path, dtype=torch.bfloat16).lm_head.weight, tensors["backbone.embedding.weight"])
    del tensors["backbone.norm_f.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"missing: backbone\.norm_f\.weight"):
        load(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "mamba2"}')
    with pytest.raises(ValueError, match=r"unknown keys model_type.*load_model"):
        load(tmp_path)


def test_it_trains_under_autocast(build, device):
    model, ids = build(d_intermediate=8, **WITH_ATTENTION).to(device), PROMPTS.to(device)
    parameters = list(model.parameters())
    with torch.autocast(torch.device(device).type, torch.bfloat16):
        logits = model(ids).logits
        assert logits.dtype == torch.bfloat16 and model.generate(ids, 8).shape == (2, 8)
    expected = with_gradients(model(ids).logits, parameters)
    assert_close(with_gradients(logits, parameters), expected, torch.bfloat16, times=5)


@pytest.mark.slow
def test_it_compiles_as_one_graph(build):
    model = build(d_intermediate=8, **WITH_ATTENTION)
    assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(PROMPTS), model(PROMPTS))


def test_initialisation(build):
    model = build(d_intermediate=8, **WITH_ATTENTION)
    block = model.backbone.layers[1]
    assert model.lm_head.weight is model.backbone.embedding.weight and model.lm_head.weight.shape == (64, 16)
    assert model.lm_head.weight.std().item() == pytest.approx(0.02, rel=0.1)
    assert block.mlp.fc2.weight.abs().max().item() == pytest.approx((128 * 3) ** -0.5, rel=0.02)
    assert not block.mixer.in_proj.bias.any()


def test_generate_obeys_its_arguments(build, capsys):
    model = scramble(build(n_layer=1))
    plain = greedy(model, PROMPTS, 10)
    assert_identical(model.generate(PROMPTS, 10, repetition_penalty=9.0), greedy(model, PROMPTS, 10, 9.0))
    for narrow in ({"top_p": 1e-6}, {"min_p": 1.0}, {"temperature": 1e-6}):
        assert_identical(model.generate(PROMPTS, 10, top_k=0, **narrow), plain)
    assert not torch.equal(model.generate(PROMPTS, 10, top_k=0, temperature=100.0), plain)
    assert model.generate(PROMPTS, 10, vocab_size=2)[:, 5:].max() < 2
    assert_identical(model.generate(PROMPTS[:1], 10, eos_token_id=plain[0, 5].item()), plain[:1, :6])
    teacher = torch.cat([PROMPTS, PROMPTS[:, :2]], dim=1)
    assert_identical(model.generate(PROMPTS, 10, teacher_outputs=teacher), greedy(model, teacher, 10))
    seen = []
    model.generate(
        PROMPTS, 10, streamer=SimpleNamespace(put=seen.append, end=lambda: seen.append(None)), enable_timing=True
    )
    assert seen.pop() is None and torch.equal(torch.cat(seen, dim=1), plain) and " ms" in capsys.readouterr().out


def test_sample_draws_from_the_top_k(upstream):
    logits = torch.tensor([0.0, 1.0, 0.9, 0.8]).expand(40, 4)
    assert set(upstream("utils.generation.sample")(logits, top_k=2).tolist()) == {1, 2}


def test_what_cannot_be_obeyed_is_refused(build):
    with pytest.raises(ValueError, match="'Mamba4'; expected one of"):
        build(ssm_cfg={"layer": "Mamba4"})
    with pytest.raises(ValueError, match="position_ids has"):
        build()(PROMPTS, position_ids=PROMPTS)
    with pytest.raises(ValueError, match="max_length is 5"):
        build().generate(PROMPTS, 5)


def test_a_save_replaces_safetensors_and_a_failed_one_loses_nothing(build, tmp_path, monkeypatch):
    old, new = scramble(build()), scramble(build())
    old.save_pretrained(tmp_path)
    save_file({name: value.clone() for name, value in old.state_dict().items()}, tmp_path / "model.safetensors")
    new.save_pretrained(tmp_path)
    monkeypatch.setattr(torch, "save", lambda _, path: path.write_text("half") / 0)
    with pytest.raises(ZeroDivisionError):
        old.save_pretrained(tmp_path)
    assert_identical(type(new).from_pretrained(tmp_path)(PROMPTS).logits, new(PROMPTS).logits)


@pytest.mark.parametrize("name", ["layers.1.mixer.conv1d", "layers.0.norm", "norm_f"])
def test_a_pruned_convolution_or_fused_norm_is_never_stale(build, name):
    model = scramble(build(fused_add_norm=True, **WITH_ATTENTION))
    twin, module = copy.deepcopy(model), model.backbone.get_submodule(name)
    prune.l1_unstructured(module, "weight", 0.3)
    module.weight_orig.data *= 3
    twin.backbone.get_submodule(name).weight.data = (module.weight_orig * module.weight_mask).detach()
    assert_close(model(PROMPTS).logits, twin(PROMPTS).logits)
    assert_identical(model.generate(PROMPTS, 9), twin.generate(PROMPTS, 9))


@pytest.mark.filterwarnings("ignore")
def test_a_quantised_hybrid_generates_until_any_end_token(build):
    model = torch.ao.quantization.quantize_dynamic(scramble(build(**WITH_ATTENTION)), {torch.nn.Linear})
    text = model.generate(PROMPTS[:1], 9)
    assert_identical(model.generate(PROMPTS[:1], 9, eos_token_id=[59, int(text[0, 5])]), text[:, :6])


def test_packed_documents_may_count_their_positions_from_0(build):
    model, ids = scramble(build()), torch.tensor([[0, 0, 1, 1, 1]] * 2)
    packed = model(PROMPTS, torch.tensor([[0, 1, 0, 1, 2]]), seq_idx=ids).logits
    assert_close(packed[:, 2:], model(PROMPTS[:, 2:]).logits)


def test_the_fused_layer_function_stays_finite_in_fp16(upstream):
    inputs = (
        30 * torch.randn(1, 40, 16 + 32 + 2),
        torch.randn(32, 4),
        None,
        torch.ones(2),
        -torch.ones(2) / 99,
        torch.ones(2),
    )
    inputs, options = [t if t is None else t.half() for t in inputs], {"rmsnorm_weight": torch.ones(16), "headdim": 8}
    function = upstream("ops.triton.ssd_combined.mamba_split_conv1d_scan_combined")
    expected = function(*(t if t is None else t.float() for t in inputs), 16, **options)
    assert_close(function(*inputs, 16, **options), expected, torch.float16, times=4)
