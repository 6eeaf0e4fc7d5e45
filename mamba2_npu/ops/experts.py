"""Routed experts: the choice of them, and their MLPs."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ..backends import checked_name, load, portable
from ..backends.packing import COLUMN_BLOCK, GROUP, PANEL, ROW_BLOCK, encoding_of, is_in_columns, is_in_panels
from ..backends.portable.experts import Stack, inner_width
from ..backends.precision import state_dtype
from . import quantized_linear
from .activation import activate, activation_number
from .checks import check_positive, check_tensor
from .dispatch import Combine, Dispatch
from .library import (
    Context,
    Gradients,
    define_inference_kernel,
    is_backward_differentiated,
    needs_gradients,
    runs_eagerly,
)
from .linear import autocast_dtype, linear
from .low_rank import Origin, with_low_rank

# Up to this many, a device copies each token's experts, which a graph can hold, rather than tell the host of them.
_FEW_TOKENS = 16
_Options = tuple[int, bool, int, int]
_WORDS = (torch.int32, torch.uint8, torch.bfloat16, torch.float16)
_SCALES = (torch.float16, torch.bfloat16, torch.float32, torch.uint8)


class ExpertWeights(Stack):
    """One projection of all experts, with the fields of `Stack`."""

    __slots__ = ()

    @property
    def in_features(self) -> int:
        return inner_width(self.weight, self.scales, self.encoding)

    def _check_packed(
        self, name: str, scales: Tensor, count: int, outputs: int, inputs: int, device: torch.device
    ) -> None:
        check_tensor(f"{name}.scales", scales, (count, "panels", "groups", "panel"), _SCALES, device)
        check_tensor(name, self.weight, (count, "panels", "words", "panel"), _WORDS, device)
        in_int4, words = inputs // 8, self.weight.shape[2]
        if not self.encoding and is_in_panels(scales) and words not in (in_int4, 2 * in_int4):
            raise ValueError(f"{name} has {words} words a row; expected {in_int4} in int4 or {2 * in_int4} in int8")
        encoding = encoding_of(self.weight, scales, self.encoding)
        (words, word_dtype), (groups, scale_dtype) = encoding.words(inputs), encoding.lines(inputs)
        shapes = [(-(-outputs // PANEL), length, PANEL) for length in (words, groups)]
        scale_dtypes = [scale_dtype]
        if device.type == "npu" and not is_in_panels(scales):
            scale_dtypes += [torch.float16, torch.bfloat16]
            if is_in_columns(scales):
                width = outputs + -outputs % COLUMN_BLOCK
                groups = scales.shape[2] if scales.shape[2] and inputs // GROUP % scales.shape[2] == 0 else groups
                shapes = [(1, inputs, width * encoding.bits // 32), (2 if encoding.offsets else 1, groups, width)]
            elif scales.shape[2] == 1 and encoding.bits == 8:
                shapes = [(outputs + -outputs % ROW_BLOCK, length, 1) for length in (words, 1)]
            else:
                shapes = [(outputs, length, 1) for length in (words, inputs // GROUP)]
        check_tensor(f"{name}.scales", scales, (count, *shapes[1]), tuple(dict.fromkeys(scale_dtypes)))
        check_tensor(name, self.weight, (count, *shapes[0]), (word_dtype,))

    def check(self, name: str, count: int, outputs: int, inputs: int, x: Tensor) -> None:
        if self.scales is None:
            check_tensor(name, self.weight, (count, outputs, inputs), (x.dtype,), x.device)
        else:
            if inputs % GROUP:
                raise ValueError(f"{name} is quantised and has {inputs} inputs; expected a multiple of {GROUP}")
            self._check_packed(name, self.scales, count, outputs, inputs, x.device)
        if self.lora_down is not None or self.lora_up is not None or self.lora_owners is not None:
            check_tensor(f"{name}.lora_down", self.lora_down, (count, "rank", inputs), device=x.device)
            assert self.lora_down is not None
            rank, dtype = self.lora_down.shape[1], self.lora_down.dtype
            check_positive(rank=rank)
            check_tensor(f"{name}.lora_up", self.lora_up, (count, rank, outputs), (dtype,), x.device)
            if self.lora_owners is not None:
                check_tensor(f"{name}.lora_owners", self.lora_owners, (rank,), (torch.int32,), x.device)

    def under_autocast(self) -> "ExpertWeights":
        """With the adapter in the dtype that it is multiplied in."""
        down, up = (None if each is None else each.to(autocast_dtype(each)) for each in (self.lora_down, self.lora_up))
        return self._replace(lora_down=down, lora_up=up)

    def apart(self) -> list["ExpertWeights"]:
        """Each expert's own. The backward of indexing would fill a whole stack of zeros for each."""
        stacks = ([None] * len(self.weight) if stack is None else stack.unbind() for stack in self[:4])
        return [ExpertWeights(*(*parts, *self[4:])) for parts in zip(*stacks, strict=True)]  # type: ignore[arg-type]

    def project(
        self, x: Tensor, adapter_ids: Tensor | None, outputs: int, backend: str, origin: Origin | None = None
    ) -> Tensor:
        """[R, I] -> [R, O], through one expert's."""

        def base(rows: Tensor) -> Tensor:
            if self.scales is None:
                return linear(rows, self.weight, backend=backend)
            return quantized_linear.differentiable(
                rows, self.weight, self.scales, None, outputs, self.encoding, backend
            )

        if self.lora_down is None or self.lora_up is None:
            return base(x)
        if self.lora_owners is None and runs_eagerly():
            return with_low_rank(base, x, self.lora_down, self.lora_up.T, 1, origin)
        return portable.lora(x, self.lora_down, self.lora_up, base(x), adapter_ids, self.lora_owners)


def _one_expert_at_a_time(
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    up: ExpertWeights,
    down: ExpertWeights,
    kind: int,
    gated: bool,
    adapter_ids: Tensor | None,
    backend: str,
) -> Tensor:
    """It waits for the device once, to learn each expert's tokens."""
    flat = ids.flatten().cpu().long()
    if len(flat) and not 0 <= int(flat.min()) <= int(flat.max()) < len(up.weight):
        raise ValueError("an expert's number is out of range")
    order, inner, top_k = flat.argsort(stable=True), down.in_features, ids.shape[1]
    counts = flat.bincount(minlength=len(up.weight)).tolist()
    used = [expert for expert, count in enumerate(counts) if count] or [0]
    sizes, (pairs, owners) = [counts[expert] for expert in used], torch.stack([order, order // top_k]).to(x.device)
    tokens, outputs, ups, downs = owners.split(sizes), list[Tensor](), up.apart(), down.apart()
    inputs = Dispatch.apply(tokens, x.to(autocast_dtype(x))), weights.reshape(-1, 1).index_select(0, pairs).split(sizes)
    for expert, own, rows, shares in zip(used, tokens, *inputs, strict=True):
        adapters = None if adapter_ids is None else adapter_ids.index_select(0, own)
        origin = Origin(lambda every, own: every.index_select(0, own), (x, own))
        hidden = ups[expert].project(rows, adapters, 2 * inner if gated else inner, backend, origin)
        gate, value = hidden.chunk(2, dim=1) if gated else (hidden, None)
        # The shares go in here, where a backward has less to keep than after the second projection.
        hidden = (activate(gate, value, kind, 1.0, backend) * shares).to(hidden.dtype)
        outputs.append(downs[expert].project(hidden, adapters, x.shape[1], backend))
    return Combine.apply(tokens, len(x), *outputs).to(x.dtype)


class _Grouped(torch.autograd.Function):
    """On an NPU, all experts at once. It keeps its inputs, and the first projection's result.

    options: the activation's kind, `gated`, and the stacks' encodings. tensors: x, weights, and four for each stack.
    """

    @staticmethod
    def forward(ctx: Context[_Options], ids: Tensor, options: _Options, *tensors: Tensor) -> Tensor:
        x, weights, *rest = _grouped_arguments(tensors, options)
        with torch.autocast("npu", enabled=False):
            y, kept = load("ascend").experts_fwd(x, weights, ids, *rest, None)
        ctx.save_for_backward(ids, *tensors, *kept)
        ctx.options = options
        return y

    @staticmethod
    def backward(ctx: Context[_Options], dy: Tensor) -> Gradients:
        (ids, *saved), needs = ctx.saved_tensors, ctx.needs_input_grad[2:]
        tensors, kept = saved[: len(needs)], saved[len(needs) :]
        if not is_backward_differentiated():
            with torch.autocast("npu", enabled=False):
                return (
                    None,
                    None,
                    *load("ascend").experts_bwd(dy, *_grouped_arguments(tensors, ctx.options), kept, needs),
                )
        # Through views, since the weights come from x, whose gradient must not take that path here as well.
        tensors = [each.view_as(each) if needed else each for each, needed in zip(tensors, needs, strict=True)]
        x, weights, up, down, kind, gated = _grouped_arguments(tensors, ctx.options)
        up, down = (
            each._replace(weight=each.weight.to(x.dtype)) if each.scales is None else each for each in (up, down)
        )
        y = _one_expert_at_a_time(x, weights, ids, up, down, kind, gated, None, "auto")
        found = iter(torch.autograd.grad(y, list(compress(tensors, needs)), dy, create_graph=True))
        return None, None, *(next(found) if needed else None for needed in needs)


def _grouped_arguments(
    tensors: Sequence[Tensor], options: _Options
) -> tuple[Tensor, Tensor, ExpertWeights, ExpertWeights, int, bool]:
    kind, gated, up_encoding, down_encoding = options
    up, down = (
        ExpertWeights._make((*tensors[2:6], up_encoding, None)),
        ExpertWeights._make((*tensors[6:], down_encoding, None)),
    )
    return tensors[0], tensors[1], up, down, kind, gated


def _with_gradients(
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    up: ExpertWeights,
    down: ExpertWeights,
    kind: int,
    gated: bool,
    adapter_ids: Tensor | None,
    backend: str,
) -> Tensor:
    if x.device.type == "npu" and backend in ("auto", "ascend") and len(x) and runs_eagerly():
        rows, first, second = x.to(autocast_dtype(x)), up.under_autocast(), down.under_autocast()
        if load("ascend").trains_experts(rows, weights, ids, first, second):
            options = kind, gated, up.encoding, down.encoding
            return _Grouped.apply(ids, options, rows, weights, *first[:4], *second[:4]).to(x.dtype)
    return _one_expert_at_a_time(x, weights, ids, up, down, kind, gated, adapter_ids, backend)


def _composed(x: Tensor, weights: Tensor, ids: Tensor, *rest: Any) -> Tensor:
    if not x.is_cpu and 0 < len(x) <= _FEW_TOKENS:
        return portable.experts(x, weights, ids, *rest[:-1])
    return _one_expert_at_a_time(x, weights, ids, ExpertWeights(*rest[:6]), ExpertWeights(*rest[6:12]), *rest[12:])


_WEIGHTS = (
    "Tensor {0}, Tensor? {0}_scales, Tensor? {0}_lora_down, Tensor? {0}_lora_up, int {0}_encoding, "
    "Tensor? {0}_lora_owners"
)
_experts = define_inference_kernel(
    "experts",
    f"Tensor x, Tensor weights, Tensor ids, {_WEIGHTS.format('up')}, {_WEIGHTS.format('down')}, int kind, bool gated, "
    "Tensor? adapter_ids",
    "Tensor",
    _composed,
)
_route = define_inference_kernel(
    "route",
    "Tensor x, Tensor weight, Tensor? bias, int top_k, bool sigmoid, bool normalize, float scale, int groups, "
    "int top_groups",
    "(Tensor, Tensor)",
)


def route(
    x: Tensor,
    weight: Tensor,
    top_k: int,
    *,
    sigmoid: bool = False,
    bias: Tensor | None = None,
    normalize: bool = True,
    scale: float = 1.0,
    groups: int = 1,
    top_groups: int = 1,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Each token's `top_k` experts, by the fp32 logits x @ weight.T. x: [T, d]. weight: [E, d]. It has no gradient.

    sigmoid: an expert's weight is the sigmoid of its logit, not its share of the softmax.
    bias: [E]; it steers only the choice, added to the sigmoids or else to the logits.
    normalize: the chosen weights are divided by their sum. They are then multiplied by `scale`.
    groups, top_groups: the choice is among the groups of consecutive experts whose best two add up to the most.

    Returns the weights, fp32 [T, top_k], and the experts' numbers, int32 [T, top_k].
    """
    check_tensor("x", x, ("tokens", "channels"))
    check_tensor("weight", weight, ("experts", x.shape[1]), device=x.device)
    count = weight.shape[0]
    check_positive(channels=x.shape[1], top_k=top_k, groups=groups, top_groups=top_groups)
    if bias is not None:
        check_tensor("bias", bias, (count,), device=x.device)
    if count % groups or top_groups > groups or (top_groups < groups and count < 2 * groups):
        raise ValueError(
            f"top_groups is {top_groups} of {groups} groups; expected at most that many, with the {count} experts in "
            "equal groups of two or more"
        )
    if top_k > count // groups * top_groups:
        raise ValueError(
            f"top_k is {top_k}; expected at most the {count // groups * top_groups} experts to choose from"
        )
    return _route(x, weight, bias, top_k, sigmoid, normalize, scale, groups, top_groups, checked_name(backend))


def experts(
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    up: Tensor | ExpertWeights,
    down: Tensor | ExpertWeights,
    *,
    activation: str = "silu",
    gated: bool = True,
    adapter_ids: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """The weighted sum of each token's experts' MLPs.

    x: [T, d]. weights and ids: [T, top_k], as `route` gives them. down: [E, d, F].
    up: [E, 2 * F, d], the gate and then the value; or [E, F, d] if not `gated`.
    activation: a kind of `ops.activation`. adapter_ids: int32 [T], for weights with `lora_owners`, as in `lora`.

    Returns y [T, d]. Only a CPU checks the values of `ids`. On a device without kernels for this op, they go to the
    host when gradients are needed, and for more than 16 tokens.
    """
    check_tensor("x", x, ("tokens", "channels"))
    check_tensor("ids", ids, (x.shape[0], "top_k"), (torch.int32,), x.device)
    check_tensor("weights", weights, ids.shape, (state_dtype(x),), x.device)
    up, down = (each if isinstance(each, ExpertWeights) else ExpertWeights(each) for each in (up, down))
    if down.scales is None:
        check_tensor("down", down.weight, ("experts", x.shape[1], "intermediate_size"))
    else:
        check_tensor("down.scales", down.scales, ("experts", "panels", "groups", "panel"), _SCALES)
        check_tensor("down", down.weight, ("experts", "panels", "words", "panel"), _WORDS)
    count, inner = down.weight.shape[0], down.in_features
    check_positive(channels=x.shape[1], top_k=ids.shape[1], experts=count, intermediate_size=inner)
    up.check("up", count, 2 * inner if gated else inner, x.shape[1], x)
    down.check("down", count, x.shape[1], inner, x)
    if up.lora_owners is None and down.lora_owners is None:
        adapter_ids = None  # no adapter is there to choose
    else:
        check_tensor("adapter_ids", adapter_ids, (x.shape[0],), (torch.int32,), x.device)
    options = activation_number(activation), gated, adapter_ids, checked_name(backend)
    if needs_gradients((x, weights, *up, *down)):
        return _with_gradients(x, weights, ids, up, down, *options)
    return _experts(x, weights, ids, *up, *down, *options)
