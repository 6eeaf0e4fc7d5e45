"""The forwards of one `generate` on the decoder, as far as they ask for nothing that only the modules give."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from ...decoder.lockstep import Integers, Lockstep, stand_in
from ...decoder.reader import Checked
from ...upstream import attention_implementation
from .lent_cache import LentCache, Loan, Mask, can_lend

_TAKEN = {"input_ids", "attention_mask", "position_ids", "cache", "use_cache", "logits_to_keep", "last_real"}
_MORE_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")


def _asks_only_for_logits(inputs: Mapping[str, Checked], config: Checked) -> bool:
    """Those of each row's last token."""
    given = {name for name, value in inputs.items() if value is not None and value is not False}
    if given - _TAKEN != {"return_dict"} or not given >= {"input_ids", "use_cache"}:
        return False
    kept = inputs.get("logits_to_keep")
    keeps_last = isinstance(kept, int) and (kept == 1 or inputs["input_ids"].shape[1] == 1)
    return keeps_last and not any(inputs.get(name, vars(config).get(name)) for name in _MORE_OUTPUTS)


def _integers(values: object) -> Integers | None:
    is_ours = isinstance(values, Tensor) and values.dtype in (torch.int64, torch.int32) and values.dim() == 2
    return values.numpy() if is_ours and values.numel() else None  # type: ignore[attr-defined]


def _are_one_document(positions: Integers, real: Mask) -> bool:
    """Whether each row has a real token, and their positions [B, T] rise. real: also covers the positions before."""
    past, new = real[:, : -positions.shape[1]], real[:, -positions.shape[1] :]
    before = past.any(1, keepdims=True) - 1  # position 0 would drop what a row has had
    if positions.shape[1] == 1:
        return bool((new & (positions > before)).all())
    highest = np.maximum.accumulate(np.hstack([before, np.where(new, positions, -1)]), axis=1)
    return bool(((positions > highest[:, :-1]) | ~new).all() and new.any(1).all())


class OnDecoder:
    """A cache is lent at most once. A callback that reads it would otherwise have it copied for every token."""

    def __init__(self, model: Checked) -> None:
        self._model, self._config = model, model.config
        is_plain = attention_implementation(model.config) in ("sdpa", "eager")
        self._may_lend = is_plain and model.device.type == "cpu"
        self._has_attention = set(getattr(model.config, "layer_types", ())) != {"linear_attention"}
        # Beyond its limit, dynamic RoPE changes its frequencies.
        rope = getattr(model.config, "rope_parameters", None) or {}
        self._most_positions = model.config.max_position_embeddings if rope.get("rope_type") == "dynamic" else 2**31
        self._vocab_size = model.config.vocab_size

    def logits(self, inputs: Mapping[str, Checked], cache: Cache) -> Tensor | None:
        """[B, V], or None if the modules must run."""
        loan = cache.loan if type(cache) is LentCache else None
        if not (self._may_lend if loan is None else loan.lockstep.is_current()):
            return None
        if not _asks_only_for_logits(inputs, self._config):
            return None
        ids, past = _integers(inputs["input_ids"]), int(cache.get_seq_length())
        if ids is None or not 0 <= ids.min() <= ids.max() < self._vocab_size:
            return None
        if (real := self._real(ids, inputs.get("attention_mask"), past, loan)) is None:
            return None
        if (positions := self._positions(ids, inputs.get("position_ids"), real)) is None:
            return None
        loan = loan or self._lend(cache, real[:, :past])
        return None if loan is None else loan.advance(ids, positions, real)

    def _real(self, ids: Integers, mask: object, past: int, loan: Loan | None) -> Mask | None:
        """[B, past + T], if the mask is valid and agrees with what the pages hold."""
        shape = len(ids), past + ids.shape[1]
        if mask is None:
            real = np.ones(shape, np.bool_)
        elif isinstance(mask, Tensor) and mask.shape == shape:
            real = (mask != 0).numpy()
        else:
            return None
        if loan is None or (len(real) == len(loan.real) and not self._has_attention):
            return real
        return real if np.array_equal(real[:, :past], loan.real) else None

    def _positions(self, ids: Integers, given: Tensor | None, real: Mask) -> Integers | None:
        """[B, T], unless a document starts among them."""
        length = real.shape[1]
        positions = (
            np.arange(length - ids.shape[1], length, dtype=np.int32)[None] if given is None else _integers(given)
        )
        if positions is None or positions.shape not in (ids.shape, (1, ids.shape[1])):
            return None
        positions = positions.repeat(len(ids) // len(positions), axis=0)
        return positions if _are_one_document(positions, real) and positions.max() < self._most_positions else None

    def _lend(self, cache: Checked, real: Mask) -> Loan | None:
        self._may_lend = False
        if (decoder := stand_in(self._model)) is None or not can_lend(cache, decoder, len(real)):
            return None
        return Loan(cache, Lockstep(self._model, decoder, len(real)), real, decoder.dtype)
