"""Each family in the decoder, against the model's own forward, which for a hybrid is stock transformers."""

import copy
import dataclasses
import math

import pytest
import torch
import transformers

from mamba2_npu import Engine, convert, quantize
from mamba2_npu.compat.model import MambaConfig, MambaLMHeadModel
from mamba2_npu.decoder.decoder import Decoder
from mamba2_npu.decoder.families import check_config
from mamba2_npu.families import FAMILIES
from tests.engine.support import WAIT, hybrid, prompt, tiny_model
from tests.hf.tiny import scramble, stock_twin
from tests.quantization import models as quantized

from .support import TEXTS, OnlyKernels, assert_like_its_forward, decoded_logits

_NEMOTRON_ROUTERS = {
    "groups": {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3},
    "unnormalised": {"norm_topk_prob": False, "routed_scaling_factor": 2.5},
    "latent": {"moe_latent_size": 12, "mlp_bias": True, "routed_scaling_factor": 1.5},
}
_FALCON_MULTIPLIERS = {
    "embedding_multiplier": 1.7,
    "mlp_multipliers": [0.6, 1.4],
    "attention_in_multiplier": 1.2,
    "attention_out_multiplier": 0.5,
    "attention_bias": True,
    "mlp_bias": True,
}
VARIANTS = {
    **{name: (name, {}) for name in ("bamba", "falcon_h1", "falcon_h1-norm-first", "granite", "granite-dense")},
    **{name: (name, {}) for name in ("nemotron_h", "zamba2")},
    "falcon_h1-multipliers": ("falcon_h1", _FALCON_MULTIPLIERS),
    "falcon_h1-gate-first": ("falcon_h1-norm-first", {"mamba_norm_before_gate": False, "projectors_bias": True}),
    "bamba-limits": ("bamba", {"time_step_limit": (0.2, 0.7), "mamba_proj_bias": True, "mamba_conv_bias": False}),
    "granite-one-expert": ("granite", {"num_experts_per_tok": 1, "attention_bias": True}),
    **{f"nemotron_h-{name}": ("nemotron_h", changes) for name, changes in _NEMOTRON_ROUTERS.items()},
    "zamba2-no-rope": ("zamba2", {"use_mem_rope": False, "use_shared_attention_adapter": False}),
    **{f"nemotron_h-{kind}": ("nemotron_h", {"mlp_hidden_act": kind}) for kind in ("gelu", "gelu_new", "relu", "silu")},
}
ROPES = {
    "linear": {"factor": 3.0},
    "dynamic": {"factor": 2.0},
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 128},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32},
    "proportional": {"partial_rotary_factor": 0.5},
}
_MIXER = {"layer": "Mamba2", "headdim": 8, "d_state": 8}
_MHA = {"num_heads": 4, "causal": True}
STATE_SPACES = {
    "published": {"attn_cfg": _MHA | {"d_conv": 4, "head_dim": 12, "rotary_emb_dim": 6, "qkv_proj_bias": False}},
    "mlps": {"d_intermediate": 40, "attn_cfg": _MHA | {"num_heads_kv": 2, "mlp_dim": 8, "softmax_scale": 0.2}},
    "interleaved": {
        "fused_add_norm": False,
        "residual_in_fp32": False,
        "attn_cfg": _MHA | {"rotary_emb_dim": 8, "rotary_emb_interleaved": True, "rotary_emb_base": 50},
        "ssm_cfg": _MIXER | {"d_ssm": 48, "D_has_hdim": True, "norm_before_gate": True, "ngroups": 2},
    },
    "no-norm": {"attn_cfg": _MHA, "ssm_cfg": _MIXER | {"rmsnorm": False}},
}


def variant(name):
    family, changes = VARIANTS[name]
    model = hybrid(family, **changes)
    for path, buffer in model.named_buffers():
        if path.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.2)
    return model


def state_spaces(name):
    values = {"d_model": 32, "n_layer": 3, "vocab_size": 61, "attn_layer_idx": [1], "ssm_cfg": _MIXER}
    model = scramble(MambaLMHeadModel(MambaConfig(**values | STATE_SPACES[name])))
    for path, parameter in model.named_parameters():
        parameter.data *= 0.5 if "proj" in path else 1
    return model


@pytest.mark.parametrize("name", VARIANTS)
def test_a_hybrid_gives_stock_transformers_logits(name):
    assert_like_its_forward(variant(name))


@pytest.mark.parametrize("family", ["bamba", "falcon_h1", "granite-dense", "zamba2"])
@pytest.mark.parametrize("kind", ROPES)
def test_each_kind_of_rope(kind, family):
    model = hybrid(family, rope_parameters={"rope_type": kind, "rope_theta": 100.0} | ROPES[kind])
    assert_like_its_forward(model)


def test_dynamic_rope_forgets_a_longer_text_of_the_models_own():
    model = hybrid("falcon_h1", rope_parameters={"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0})
    expected = decoded_logits(model)[0]
    model(torch.tensor([prompt(600)]))
    torch.testing.assert_close(decoded_logits(model)[0], expected, rtol=0, atol=0)


def test_mamba2_gives_stock_transformers_logits():
    model = tiny_model(torch.float32, use_bias=True)
    assert_like_its_forward(model, reference=stock_twin(model))


@pytest.mark.parametrize("name", STATE_SPACES)
def test_state_spaces_layers_give_the_drop_ins_logits(name):
    assert_like_its_forward(state_spaces(name))


def test_a_state_spaces_checkpoint_with_attention_opens_in_the_engine(tmp_path):
    model = state_spaces("mlps")
    model.save_pretrained(tmp_path)
    for source, options in ((model, {}), (tmp_path, {"device": "cpu"})):
        with Engine(source, **options) as engine:
            tokens = engine.submit(prompt(9), max_new_tokens=4, stop_tokens=()).result(WAIT)
        assert tokens == model(torch.tensor([prompt(9) + tokens])).logits[0, 8:-1].argmax(-1).tolist()


@pytest.mark.parametrize(
    "name", ["falcon_h1-multipliers", "granite", "nemotron_h-groups", "nemotron_h-latent", "zamba2"]
)
def test_the_portable_back_end_and_other_dtypes(name):
    model = variant(name)
    assert_like_its_forward(convert(copy.deepcopy(model), backend="portable"), reference=model, captured=False)
    assert_like_its_forward(copy.deepcopy(model).double(), reference=model, captured=False)
    if "granite" not in name and "nemotron" not in name:  # rounding may change a token's experts
        assert_like_its_forward(copy.deepcopy(model).half(), 0.03, reference=model)


@pytest.mark.parametrize("kind", ["int8", "int4"])
@pytest.mark.parametrize("name", quantized.NAMES)
def test_quantized_weights_give_the_logits_of_their_values(name, kind):
    if name == "granite":  # with seed 0, a token is within 1e-4 of other experts, and rounding its inputs tips it over
        torch.manual_seed(1)
    original = quantized.float_model(name)
    model = quantize(copy.deepcopy(original), kind)
    assert_like_its_forward(model, 3e-3, reference=quantized.float_twin(original, model))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["falcon_h1-multipliers", "granite", "nemotron_h-latent", "zamba2", *STATE_SPACES])
def test_a_graph_holds_all_that_a_step_computes(name, dtype):
    model = (state_spaces if name in STATE_SPACES else variant)(name).to(dtype)
    with OnlyKernels() as mode:
        captured = decoded_logits(model)[0]
    assert mode.scratch
    torch.testing.assert_close(captured, decoded_logits(model, graphs=False)[0], rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["cpu", "portable"])
@pytest.mark.parametrize("poison", [math.nan, 3e38])
@pytest.mark.parametrize("name", ["falcon_h1", "granite", "nemotron_h-groups", "zamba2"])
def test_one_texts_nan_or_overflow_reaches_no_other(name, poison, backend):
    model = convert(variant(name), backend=backend)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    texts = [[token if token != 9 else 8 for token in text] for text in TEXTS]
    expected = decoded_logits(model, texts=texts)[0]
    model.get_input_embeddings().weight.data[9] = poison
    texts[2][0] = 9
    actual = decoded_logits(model, texts=texts)[0]
    torch.testing.assert_close(actual[:2], expected[:2], rtol=1e-4, atol=1e-4)
    assert not torch.allclose(actual[2], expected[2])


def test_a_weight_that_no_kernel_takes_runs_without_graphs():
    assert_like_its_forward(hybrid("granite", shared_intermediate_size=0), captured=False)
    model = tiny_model(torch.float32)
    model.backbone.layers[1].mixer.A_log.data = model.backbone.layers[1].mixer.A_log.data.double()
    assert_like_its_forward(model, captured=False)


def test_it_holds_the_models_own_weights():
    model = quantize(quantized.float_model("granite"), "int4")
    layer, experts = Decoder(model).stack.blocks[1].layer, model.model.layers[0].block_sparse_moe.experts
    assert layer.up.weight is experts.gate_up_proj.packed
    assert layer.shared.up.weight is model.model.layers[0].shared_mlp.input_linear.weight


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("nemotron_h", {"sliding_window": 16}, "sliding_window=16"),
        ("nemotron_h", {"n_shared_experts": 2}, "n_shared_experts=2"),
        ("granite", {"position_embedding_type": "alibi"}, "position_embedding_type='alibi'"),
        ("granite", {"hidden_act": "mish"}, "activation"),
        ("nemotron_h", {"mlp_hidden_act": "mish"}, "MishActivation"),
        ("bamba", {"is_causal": False}, "is_causal=False"),
    ],
)
def test_a_config_value_that_it_does_not_know_is_refused(family, changes, message):
    with pytest.raises(ValueError, match=message):
        Decoder(hybrid(family, **changes))


@pytest.mark.parametrize("model_type", FAMILIES)
def test_every_key_of_transformers_is_known_and_a_later_one_is_refused(model_type):
    config, family = transformers.AutoConfig.for_model(model_type), FAMILIES[model_type]
    keys = {field.name for field in dataclasses.fields(config)}
    keys -= {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    assert keys <= {*family.settings.split(), *family.only, "sliding_window"}

    class Later(type(config)):
        logit_softcapping: float | None = None

    check_config(Later(), family)
    with pytest.raises(ValueError, match="logit_softcapping=30"):
        check_config(Later(logit_softcapping=30.0), family)


@pytest.mark.parametrize(
    ("changes", "message"), [({"attn_cfg": {"num_heads": 4}}, "causal=False"), ({"rms_norm": False}, "LayerNorm")]
)
def test_a_state_spaces_setting_that_it_does_not_run_is_refused(changes, message):
    values = vars(state_spaces("mlps").config) | changes
    with pytest.raises(ValueError, match=message):
        Decoder(MambaLMHeadModel(MambaConfig(**values)))
