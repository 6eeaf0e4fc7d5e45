"""A low-rank adapter's share of a projection."""

import torch
from torch import Tensor

from ..backends import checked_name
from .checks import check_positive, check_tensor
from .library import define_inference_kernel

_op = define_inference_kernel(
    "lora",
    "Tensor x, Tensor down, Tensor up, Tensor base, Tensor? adapter_ids, Tensor? owners, Tensor? gains",
    "Tensor",
)


def lora(
    x: Tensor,
    down: Tensor,
    up: Tensor,
    base: Tensor,
    *,
    adapter_ids: Tensor | None = None,
    owners: Tensor | None = None,
    gains: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """base + x @ down.T @ up, in the dtype of base. It has no gradient.

    x: [T, I]. down: [rank, I]. up: [rank, O], with any scaling in it. base: [T, O].
    adapter_ids, int32 [T], and owners, int32 [rank], mix several adapters: a token gets only the ranks of its id.
    gains: [ids, O]; a token's base is multiplied by the row of its id. Only a CPU checks that it has one.
    """
    check_tensor("x", x, ("tokens", "in_features"))
    check_tensor("down", down, ("rank", x.shape[1]), device=x.device)
    check_tensor("up", up, (down.shape[0], "out_features"), (down.dtype,), x.device)
    check_positive(rank=up.shape[0], out_features=up.shape[1])
    check_tensor("base", base, (x.shape[0], up.shape[1]), device=x.device)
    if adapter_ids is not None or owners is not None or gains is not None:
        check_tensor("adapter_ids", adapter_ids, (x.shape[0],), (torch.int32,), x.device)
        check_tensor("owners", owners, (up.shape[0],), (torch.int32,), x.device)
    if gains is not None:
        check_tensor("gains", gains, ("ids", up.shape[1]), device=x.device)
    return _op(x, down, up, base, adapter_ids, owners, gains, checked_name(backend))
