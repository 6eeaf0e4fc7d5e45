"""Where the padding and the documents of a batch are. It is worked out once per forward, and all layers share it."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from ..backends.portable.indexing import take_tokens
from ..ops.checks import FLOATS, INTEGERS, check_tensor, check_values
from ..ops.documents import DocumentNumbers, checked_boundaries
from ..state import NO_DOCUMENT
from ..upstream import is_transformed


def is_readable(value: Tensor) -> bool:
    """Whether Python may look at the values to save work: not while tracing, nor where it would stall a device."""
    tracing = torch.compiler.is_compiling() or torch.jit.is_tracing() or is_transformed()
    return not tracing and value.device.type == "cpu" and type(value) is Tensor


def _if_any(flags: Tensor) -> Tensor | None:
    return None if is_readable(flags) and not flags.any() else flags


class Padding:
    """Moves the padding to the end of each row and back again, so that kernels handle only right padding.

    real: bool [B, T], true for the tokens that are not padding. moved_real: the same after the move. lengths: [B].
    """

    def __init__(self, real: Tensor) -> None:
        positions = torch.arange(real.shape[1], dtype=torch.int32, device=real.device).expand(real.shape)
        seen = real.cumsum(1, dtype=torch.int32)
        self.real, self.lengths = real, real.sum(1, dtype=torch.int32)
        self.moved_real = positions < self.lengths[:, None]
        self.destination = torch.where(real, seen - 1, self.lengths[:, None] + positions - seen).long()
        self.source = torch.zeros_like(positions).scatter(1, self.destination, positions).long()

    @staticmethod
    def _take(values: Tensor, index: Tensor, keep: Tensor) -> Tensor:
        taken, keep = take_tokens(values, index), keep[..., None] if values.dim() == 3 else keep
        return taken & keep if taken.dtype == torch.bool else taken.masked_fill(~keep, 0)  # onnxruntime fills no bools

    def move(self, values: Tensor) -> Tensor:
        """[B, T] or [B, T, d], with each row's real tokens first and zeros after them."""
        return self._take(values, self.source, self.moved_real)

    def move_back(self, values: Tensor) -> Tensor:
        """The inverse of `move`, with zeros at the padding."""
        return self._take(values, self.destination, self.real)


class SeqLayout:
    """The layout of a batch [B, T]. An attribute is None if the batch is known not to need it.

    starts: bool [B, T], true for a real token that does not continue the document before it, or the state's.
    seq_idx: int64 [B, T], the caller's ids, of which the next state keeps the last.
    restart: bool [B], the rows whose first real token starts a document, so that their state is dropped.
    documents: the documents' numbers after `padding.move`.
    """

    def __init__(
        self, padding: Padding | None = None, starts: Tensor | None = None, seq_idx: Tensor | None = None
    ) -> None:
        self.padding, self.seq_idx = padding, seq_idx
        self.starts = None if starts is None else _if_any(starts)
        self.restart: Tensor | None = None
        self.documents: DocumentNumbers | None = None
        self._splits: dict[tuple[int, ...], list[SeqLayout]] = {}
        if self.starts is not None:
            moved = self.move(self.starts)
            self.restart = _if_any(moved[:, :1].any(1))
            numbers = moved.cumsum(1, dtype=torch.int32) - moved[:, :1].int()
            if _if_any(numbers) is not None:
                self.documents = DocumentNumbers(numbers.contiguous())

    @classmethod
    def of(
        cls,
        x: Tensor,
        attention_mask: Tensor | None = None,
        seq_idx: Tensor | None = None,
        cu_seqlens: Tensor | Sequence[int] | None = None,
        position_ids: Tensor | None = None,
        state_ids: Tensor | None = None,
    ) -> "SeqLayout":
        """The layout of x [B, T, ...], worked out without reading anything back from a device.

        Documents come from seq_idx [B, T] if it is given, else from cu_seqlens (over the rows laid end to end), else
        from position_ids [B, T]. state_ids [B] is the `seq_idx` of the state that the call continues.
        """
        padding = None if attention_mask is None else _padding(attention_mask, x)
        if seq_idx is not None:
            check_tensor("seq_idx", seq_idx, x.shape[:2], INTEGERS, x.device)
            labels = seq_idx = seq_idx.long()
        elif cu_seqlens is not None:
            labels, state_ids = _numbers_from_boundaries(cu_seqlens, x), None
        elif position_ids is not None:
            check_tensor("position_ids", position_ids, x.shape[:2], INTEGERS, x.device)
            labels = position_ids
        else:
            return cls(padding)

        if padding is not None:
            labels = labels.gather(1, padding.source)
        first = labels[:, :1]
        if seq_idx is None and cu_seqlens is None:  # a position that does not rise; for the first token, position 0
            starts = labels <= torch.cat([torch.zeros_like(first), labels], dim=1).narrow(1, 0, x.shape[1])
        else:
            if state_ids is not None:
                check_tensor("state.seq_idx", state_ids, x.shape[:1], (torch.int64,), x.device)
                first = torch.where(state_ids[:, None] == NO_DOCUMENT, first, state_ids[:, None])
            starts = labels != torch.cat([first, labels], dim=1).narrow(1, 0, x.shape[1])
        return cls(padding, starts if padding is None else padding.move_back(starts), seq_idx)

    @property
    def is_dense(self) -> bool:
        """Whether every row is known to be one document that continues its state, with no padding."""
        return self.padding is None and self.starts is None

    def move(self, values: Tensor) -> Tensor:
        return values if self.padding is None else self.padding.move(values)

    def move_back(self, values: Tensor) -> Tensor:
        return values if self.padding is None else self.padding.move_back(values)

    def initial(self, state: Tensor) -> Tensor:
        """A state's conv or ssm [B, ...], with no history in the rows that restart."""
        return state if self.restart is None else state.masked_fill(self.restart.view(-1, *[1] * (state.dim() - 1)), 0)

    def next_ids(self, state_ids: Tensor | None) -> Tensor | None:
        """A state's `seq_idx` [B] after these tokens."""
        if self.seq_idx is None or self.seq_idx.shape[1] == 0:
            unnamed = state_ids is not None and self.starts is not None
            return state_ids.masked_fill(self.starts.any(1), NO_DOCUMENT) if unnamed else state_ids  # type: ignore[union-attr]
        if self.padding is None:
            return self.seq_idx[:, -1].clone()
        lengths = self.padding.lengths
        last = self.seq_idx.gather(1, self.padding.source.gather(1, (lengths[:, None] - 1).clamp(min=0).long()))[:, 0]
        return torch.where(lengths > 0, last, NO_DOCUMENT if state_ids is None else state_ids)

    def slots(self) -> Tensor | None:
        """For T = 1, the `slots` of a decode step in which the padded rows are idle."""
        if self.padding is None:
            return None
        real = self.padding.real[:, 0]
        return torch.arange(len(real), dtype=torch.int32, device=real.device).masked_fill(~real, -1)

    def split(self, bounds: tuple[int, ...]) -> list["SeqLayout"]:
        """The layouts of the segments between these positions."""
        if bounds not in self._splits:
            self._splits[bounds] = [self._index((slice(None), slice(*span)), None) for span in pairwise(bounds)]
        return self._splits[bounds]

    def to(self, device: torch.device | str | int) -> "SeqLayout":
        device = torch.device(device) if isinstance(device, (str, int)) else device
        held = self.padding.real if self.padding is not None else self.seq_idx if self.starts is None else self.starts
        return self if held is None or held.device == device else self._index(..., device)

    def _index(self, index: object, device: torch.device | None) -> "SeqLayout":
        real, starts, seq_idx = (
            None if values is None else values[index].to(device)  # type: ignore[index]
            for values in (None if self.padding is None else self.padding.real, self.starts, self.seq_idx)
        )
        return SeqLayout(None if real is None or _if_any(~real) is None else Padding(real), starts, seq_idx)


def positions_in_documents(starts: Tensor, real: Tensor | None = None) -> Tensor:
    """starts and real, bool [B, T] -> how many real tokens of its document come before each token."""
    counted = torch.ones_like(starts).int() if real is None else real.int()
    earlier, numbers = counted.cumsum(1, dtype=torch.int32) - counted, starts.cumsum(1, dtype=torch.int32)
    return earlier - earlier.gather(1, torch.searchsorted(numbers, numbers))


def _padding(attention_mask: Tensor, x: Tensor) -> Padding | None:
    check_tensor("attention_mask", attention_mask, x.shape[:2], (torch.bool, *INTEGERS, *FLOATS), x.device)
    real = attention_mask != 0
    if attention_mask.dtype != torch.bool:
        check_values("attention_mask", attention_mask, ~real | (attention_mask == 1), "only 0 and 1")
    return None if _if_any(~real) is None else Padding(real)


def _numbers_from_boundaries(cu_seqlens: Tensor | Sequence[int], x: Tensor) -> Tensor:
    """[0, end_1, ..., B * T] for x [B, T, ...] -> int32 [B, T] that rises at each boundary."""
    total = x.shape[0] * x.shape[1]
    bounds = checked_boundaries(cu_seqlens, total)
    starts = torch.zeros(total + 1, dtype=torch.int32, device=x.device)
    starts = starts.scatter(0, bounds.to(x.device).clamp(0, total), 1)
    return starts[:total].cumsum(0, dtype=torch.int32).view(x.shape[:2])
