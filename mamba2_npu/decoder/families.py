"""Each family's layers, as the decoder's blocks."""

from collections.abc import Callable
from dataclasses import fields
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from transformers import PreTrainedConfig

from .. import ops
from ..families import FAMILIES, Family
from .bypass import CannotBypass, refusal
from .layers import MHA, MLP, Attention, Block, BlockLayer, Layer, MoE, Norm, Rope, SharedBlock, SideBySide
from .projections import Project, Sum
from .reader import Checked, Reader

# Keys that transformers reads from any model's config, with the values that leave attention as it is.
_FULL_ATTENTION: dict[str, tuple[object, ...]] = {
    "sliding_window": (None,),
    "attention_chunk_size": (None,),
    "is_causal": (None, True),
}


class Stack(NamedTuple):
    """All between the embeddings and the head, with the multipliers of those two."""

    blocks: list[Block]
    norm: Norm
    embedding_scale: float = 1.0
    logit_scale: float = 1.0


class MTPHead(NamedTuple):
    """Nemotron's head for multi-token prediction. eh_proj joins the normed embeddings and hidden states."""

    enorm: Norm
    hnorm: Norm
    eh_proj: Project
    stack: Stack


def check_config(config: Checked, family: Family) -> None:
    """Refuse a setting that the decoder does not obey, such as one that a later transformers has added."""
    known = {*family.settings.split(), *(field.name for field in fields(PreTrainedConfig))}
    unknown = {field.name: (field.default,) for field in fields(config) if field.name not in known}
    for key, allowed in (unknown | _FULL_ATTENTION | family.only).items():
        if (value := getattr(config, key, None)) not in allowed:
            raise CannotBypass(
                f"the config has {key}={value!r}; Engine runs only {' or '.join(map(repr, allowed))}. "
                "Use the model's generate"
            )


def mamba2(read: Reader, module: nn.Module) -> Stack:
    """Our own `Mamba2Model`, which is checked by the caller, since that may be its own forward."""
    backbone: Checked = module
    layers = [read.enter(layer, "Mamba2Layer") for layer in backbone.layers]
    if len(in_fp32 := {layer.residual_in_fp32 for layer in layers}) > 1:
        raise CannotBypass("the layers differ in residual_in_fp32; Engine needs one value. Use the model's generate")
    blocks = [
        Block(read.norm(layer.norm, "RMSNorm", any(in_fp32), round_input=True), read.block(layer.mixer, "Mamba2Mixer"))
        for layer in layers
    ]
    return Stack(blocks, read.norm(backbone.norm_f, "RMSNorm", any(in_fp32)))


def _mha(read: Reader, module: nn.Module) -> MHA:
    mha = read.enter(module, "MHA")
    if not mha.causal:
        raise CannotBypass(f"{read.name(mha)} has causal=False; Engine runs only causal attention")
    backend, rope = read.backend_of(mha), None
    if mha.rotary_emb_dim:
        rope = Rope(
            mha.inv_freq(read.device, torch.promote_types(read.dtype, torch.float32)), 1.0, mha.rotary_emb_interleaved
        )
    conv, conv_spec = read.conv(mha.conv1d, False, backend) if mha.d_conv else (None, None)
    sizes = [heads * mha.head_dim for heads in (mha.num_heads, mha.num_heads_kv, mha.num_heads_kv)]
    attend = read.attend(mha.num_heads, mha.num_heads_kv, mha.head_dim, mha.softmax_scale, rope, conv_spec)
    return MHA(
        read.projection(mha.in_proj, backend), sizes, conv, attend, read.projection(mha.out_proj, backend), backend
    )


def state_spaces(read: Reader, module: nn.Module) -> Stack:
    """The drop-in's `MixerModel`."""
    backbone, blocks = read.enter(module, "MixerModel"), []

    def norm(module: nn.Module, owner: Checked) -> Norm:
        if owner.residual_in_fp32 != backbone.residual_in_fp32:
            raise refusal(read.name(owner), "has a residual_in_fp32 of its own")
        return read.norm(module, "RMSNorm", owner.residual_in_fp32, round_input=not owner.fused_add_norm)

    for each in backbone.layers:
        layer = read.enter(each, "Block")
        mixer = _mha(read, layer.mixer) if type(layer.mixer).__name__ == "MHA" else read.block(layer.mixer, "Mamba2")
        blocks.append(Block(norm(layer.norm, layer), mixer))
        if layer.mlp is not None:
            mlp = read.enter(layer.mlp, "GatedMLP")
            kind = "silu" if mlp.activation is F.silu else read.activation(mlp.activation)
            backend = read.backend_of(mlp)
            up, down = read.projection(mlp.fc1, backend), read.projection(mlp.fc2, backend)
            blocks.append(Block(norm(layer.norm2, layer), MLP(up, down, kind, backend, gate_half=1)))
    return Stack(blocks, norm(backbone.norm_f, backbone))


def _attention(read: Reader, module: nn.Module, family: Family, rope: Rope | None) -> Attention:
    attention = read.enter(module, family.prefix + "Attention")
    if not attention.is_causal:
        raise refusal(read.name(attention), "has is_causal=False")
    scale = attention.scaling * vars(attention).get("key_multiplier", 1.0)
    config = attention.config
    attend = read.attend(config.num_attention_heads, config.num_key_value_heads, attention.head_dim, scale, rope)
    q, k, v, o = (read.projection(getattr(attention, f"{name}_proj")) for name in "qkvo")
    return Attention(q, k, v, attend, o)


def _gated_mlp(read: Reader, mlp: Checked, gate_scale: float = 1.0) -> MLP:
    gate, up, down = map(read.projection, (mlp.gate_proj, mlp.up_proj, mlp.down_proj))
    return MLP(up, down, read.activation(mlp.act_fn), read.backend, gate=gate, gate_scale=gate_scale)


def _bamba(read: Reader, model: Checked, family: Family) -> Stack:
    norm, rope, blocks = partial(read.norm, kind="BambaRMSNorm"), read.rope(model.rotary_emb, family), []
    for each in model.layers:
        layer = read.enter(each, "BambaDecoderLayer")
        is_mamba = layer.block_type == "linear_attention"
        mixer = read.mixer(layer.mamba, family) if is_mamba else _attention(read, layer.self_attn, family, rope)
        mlp = _gated_mlp(read, read.enter(layer.feed_forward, "BambaMLP"))
        blocks += [Block(norm(layer.input_layernorm), mixer), Block(norm(layer.pre_ff_layernorm), mlp)]
    return Stack(blocks, norm(model.final_layernorm))


def _falcon_h1(read: Reader, model: Checked, family: Family) -> Stack:
    norm, rope, blocks = partial(read.norm, kind="FalconH1RMSNorm"), read.rope(model.rotary_emb, family), []
    for each in model.layers:
        layer = read.enter(each, "FalconH1DecoderLayer")
        mixer, attention = read.mixer(layer.mamba, family), _attention(read, layer.self_attn, family, rope)
        scales = layer.attention_in_multiplier, layer.attn_out_multiplier
        both = SideBySide(mixer, layer.ssm_out_multiplier, attention, *scales, read.backend)
        mlp = read.enter(layer.feed_forward, "FalconH1MLP")
        blocks += [
            Block(norm(layer.input_layernorm), both),
            Block(norm(layer.pre_ff_layernorm), _gated_mlp(read, mlp, mlp.gate_multiplier), mlp.down_multiplier),
        ]
    return Stack(blocks, norm(model.final_layernorm), model.embedding_multiplier, model.lm_head_multiplier)


def _granite_experts(read: Reader, module: nn.Module, shared: Layer) -> MoE:
    moe = read.enter(module, "GraniteMoeHybridMoE")
    router, factors = read.with_factors(moe.router, "GraniteMoeHybridTopKRouter")
    route = read.router(router, factors, partial(ops.route, top_k=router.top_k, backend=read.backend))
    experts, factors = read.with_factors(moe.experts, "GraniteMoeHybridExperts")
    up, down = (read.expert_weights(experts, name, factors) for name in ("gate_up_proj", "down_proj"))
    return MoE(route, up, down, read.activation(experts.act_fn), True, shared, read.backend)


def _granite(read: Reader, model: Checked, family: Family) -> Stack:
    norm, rope, blocks = partial(read.norm, kind="GraniteMoeHybridRMSNorm"), read.rope(model.rotary_emb, family), []
    for each in model.layers:
        layer = read.enter(each, "GraniteMoeHybridDecoderLayer")
        mixer = (
            _attention(read, layer.self_attn, family, rope) if layer.mamba is None else read.mixer(layer.mamba, family)
        )
        shared = read.enter(layer.shared_mlp, "GraniteMoeHybridMLP")
        up, down = read.projection(shared.input_linear), read.projection(shared.output_linear)
        mlp = MLP(up, down, read.activation(shared.activation), read.backend, gate_half=0)
        feed = _granite_experts(read, layer.block_sparse_moe, mlp) if layer.has_experts else mlp
        blocks += [
            Block(norm(layer.input_layernorm), mixer, layer.residual_multiplier),
            Block(norm(layer.post_attention_layernorm), feed, layer.residual_multiplier),
        ]
    return Stack(blocks, norm(model.norm), model.embedding_multiplier, 1 / model.config.logits_scaling)


def _nemotron_mlp(read: Reader, module: nn.Module) -> MLP:
    mlp = read.enter(module, "NemotronHMLP")
    return MLP(read.projection(mlp.up_proj), read.projection(mlp.down_proj), read.activation(mlp.act_fn), read.backend)


def _nemotron_experts(read: Reader, module: nn.Module) -> MoE:
    moe = read.enter(module, "NemotronHMoE")
    router, factors = read.with_factors(moe.gate, "NemotronHTopkRouter")
    choose = partial(
        ops.route,
        top_k=router.top_k,
        sigmoid=True,
        bias=router.e_score_correction_bias,
        normalize=router.norm_topk_prob,
        scale=router.routed_scaling_factor,
        groups=router.num_group,
        top_groups=router.topk_group,
        backend=read.backend,
    )
    route = read.router(router, factors, choose)
    experts, factors = read.with_factors(moe.experts, "NemotronHExperts")
    up, down = (read.expert_weights(experts, name, factors) for name in ("up_proj", "down_proj"))
    layer = MoE(
        route, up, down, read.activation(experts.act_fn), False, _nemotron_mlp(read, moe.shared_experts), read.backend
    )
    if moe.config.moe_latent_size is None:
        read.enter(moe.fc1_latent_proj, "Identity")
        read.enter(moe.fc2_latent_proj, "Identity")
    else:
        layer.latent = read.projection(moe.fc1_latent_proj), read.projection(moe.fc2_latent_proj)
    return layer


def _nemotron_norm(read: Reader, module: nn.Module) -> Norm:
    config: Checked = read.model.config
    return read.norm(module, "NemotronHRMSNorm", config.residual_in_fp32, round_input=True)


def _nemotron_blocks(read: Reader, layers: nn.ModuleList, family: Family) -> list[Block]:
    kinds: dict[str, Callable[[nn.Module], BlockLayer]] = {
        "linear_attention": partial(read.mixer, family=family),
        "full_attention": partial(_attention, read, family=family, rope=None),
        "mlp": partial(_nemotron_mlp, read),
        "moe": partial(_nemotron_experts, read),
    }
    blocks = []
    for each in layers:
        layer = read.enter(each, "NemotronHBlock")
        if layer.block_type not in kinds:
            raise refusal(read.name(layer), f"is of the type {layer.block_type!r}")
        blocks.append(Block(_nemotron_norm(read, layer.norm), kinds[layer.block_type](layer.mixer)))
    return blocks


def _nemotron_h(read: Reader, model: Checked, family: Family) -> Stack:
    return Stack(_nemotron_blocks(read, model.layers, family), _nemotron_norm(read, model.norm_f))


def mtp_head(read: Reader, module: nn.Module) -> MTPHead:
    """What `hf.mtp.read_mtp_head` gives."""
    layers: Checked = module.layers
    first, norm = layers[0], partial(_nemotron_norm, read)
    stack = Stack(_nemotron_blocks(read, layers, FAMILIES["nemotron_h"]), norm(layers[-1].final_layernorm))
    return MTPHead(norm(first.enorm), norm(first.hnorm), read.projection(first.eh_proj), stack)


def _with_own_adapter(read: Reader, base: Project, adapter: nn.Module) -> Project:
    """Zamba2's shared blocks have a low-rank adapter for each layer that uses them."""
    first, second = map(read.projection, read.enter(adapter, "Sequential"))
    return Sum(base, first, second, read.backend)


def _zamba2(read: Reader, model: Checked, family: Family) -> Stack:
    norm, blocks = partial(read.norm, kind="Zamba2RMSNorm"), []
    rope = read.rope(model.rotary_emb if model.config.use_mem_rope else None, family)
    for index, each in enumerate(model.layers):
        layer = read.enter(each, "Zamba2MambaDecoderLayer", "Zamba2HybridLayer")
        if type(layer).__name__ == "Zamba2MambaDecoderLayer":
            blocks.append(Block(norm(layer.input_layernorm), read.mixer(layer.mamba, family)))
            continue
        shared = read.enter(layer.shared_transformer, "Zamba2AttentionDecoderLayer")
        attention, module = (
            _attention(read, shared.self_attn, family, rope),
            read.enter(shared.self_attn, "Zamba2Attention"),
        )
        for name in "qkv" if model.config.use_shared_attention_adapter else ():
            adapter = getattr(module, f"linear_{name}_adapter_list")[module.layer_dic[index]]
            setattr(attention, f"{name}_proj", _with_own_adapter(read, getattr(attention, f"{name}_proj"), adapter))
        mlp = read.enter(shared.feed_forward, "Zamba2MLP")
        up = _with_own_adapter(
            read, read.projection(mlp.gate_up_proj), mlp.gate_up_proj_adapter_list[mlp.layer_dic[index]]
        )
        inner = read.enter(layer.mamba_decoder, "Zamba2MambaDecoderLayer")
        blocks.append(
            SharedBlock(
                norm(inner.input_layernorm),
                read.mixer(inner.mamba, family),
                attention_norm=norm(shared.input_layernorm),
                attention=attention,
                mlp_norm=norm(shared.pre_ff_layernorm),
                mlp=MLP(up, read.projection(mlp.down_proj), read.activation(mlp.act_fn), read.backend, gate_half=0),
                linear=read.projection(layer.linear),
                backend=read.backend,
            )
        )
    return Stack(blocks, norm(model.final_layernorm))


def _stock_mamba2(read: Reader, model: Checked, family: Family) -> Stack:
    layers = [read.enter(each, "Mamba2Block") for each in model.layers]
    norm = partial(read.norm, kind="Mamba2RMSNorm", residual_in_fp32=model.config.residual_in_fp32)
    blocks = [Block(norm(layer.norm, round_input=True), read.mixer(layer.mixer, family)) for layer in layers]
    return Stack(blocks, norm(model.norm_f))


_HYBRIDS = {
    "mamba2": _stock_mamba2,
    "bamba": _bamba,
    "falcon_h1": _falcon_h1,
    "granitemoehybrid": _granite,
    "nemotron_h": _nemotron_h,
    "zamba2": _zamba2,
}


def hybrid(read: Reader, module: nn.Module, model_type: str) -> Stack:
    """The backbone of one of transformers' hybrids, or of its Mamba2."""
    family = FAMILIES[model_type]
    model = read.enter(module, family.prefix + "Model")
    check_config(model.config, family)
    return _HYBRIDS[model_type](read, model, family)
