"""The limits that the operator sets."""

from typing import NamedTuple

DEFAULT_MAX_LENGTH = 32768
DEFAULT_CHAT_TOKENS = 4096


class Limits(NamedTuple):
    max_length: int | None = None  # the tokens of a prompt and its answer
    max_new_tokens: int | None = None  # for a chat request that gives none, before the generation_config's
    max_queue: int = 256
    max_body_bytes: int = 4 * 2**20

    def length_within(self, capacity: int | None) -> int:
        """`capacity` is the most that the engine can hold, which is unbounded for a pure Mamba2 model."""
        if self.max_length is None:
            return min(DEFAULT_MAX_LENGTH, capacity or DEFAULT_MAX_LENGTH)
        if capacity is not None and self.max_length > capacity:
            raise ValueError(
                f"--max-length is {self.max_length}, but the model's context and --kv-cache-bytes allow {capacity}"
            )
        return self.max_length
