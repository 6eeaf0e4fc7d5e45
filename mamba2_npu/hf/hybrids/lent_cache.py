"""transformers' `DynamicCache` while the decoder holds its content, in slots and pages."""

from typing import SupportsIndex

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.cache_utils import DummyLayer, DynamicLayer, LinearAttentionLayer

from ...decoder.decoder import Decoder
from ...decoder.lockstep import Integers, Lockstep
from ...decoder.reader import Checked
from ..stock_cache import is_plain_layer, is_recording, state_ids

Mask = NDArray[np.bool_]


def _layers_of(cache: Cache, kind: type) -> dict[int, Checked]:
    return {index: layer for index, layer in enumerate(cache.layers) if isinstance(layer, kind)}


def can_lend(cache: Cache, decoder: Decoder, rows: int) -> bool:
    """Whether it is an ordinary cache of that model and so many rows. For any other, the modules know what to do."""
    if type(cache) is not DynamicCache or cache.offloading or is_recording(cache) or state_ids(cache) is not None:
        return False
    if not all(type(layer) is DummyLayer or is_plain_layer(layer) for layer in cache.layers):
        return False
    mixers, attentions = (_layers_of(cache, kind) for kind in (LinearAttentionLayer, DynamicLayer))
    slots, pages = (
        [spec for each in decoder.specs if (spec := getattr(each, kind))] for kind in ("per_slot", "per_page")
    )
    if (len(mixers), len(attentions)) != (len(slots), len(pages)) or not all(slot["conv"].shape[0] for slot in slots):
        return False
    if not (length := int(cache.get_seq_length())):
        return True
    found = [cache.get_recurrent_state(index) for index in mixers] + [layer.keys for layer in attentions.values()]
    held = [each for each in found if each is not None and each.is_cpu]
    shapes = [(rows, *slot["ssm"].shape) for slot in slots]
    shapes += [(rows, page["keys"].shape[0], length, page["keys"].shape[2]) for page in pages]
    # Outside inference mode, writing the states back would fail only after the last token.
    is_locked = not torch.is_inference_mode_enabled() and any(each.is_inference() for each in held[: len(mixers)])
    return [each.shape for each in held] == shapes and not is_locked


class Loan:
    """Copies a cache into `lockstep`, and has it take the new tokens back as soon as anyone looks at its layers.

    real: bool [B, T], which of the positions so far are not padding. Only those are in the pages.
    """

    def __init__(self, cache: DynamicCache, lockstep: Lockstep, real: Mask, dtype: torch.dtype) -> None:
        self.lockstep, self.real, self._start, self._dtype = lockstep, real, real.shape[1], dtype
        self._mixers, self._attentions = (_layers_of(cache, kind) for kind in (LinearAttentionLayer, DynamicLayer))
        self._slots = [layer for layer in lockstep.cache.layers if "ssm" in layer]
        self._pages = [layer for layer in lockstep.cache.layers if "keys" in layer]
        self._sources: Integers | None = None  # each row's number in the cache, once beams have changed it
        # transformers' windows start one input earlier. Nothing reads that one, so after a prompt it is left at 0.
        self._first_inputs = [slot["conv"][:, 0] for slot in self._slots]
        self._dropped = torch.cat(self._first_inputs or [torch.zeros(len(real), 0, device="cpu")], dim=1)  # by slot
        if self._start:
            self._read(cache)
        vars(cache)["loan"], cache.__class__ = self, LentCache

    def _places(self, start: int) -> tuple[Tensor, Tensor]:
        """In the pages, of the real tokens from that position on, row after row."""
        rows, columns = self.real[:, start:].nonzero()
        return self.lockstep.places(rows, self.real.cumsum(1)[rows, start + columns] - 1)

    def _read(self, cache: Checked) -> None:
        for index, slot in zip(self._mixers, self._slots, strict=True):
            slot["conv"].copy_(cache.get_conv_state(index)[..., -slot["conv"].shape[1] :].mT)
            slot["ssm"].copy_(cache.get_recurrent_state(index))
        self.lockstep.lengths[:] = self.real.sum(1)
        self.lockstep.reserve(self._start + 1)
        places, real = self._places(0) if self._pages else None, torch.from_numpy(self.real)
        for layer, pages in zip(self._attentions.values(), self._pages, strict=True):
            for name, target in pages.items():
                target.transpose(1, 2)[places] = getattr(layer, name).transpose(1, 2)[real].to(target.dtype)

    def advance(self, ids: Integers, positions: Integers, real: Mask) -> Tensor:
        """ids, positions: [B, T]. real: of all positions, these included. Returns the next logits [B, V]."""
        if ids.shape[1] > 1:
            self._dropped.zero_()
        elif self._slots:
            torch.cat(self._first_inputs, dim=1, out=self._dropped)
        logits = self.lockstep.advance(ids, positions, real[:, -ids.shape[1] :])
        self.real = real
        return logits

    def reorder(self, sources: Integers) -> None:
        dropped = self._dropped[self.lockstep.slots[sources]]
        self.lockstep.reorder(sources)
        self.real, self._dropped[self.lockstep.slots] = self.real[sources], dropped
        self._sources = sources if self._sources is None else self._sources[sources]

    def write(self, cache: Cache) -> None:
        """Bring the cache up to date. The keys and values of padding are 0."""
        rows: Tensor | slice = slice(None)
        if self._sources is not None:
            cache.reorder_cache(torch.from_numpy(self._sources))  # type: ignore[arg-type]
            rows = torch.from_numpy(self.lockstep.slots)
        dropped = self._dropped.split([each.shape[1] for each in self._first_inputs], dim=1)
        for (index, layer), slot, first in zip(self._mixers.items(), self._slots, dropped, strict=True):
            window = torch.cat([first[:, None], slot["conv"]], dim=1)[rows].mT.to(self._dtype)
            cache.update_conv_state(window, index, conv_kernel_size=window.shape[2])
            cache.update_recurrent_state(slot["ssm"][rows], index)
            layer.cumulative_length_linear.fill_(self.real.shape[1])
        real = torch.from_numpy(self.real[:, self._start :])
        places = self._places(self._start) if self._pages else None
        for layer, pages in zip(self._attentions.values(), self._pages, strict=True):
            by_token = [pages[name].transpose(1, 2) for name in ("keys", "values")]
            new = [each.new_zeros(*real.shape, *each.shape[2:]).index_put_((real,), each[places]) for each in by_token]
            layer.update(*(each.transpose(1, 2) for each in new))


class LentCache(DynamicCache):
    """It answers what `generate` asks between two tokens. Any other use makes it a `DynamicCache` again."""

    loan: Loan
    is_compileable = False

    @property
    def layers(self) -> Checked:
        return take_back(self).layers

    @layers.setter
    def layers(self, value: Checked) -> None:
        take_back(self).layers = value

    def __reduce_ex__(self, protocol: SupportsIndex) -> Checked:
        return take_back(self).__reduce_ex__(protocol)

    def __len__(self) -> int:
        return len(vars(self)["layers"])

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.loan.real.shape[1]

    def reorder_cache(self, beam_idx: Checked) -> None:
        if len(beam_idx) == len(self.loan.real):
            self.loan.reorder(beam_idx.numpy().copy())
        else:
            take_back(self).reorder_cache(beam_idx)


def end_loan(cache: Cache) -> Loan | None:
    """Leave the cache as it was when it was lent."""
    if type(cache) is not LentCache:
        return None
    cache.__class__ = DynamicCache  # type: ignore[assignment]
    return vars(cache).pop("loan")


@torch.no_grad()
def take_back(cache: Cache) -> Cache:
    if (loan := end_loan(cache)) is not None:
        loan.write(cache)
    return cache
