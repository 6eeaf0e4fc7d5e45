"""The class that a converted language model takes on: a loss that knows padding and documents, and a safe cache."""

import inspect
from functools import wraps

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_utils import slice_logits_to_keep
from transformers.utils import ModelOutput

from ...decoder.reader import Checked
from ...nn.layers import Projection
from ...nn.layout import SeqLayout
from ...nn.parallel import all_gather
from ...ops.library import runs_eagerly
from ...ops.low_rank import Origin
from ..cache import pop_cache, restored_on_failure
from ..model.loss import IGNORED, causal_lm_loss, next_token_targets
from ..seen_tokens import can_note, extended
from ..stock_cache import is_recording, seen_by, set_seen
from ..top_p import SamplesQuickly
from .documents import layout_of
from .generation import Arguments, cache_in, call_of, generate, prepare_inputs
from .modules import Converted, stock_class
from .split import balance_loss


def _logits_scale(model: Checked) -> float:
    return getattr(model.base_model, "lm_head_multiplier", 1) / getattr(model.config, "logits_scaling", 1)


def _note_tokens(ids: object, outputs: object) -> None:
    """Have the cache remember the ids [B, T] of a call. `generate` does that once, for all its calls."""
    if isinstance(ids, Tensor) and (cache := cache_in(outputs)) is not None and can_note(ids):
        position = int(cache.get_seq_length()) - ids.shape[1]
        set_seen(cache, extended(seen_by(cache), ids, position, is_recording(cache)))


def _z_loss(logits: Tensor, layout: SeqLayout, group: dist.ProcessGroup | None) -> Tensor:
    """Bamba's: the mean square of the logits' logsumexp, over the real tokens."""
    squares = logits.logsumexp(-1).float().square()
    real = torch.ones_like(squares) if layout.padding is None else layout.padding.real.to(squares)
    sums = torch.stack([(squares * real).sum(), real.sum()])
    total, count = sums if group is None else all_gather(sums, group).sum(0)
    return total / count.clamp(min=1)


class _Head(Projection):
    """On a CPU, torch's GEMM would take several times as long over a 16-bit head."""

    @property
    def weight(self) -> Tensor:
        return self.module.weight

    def __call__(self, x: Tensor, origin: Origin | None = None) -> Tensor:
        return super().__call__(x, origin) if x.is_cpu and runs_eagerly() else self.module(x)


class _HeadBeforeLoss(_Head):
    """It keeps its input for the loss, and gives only the logits that are `kept`: none for None."""

    def __init__(self, module: nn.Module, backend: str, kept: int | Tensor | None) -> None:
        super().__init__(module, backend)
        self.kept = kept

    def __call__(self, x: Tensor, origin: Origin | None = None) -> Tensor:
        self.hidden = x
        return x[:, :0] if self.kept is None else super().__call__(slice_logits_to_keep(x, self.kept))


class _WithHead:
    """The model as its own forward sees it."""

    def __init__(self, model: Checked, head: _Head) -> None:
        self._model, self.lm_head = model, head

    def __getattr__(self, name: str) -> object:
        return getattr(self._model, name)


class ConvertedLanguageModel(SamplesQuickly, Converted):
    context_group: dist.ProcessGroup | None = None  # set by `context_parallel`

    def __new__(cls, *args: object, **kwargs: object) -> "ConvertedLanguageModel":
        """`type(model)(config)` and its `from_pretrained` give transformers' own model, which nothing has converted."""
        stock = stock_class(cls)
        return stock(*args, **kwargs) if args or kwargs else super().__new__(cls)

    def __init_subclass__(cls) -> None:
        """`generate`, `Trainer` and PEFT read the arguments from these two methods' signatures."""
        super().__init_subclass__()
        if ConvertedLanguageModel not in cls.__bases__:
            return
        stock: Checked = stock_class(cls)
        names = list(inspect.signature(stock.forward).parameters)[1:]

        @wraps(stock.forward)
        def forward(self: ConvertedLanguageModel, *args: object, **kwargs: object) -> object:
            inputs = dict(zip(names, args, strict=False)) | kwargs
            if torch.compiler.is_compiling():
                return self._forward(inputs)
            if (call := call_of(self)) is not None:
                return call.forward(inputs, self._forward)
            with restored_on_failure(pop_cache(None, dict(inputs))):
                outputs = self._forward(inputs)
                _note_tokens(inputs.get("input_ids"), outputs)
                return outputs

        @wraps(stock.prepare_inputs_for_generation)
        def prepare(self: ConvertedLanguageModel, *args: object, **kwargs: Checked) -> Arguments:
            return prepare_inputs(self, stock.prepare_inputs_for_generation, *args, **kwargs)

        cls.forward, cls.prepare_inputs_for_generation = forward, prepare  # type: ignore[attr-defined]

    def _stock_forward(self: Checked, head: _Head | None = None, /, **inputs: object) -> Checked:
        stock: Checked = stock_class(type(self))
        return stock.forward(_WithHead(self, head or _Head(self.lm_head, self.backend)), **inputs)

    def _forward(self: Checked, inputs: Arguments) -> object:
        stock, last = self._stock_forward, inputs.pop("last_real", None)
        if last is not None:
            positions, choice = last.unique(return_inverse=True)
            outputs = stock(**inputs | {"logits_to_keep": positions})
            outputs["logits"] = outputs.logits.take_along_dim(choice[..., None].to(outputs.logits.device), dim=1)
            return outputs
        skips_logits = inputs.pop("skip_logits", False)
        has_labels = inputs.get("labels") is not None or inputs.get("shift_labels") is not None
        has_our_loss = has_labels and self.loss_function is ForCausalLMLoss
        group, mask = self.context_group, inputs.get("attention_mask")
        if has_labels and not has_our_loss and group is not None:
            raise ValueError("under context_parallel, a loss_function of your own would see one slice; give no labels")
        if not (has_our_loss or skips_logits) and group is None:
            return stock(**inputs)
        is_dict = self.config.return_dict if inputs.get("return_dict") is None else inputs["return_dict"]
        inputs["return_dict"] = True
        if has_our_loss:
            outputs = self._with_loss(inputs, skips_logits)
        else:  # a loss_function of the user's gets all the logits
            outputs = stock(**inputs | ({"logits_to_keep": 1} if skips_logits and not has_labels else {}))
            self._balance_over_ranks(outputs, mask)
        outputs = type(outputs)(**dict(outputs) | ({"logits": None} if skips_logits else {}))
        return outputs if is_dict else outputs.to_tuple()

    def _balance_over_ranks(self: Checked, outputs: Checked, mask: Tensor | None) -> None:
        if self.context_group is not None and outputs.get("aux_loss") is not None:
            outputs.aux_loss = balance_loss(outputs.router_logits, self.num_experts_per_tok, mask, self.context_group)

    def _with_loss(self: Checked, inputs: Arguments, skips_logits: bool) -> ModelOutput:
        x = inputs["inputs_embeds"] if inputs.get("input_ids") is None else inputs["input_ids"]
        group = self.context_group
        layout, mask = layout_of(x, inputs, group)
        inputs["seq_layout"] = layout
        labels, shifted = inputs.pop("labels", None), inputs.pop("shift_labels", None)
        targets = next_token_targets(x, layout, labels, shifted, inputs.pop("ignore_index", IGNORED), group)
        count, kept = inputs.pop("num_items_in_batch", None), inputs.get("logits_to_keep", 0)
        z_weight = getattr(self, "z_loss_coefficient", 0)  # Bamba's, which is over all the logits
        if z_weight > 0 or (not skips_logits and isinstance(kept, int) and kept == 0):
            outputs = self._stock_forward(**inputs | {"logits_to_keep": 0})
            hidden = logits = outputs.logits
        else:
            before = _HeadBeforeLoss(self.lm_head, self.backend, None if skips_logits else kept)
            outputs = self._stock_forward(before, **inputs | {"logits_to_keep": 0})
            hidden, logits = before.hidden, None
        head = Projection(self.lm_head, self.backend)
        loss = causal_lm_loss(hidden, head, targets.to(hidden.device), logits, count, group, _logits_scale(self))
        # With a divisor the ranks' losses add up to the whole, so each takes a share of what is a mean over all.
        share = 1 if group is None or count is None else 1 / dist.get_world_size(group)
        self._balance_over_ranks(outputs, mask)
        if z_weight > 0:
            loss = loss + share * z_weight * _z_loss(outputs.logits, layout, group)
        if (balance := outputs.get("aux_loss")) is not None:
            loss = loss + share * self.router_aux_loss_coef * balance.to(loss.device)
        return type(outputs)(loss=loss, **outputs)

    def generate(self: Checked, *args: Checked, **kwargs: Checked) -> object:
        if self.context_group is not None:
            raise ValueError("generate cannot be used under context_parallel; load the weights into another model")
        return generate(self, super().generate, *args, **kwargs)  # type: ignore[misc]
