"""The cache of our models: a `StatePool` behind transformers' `Cache` interface."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import Cache

from ..nn.pool import StatePool, is_writable
from ..state import Mamba2State, as_state
from .seen_tokens import SeenTokens, can_note, cropped, extended
from .stock_cache import read_state, seen_by

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # all that transformers has called the argument
_FORMAT = {"format": "mamba2_npu.cache", "version": "1"}


class Mamba2CacheLayer:
    """The only entry of a cache's `layers`. It holds the states of all the model's layers, so they advance together.

    pool: empty before the first call. length: the positions seen, padding included.
    seen: the tokens at those positions, as far as they are known.
    history: earlier pools by their length, while the past is recorded.
    has_backup: `generate` can restore the pool, so a step that fails halfway does no harm.
    decode_step: the cached decode step of this `generate`, or None for the modules, and the count of hooks at the time.
    """

    is_compileable = supports_early_init = record_past = has_backup = False
    is_croppable = True
    recurrent_states_to_keep = 0
    decode_step: tuple[Any, int] | None = None
    seen: SeenTokens | None = None

    def __init__(self, states: Sequence[Mamba2State] = (), length: int = 0) -> None:
        self.pool, self.length = StatePool(states), length
        self.history: dict[int, StatePool] = {}

    def first_state(self) -> Mamba2State | None:
        return self.pool[0] if len(self.pool) else None  # torch 2.10's compiler takes any list subclass for true

    def advance(self, pools: Sequence[StatePool], count: int) -> None:
        """Take the result of a call over `count` positions. `pools` are one token apart, and end with its last."""
        length = self.length + count
        if self.record_past:
            self.history[self.length] = self.pool
            self.history.update(enumerate(pools[:-1], length - len(pools) + 1))
        self.pool, self.length = pools[-1], length

    def note(self, ids: Tensor | None) -> None:
        """Remember the ids [B, T] of the call that has just ended. `generate` does that once, for all its calls."""
        if ids is not None and not self.has_backup and can_note(ids):
            self.seen = extended(self.seen, ids, self.length - ids.shape[1], self.record_past)

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return -1

    def activate_past_recording(self, recurrent_states_to_keep: int = 0) -> None:
        self.record_past, self.recurrent_states_to_keep, self.history = True, recurrent_states_to_keep, {}

    def stop_recording(self) -> None:
        self.record_past, self.recurrent_states_to_keep, self.history = False, 0, {}

    def crop(self, tokens_to_remove: int) -> None:
        """`crop(-n)` forgets the last n positions."""
        length = self.length + int(tokens_to_remove)
        if length != self.length:
            if length not in self.history:
                raise ValueError(
                    f"cannot crop the cache by {int(tokens_to_remove)}: expected -n, for n positions that were added "
                    "after activate_past_recording(recurrent_states_to_keep=n) and since the last crop"
                )
            self.pool, self.length, self.seen = self.history[length], length, cropped(self.seen, length)
        self.history = {}

    def reset(self) -> None:
        self.pool, self.length, self.history, self.seen = StatePool(), 0, {}, None

    def map(self, change: Callable[[Tensor], Tensor]) -> None:
        """Replace every tensor held by `change` of it."""
        self.pool, self.history = self.pool.map(change), {at: pool.map(change) for at, pool in self.history.items()}
        self.seen = self.seen and self.seen.map(change)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        states = self.pool.tensors()
        is_ours = self.has_backup and not self.history and all(map(is_writable, states))
        if not (is_ours and states and states[0].is_cpu and len(states[0]) == len(beam_idx)):
            self.map(lambda value: value.index_select(0, beam_idx.to(value.device)))
            return
        # In place, since the decode step's graph holds these tensors.
        moved = (beam_idx != torch.arange(len(beam_idx), device="cpu")).nonzero()[:, 0]
        for value in states:
            value.index_copy_(0, moved, value.index_select(0, beam_idx[moved]))
        for state in self.pool:
            state.seq_idx = None if state.seq_idx is None else state.seq_idx[beam_idx]
        self.seen = self.seen and self.seen.map(lambda value: value[beam_idx])

    def batch_select_indices(self, indices: Tensor) -> None:
        self.map(lambda value: value[torch.as_tensor(indices, device=value.device)])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.map(lambda value: value.repeat_interleave(repeats, dim=0))


class Mamba2Cache(Cache):
    """All that a model remembers of its input. Its size does not grow with the input's length.

    A call that is given a cache advances it, so `copy()` it to branch. Gradients flow through it until `detach()`.
    """

    layers: Any

    def __init__(self, states: Sequence[Mamba2State] = (), length: int = 0) -> None:
        """An empty cache, or one that starts from a copy of a state per layer."""
        super().__init__(layers=[Mamba2CacheLayer([as_state(state).clone() for state in states], length)])  # type: ignore[list-item]

    @property
    def states(self) -> list[Mamba2State]:
        """Each layer's state; none before the first call."""
        return list(self.layers[0].pool)

    def copy(self) -> "Mamba2Cache":
        """An independent cache with the same content."""
        return self._with_states(self.states)

    __copy__ = copy

    def detach(self) -> "Mamba2Cache":
        """A copy without autograd history, for truncated backpropagation."""
        return self._with_states([state.detach() for state in self.states])

    def _with_states(self, states: Sequence[Mamba2State]) -> "Mamba2Cache":
        cache = Mamba2Cache(states, self.get_seq_length())
        cache.layers[0].seen = self.layers[0].seen  # it is never changed in place
        return cache

    def _stored_tokens(self) -> dict[str, str]:
        seen = self.layers[0].seen
        return {} if seen is None else {"seen": json.dumps(seen.stored())}

    def _restore_tokens(self, stored: dict[str, str]) -> None:
        """Releases up to 0.2 did not store them."""
        self.layers[0].seen = SeenTokens.from_stored(json.loads(stored["seen"])) if "seen" in stored else None

    def save(self, path: str | os.PathLike) -> None:
        """Write a safetensors file."""
        tensors = {
            f"layers.{index}.{name}": value.detach().clone(memory_format=torch.contiguous_format)
            for index, state in enumerate(self.states)
            for name, value in vars(state).items()
            if value is not None
        }
        save_file(tensors, path, _FORMAT | {"length": str(self.get_seq_length())} | self._stored_tokens())

    @classmethod
    def load(cls, path: str | os.PathLike, device: torch.device | str = "cpu") -> "Mamba2Cache":
        """Read what `save` wrote."""
        layers: dict[int, dict[str, Tensor]] = {}
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                if (found := {key: metadata.get(key) for key in _FORMAT}) != _FORMAT:
                    raise ValueError(f"{path} has the format {found}; expected {_FORMAT}")
                for key in file.keys():  # noqa: SIM118 (the file is no dict)
                    _, index, name = key.split(".")
                    layers.setdefault(int(index), {})[name] = file.get_tensor(key).to(device)
        except SafetensorError as error:
            raise ValueError(f"{path} is not a whole saved cache: {error}") from error
        cache = cls([Mamba2State(**layers[index]) for index in sorted(layers)], int(metadata["length"]))
        cache._restore_tokens(metadata)
        return cache

    def __reduce__(self) -> tuple[Any, ...]:
        return Mamba2Cache, (self.states, self.get_seq_length()), self._stored_tokens()

    def __deepcopy__(self, memo: dict) -> "Mamba2Cache":
        copy = Mamba2Cache()
        vars(copy.layers[0]).update(vars(self.layers[0]))
        copy.layers[0].has_backup, copy.layers[0].decode_step = False, None
        copy.layers[0].map(torch.clone)  # deepcopy refuses tensors that have an autograd history
        return copy

    def __setstate__(self, stored: dict[str, Any]) -> None:
        if "layers" in stored:  # release 0.1 stored an entry for each layer
            layers = [layer for layer in stored["layers"] if layer.state is not None]
            Mamba2Cache.__init__(self, [layer.state for layer in layers], layers[0].length if layers else 0)
        self._restore_tokens(stored)

    # transformers' questions about one layer, which it would look up in `layers`.

    def __len__(self) -> int:
        return len(self.states)

    def __bool__(self) -> bool:
        return True

    @property
    def batch_size(self) -> int:
        return len(self.states[0].ssm) if self.states else -1

    @property
    def is_linear(self) -> list[bool]:
        return [True] * len(self)

    @property
    def is_sliding(self) -> list[bool]:
        return [False] * len(self)

    is_dummy = is_sliding

    def get_seq_length(self, layer_idx: int | None = 0) -> int:
        """The positions seen, padding included."""
        return self.layers[0].length

    def has_previous_state(self, layer_idx: int | None = None, state_idx: int | None = None) -> bool:
        return (layer_idx or 0) < len(self)

    def is_recording_past(self, layer_idx: int = 0) -> bool:
        return self.layers[0].record_past

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return self.layers[0].recurrent_states_to_keep

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        """[B, channels, d_conv - 1]"""
        return self.states[layer_idx].conv.mT if self.states else None

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        """[B, heads, headdim, d_state]"""
        return self.states[layer_idx].ssm if self.states else None

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(
            "a Mamba2Cache has no attention layers, and only mamba2_npu's own models can advance it; "
            "give transformers' models a DynamicCache, or build a new Mamba2Cache(states, length)"
        )

    update = update_conv_state = update_recurrent_state = increase_count = get_mask_sizes = _refuse
    offload = prefetch = get_compression_tail = update_compressed_states = _refuse


def pop_cache(cache: Cache | None, kwargs: dict[str, Any]) -> Any:
    """The cache, under any of the names that transformers has had for it."""
    for name in _CACHE_NAMES:
        if (other := kwargs.pop(name, None)) is not None:
            if cache is not None:
                raise ValueError(f"both {name} and another cache were given; expected one")
            cache = other
    return cache


@contextmanager
def restored_on_failure(cache: Any, always: bool = False) -> Iterator[None]:
    """A decode step writes in place, so an error or Ctrl-C can find it half done. This then puts the cache back.

    always: also after a success. Beam search needs that, as it leaves the running beams and not the text it returns.
    """

    def copied(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: copied(each) for key, each in value.items()}
        if isinstance(value, list):
            return type(value)(map(copied, value))
        return value.clone() if isinstance(value, Tensor | Mamba2State) else value

    # Attention's keys and values are only ever appended to, so they need no copy.
    backup = [
        (layer, {key: value if key in ("keys", "values") else copied(value) for key, value in vars(layer).items()})
        for layer in (() if cache is None else cache.layers)
    ]
    try:
        yield
        backup = backup if always else []
    finally:
        for layer, attributes in backup:
            layer.__dict__ = attributes


def cache_layer(cache: Cache, taps: int) -> Mamba2CacheLayer:
    """The cache's states. One of transformers' own caches is taken over, and then suits only our models."""
    if not isinstance(cache, Cache):
        raise TypeError(f"cache is a {type(cache).__name__}; expected a Mamba2Cache, as the model returns")
    layers: Any = cache.layers
    if not layers or not isinstance(layers[0], Mamba2CacheLayer):
        if others := [
            type(layer).__name__ for layer, is_linear in zip(layers, cache.is_linear, strict=True) if not is_linear
        ]:
            raise TypeError(f"cache has a {others[0]}; expected the cache of a Mamba2 model")
        states = [state for index in range(len(layers)) if (state := read_state(cache, index, taps)) is not None]
        ours = Mamba2CacheLayer(states, int(cache.get_seq_length()))
        ours.seen = seen_by(cache)
        if layers and cache.is_recording_past(0):
            ours.activate_past_recording(cache.get_recurrent_states_to_keep())
        layers[:] = [ours]
    return layers[0]


# Files written by torch.save refer to these classes by name.
torch.serialization.add_safe_globals([Mamba2Cache, Mamba2CacheLayer])
