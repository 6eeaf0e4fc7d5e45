"""A model's inference, as one pass over a flat batch."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from ..ops.pointwise import concat, scaled_add
from . import families
from .batch import Batch
from .bypass import foreign_code, refusal
from .families import MTPHead, Stack
from .layers import Attention, Output, Step
from .mixed import MixedAdapters
from .models import DROP_IN, OURS, model_type
from .projections import Project
from .reader import Checked, Reader


def run_stack(stack: Stack, x: Tensor, batch: Batch, cache: Sequence[Mapping[str, Tensor]]) -> Tensor:
    """The embeddings x [T, d] -> the final hidden states [T, d], advancing the batch's slots and pages."""
    step, scale, residual = Step(batch, cache, x), stack.embedding_scale, None
    y: Output = x
    for block in stack.blocks:
        y, residual = block(y, scale, residual, step)
        scale = block.scale
    return stack.norm(y, residual, scale)[0]


def run_mtp_head(
    head: MTPHead,
    embed: Project,
    hidden: Tensor,
    batch: Batch,
    cache: Sequence[Mapping[str, Tensor]],
    only_pages: bool = False,
) -> Tensor:
    """hidden [T, d]: the final states at the batch's positions. Its tokens are those that follow each position.

    Returns the states [T, d] whose logits are for the token after those. They are also the `hidden` of a further draft.
    only_pages: no states are wanted, so the layers after the last attention are left out.
    """
    embeddings = head.enorm(embed(batch.token_ids, batch.adapter_ids))[0]
    both = concat(embeddings, head.hnorm(hidden)[0], backend=head.hnorm.backend)
    blocks = list(head.stack.blocks)
    while only_pages and blocks and not isinstance(blocks[-1].layer, Attention):
        blocks.pop()
    return run_stack(head.stack._replace(blocks=blocks), head.eh_proj(both, batch.adapter_ids), batch, cache)


class Decoder:
    """The language model as it is now. It holds the model's own weights, and sees no later change of its modules.

    specs: what its layers keep in a `Cache`. max_positions: the longest sequence, if the config sets a limit.
    calls_modules: some of the model's modules run themselves, which a graph would leave out.
    on_cpu_kernels: all its ops have the CPU's native kernels.
    mtp: `run_mtp_head` from `hidden` on, if it was given Nemotron's head. That has pages of its own among the specs.
    """

    @torch.no_grad()
    def __init__(
        self, language_model: nn.Module, adapters: MixedAdapters | None = None, mtp: nn.Module | None = None
    ) -> None:
        model: Checked = language_model
        kind = model_type(model)
        if problem := foreign_code(model):
            raise refusal("the model", f"has {problem}")
        backend = next((vars(each)["backend"] for each in model.modules() if "backend" in vars(each)), None)
        # The embeddings give the activations their dtype. Norms and adapters may have a wider one.
        embeddings = model.backbone.embedding if kind == DROP_IN else model.get_input_embeddings()
        weight = next(each for name, each in embeddings.named_parameters() if "weight" in name)
        self.device, self.dtype = weight.device, weight.dtype
        read = Reader(model, backend, self.device, self.dtype, adapters)
        if kind == OURS:
            self.stack = families.mamba2(read, read.enter(model.backbone, "Mamba2Model"))
        elif kind == DROP_IN:
            self.stack = families.state_spaces(read, model.backbone)
        else:
            self.stack = families.hybrid(read, model.base_model, kind)
        self._embed, self._head = read.projection(embeddings), read.projection(model.lm_head, is_head=True)
        self.mtp = None if mtp is None else partial(run_mtp_head, families.mtp_head(read, mtp), self._embed)
        self.backend, self.specs, self.hidden_size = read.backend, read.specs, len(self.stack.norm.weight)
        self.calls_modules, self.on_cpu_kernels = read.calls_modules, read.on_cpu_kernels
        has_attention = any(spec.per_page for spec in self.specs)
        self.max_positions = getattr(model.config, "max_position_embeddings", None) if has_attention else None

    def __call__(self, batch: Batch, cache: Sequence[Mapping[str, Tensor]]) -> Tensor:
        """The final hidden states [T, d]."""
        return run_stack(self.stack, self._embed(batch.token_ids, batch.adapter_ids), batch, cache)

    def logits(self, hidden: Tensor, adapter_ids: Tensor | None = None) -> Tensor:
        """[R, d] -> [R, V]. With mixed adapters, each row's id is needed."""
        return scaled_add(self._head(hidden, adapter_ids), self.stack.logit_scale, backend=self.backend)
