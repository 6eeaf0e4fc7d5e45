"""mamba_ssm's language model: Mamba layers, with attention and MLP layers where its config asks for them."""

import math
import os
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from ..backends import checked_name
from ..nn.layers import HasBackend, Projection
from ..nn.layout import SeqLayout, positions_in_documents
from ..ops.checks import INTEGERS, check_positive, check_tensor, check_values
from ..upstream import keeps_initial_values
from . import checkpoints
from .attention import MHA
from .cache import token_positions
from .generation import GenerationMixin
from .layers import Block, GatedMLP, residual_norm
from .mamba1 import Mamba
from .mamba2 import Mamba2
from .mamba3 import Mamba3
from .norms import RMSNorm

_MIXERS: dict[str, type[nn.Module]] = {"Mamba1": Mamba, "Mamba2": Mamba2, "Mamba3": Mamba3}


@dataclass
class MambaConfig:
    """ssm_cfg holds the mixer's arguments, and as "layer" its kind, by default "Mamba1". attn_cfg holds `MHA`'s."""

    d_model: int = 2560
    d_intermediate: int = 0
    n_layer: int = 64
    vocab_size: int = 50277
    ssm_cfg: dict = field(default_factory=dict)
    attn_layer_idx: list = field(default_factory=list)
    attn_cfg: dict = field(default_factory=dict)
    rms_norm: bool = True
    residual_in_fp32: bool = True
    fused_add_norm: bool = True
    pad_vocab_size_multiple: int = 8
    tie_embeddings: bool = True


class CausalLMOutput(NamedTuple):
    logits: Tensor


def create_block(
    d_model: int,
    d_intermediate: int = 0,
    ssm_cfg: dict | None = None,
    attn_layer_idx: list | None = None,
    attn_cfg: dict | None = None,
    norm_epsilon: float = 1e-5,
    rms_norm: bool = False,
    residual_in_fp32: bool = False,
    fused_add_norm: bool = False,
    layer_idx: int | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
) -> Block:
    """A block that mixes by attention if `layer_idx` is in `attn_layer_idx`, with an MLP if `d_intermediate` > 0."""
    factory: dict[str, Any] = {"device": device, "dtype": dtype}
    mixer: type[nn.Module]
    if layer_idx in (attn_layer_idx or ()):
        mixer, options = MHA, dict(attn_cfg or {})
    else:
        options = dict(ssm_cfg or {})
        kind = options.pop("layer", "Mamba1")
        if kind not in _MIXERS:
            raise ValueError(f"ssm_cfg['layer'] is {kind!r}; expected one of {', '.join(_MIXERS)}")
        mixer = _MIXERS[kind]
    block = Block(
        d_model,
        partial(mixer, layer_idx=layer_idx, **options, **factory),
        partial(GatedMLP, hidden_features=d_intermediate, **factory) if d_intermediate else nn.Identity,
        partial(RMSNorm if rms_norm else nn.LayerNorm, eps=norm_epsilon, **factory),
        fused_add_norm,
        residual_in_fp32,
    )
    block.layer_idx = layer_idx  # type: ignore[assignment]
    return block


@torch.no_grad()
def _init_weights(
    module: nn.Module,
    n_layer: int,
    initializer_range: float = 0.02,
    rescale_prenorm_residual: bool = True,
    n_residuals_per_layer: int = 1,
) -> None:
    """For `model.apply`. Projections into the residual stream shrink with depth, so that its size does not grow."""
    if isinstance(module, nn.Embedding):
        module.weight.normal_(std=initializer_range)
    if isinstance(module, nn.Linear) and module.bias is not None and not keeps_initial_values(module.bias):
        module.bias.zero_()
    for name, child in module.named_children():
        if rescale_prenorm_residual and name in ("out_proj", "fc2") and isinstance(child, nn.Linear):
            bound = 1 / math.sqrt(child.in_features * n_residuals_per_layer * n_layer)
            child.weight.uniform_(-bound, bound)


class MixerModel(nn.Module):
    """The embedding, the blocks and the last norm."""

    def __init__(
        self,
        d_model: int,
        n_layer: int,
        d_intermediate: int = 0,
        vocab_size: int = 0,
        ssm_cfg: dict | None = None,
        attn_layer_idx: list | None = None,
        attn_cfg: dict | None = None,
        norm_epsilon: float = 1e-5,
        rms_norm: bool = False,
        initializer_cfg: dict | None = None,
        fused_add_norm: bool = False,
        residual_in_fp32: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_positive(vocab_size=vocab_size)  # it has a default only because 1.x passes no d_intermediate
        self.fused_add_norm, self.residual_in_fp32 = fused_add_norm, residual_in_fp32
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        mixers = (d_model, d_intermediate, ssm_cfg, attn_layer_idx, attn_cfg)
        norms = (norm_epsilon, rms_norm, residual_in_fp32, fused_add_norm)
        self.embedding = nn.Embedding(vocab_size, d_model, **factory)
        self.layers: Any = nn.ModuleList(create_block(*mixers, *norms, i, **factory) for i in range(n_layer))
        self.norm_f = (RMSNorm if rms_norm else nn.LayerNorm)(d_model, eps=norm_epsilon, **factory)
        residuals = 2 if d_intermediate else 1
        self.apply(partial(_init_weights, n_layer=n_layer, n_residuals_per_layer=residuals, **initializer_cfg or {}))

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **kwargs: Any
    ) -> dict[int, Any]:
        caches = (block.allocate_inference_cache(batch_size, max_seqlen, dtype, **kwargs) for block in self.layers)
        return dict(enumerate(caches))

    def forward(self, input_ids: Tensor, inference_params: Any = None, **mixer_kwargs: Any) -> Tensor:
        """input_ids [B, T] -> [B, T, d_model]"""
        x, residual = self.embedding(input_ids), None
        for block in self.layers:
            x, residual = block(x, residual, inference_params=inference_params, **mixer_kwargs)
        return residual_norm(self.norm_f, x, residual, self.fused_add_norm, self.residual_in_fp32)[0]


class MambaLMHeadModel(HasBackend, GenerationMixin):
    """`MixerModel` and a head, over a vocabulary that is rounded up to `config.pad_vocab_size_multiple`."""

    def __init__(
        self,
        config: MambaConfig,
        initializer_cfg: dict | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.config, self.backend = config, checked_name(None)
        rows = config.vocab_size + -config.vocab_size % config.pad_vocab_size_multiple
        self.backbone = MixerModel(
            *(config.d_model, config.n_layer, config.d_intermediate, rows),
            *(config.ssm_cfg, config.attn_layer_idx, config.attn_cfg),
            rms_norm=config.rms_norm,
            initializer_cfg=initializer_cfg,
            fused_add_norm=config.fused_add_norm,
            residual_in_fp32=config.residual_in_fp32,
            device=device,
            dtype=dtype,
        )
        self.lm_head = nn.Linear(config.d_model, rows, False, device, dtype)
        # Upstream initialises twice, so its models count one residual per layer even when they have MLPs.
        self.apply(partial(_init_weights, n_layer=config.n_layer, **initializer_cfg or {}))
        self.tie_weights()

    def tie_weights(self) -> None:
        if self.config.tie_embeddings:
            self.lm_head.weight = self.backbone.embedding.weight

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **kwargs: Any
    ) -> dict[int, Any]:
        """Each layer's cache, for `InferenceParams.key_value_memory_dict`."""
        return self.backbone.allocate_inference_cache(batch_size, max_seqlen, dtype, **kwargs)

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor | None = None,
        inference_params: Any = None,
        num_last_tokens: int = 0,
        **mixer_kwargs: Any,
    ) -> CausalLMOutput:
        """input_ids [B, T] -> logits [B, T, V], or only the `num_last_tokens` last if that is above 0.

        position_ids: [B, T] or [1, T]. Positions follow from `inference_params`, so any others are refused.
        """
        check_tensor("input_ids", input_ids, ("batch", "length"), INTEGERS)
        if position_ids is not None:
            check_tensor("position_ids", position_ids, ("batch", input_ids.shape[1]), INTEGERS, input_ids.device)
            given, implied = torch.broadcast_tensors(position_ids, token_positions(inference_params, input_ids))
            valid = given == implied
            if (seq_idx := mixer_kwargs.get("seq_idx")) is not None:  # each packed document may count from 0
                starts = SeqLayout.of(input_ids, seq_idx=seq_idx).starts
                valid = valid if starts is None else valid | (given == positions_in_documents(starts)) | (seq_idx < 0)
            check_values("position_ids", given, valid, "positions that count on from seqlen_offset, or None")
        x = self.backbone(input_ids, inference_params=inference_params, **mixer_kwargs)
        x = x[:, -num_last_tokens:] if num_last_tokens > 0 else x
        return CausalLMOutput(Projection(self.lm_head, self.backend)(x))

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name: str | os.PathLike,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **kwargs: Any,
    ) -> Self:
        """Open a checkpoint in the state-spaces layout, from a folder or the hub."""
        revision = checkpoints.pinned_revision(pretrained_model_name)
        values = checkpoints.load_config_hf(pretrained_model_name, revision=revision)
        if unknown := sorted(values.keys() - {each.name for each in fields(MambaConfig)}):
            raise ValueError(
                f"the config of {pretrained_model_name} has the unknown keys {', '.join(unknown[:5])}; expected the "
                "state-spaces layout. mamba2_npu.load_model opens the other layouts"
            )
        model = cls(MambaConfig(**values), device=device, dtype=dtype, **kwargs)
        checkpoints.load_weights(model, pretrained_model_name, revision)
        return model

    def save_pretrained(self, save_directory: str | os.PathLike) -> None:
        """Write config.json and pytorch_model.bin, as upstream reads them."""
        checkpoints.save(self, vars(self.config), save_directory)
