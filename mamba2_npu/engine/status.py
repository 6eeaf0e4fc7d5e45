"""What an engine reports about itself."""

from dataclasses import dataclass


@dataclass
class Status:
    """A snapshot. At every moment, submitted = queued + active + completed + failed + cancelled."""

    state: str = "running"  # or "paused", "closing", "closed"
    queued: int = 0
    active: int = 0
    submitted: int = 0
    completed: int = 0
    failed: int = 0
    cancelled: int = 0
    preemptions: int = 0  # how often a request gave its slot to another owner's
    cache_hits: int = 0
    cache_misses: int = 0
    cache_bytes: int = 0
    kv_cache_bytes: int = 0  # what the running requests hold
    cached_tokens: int = 0  # prompt tokens that the cache spared
    read_tokens: int = 0  # prompt tokens that went through the model
    generated_tokens: int = 0
    draft_tokens: int = 0  # guesses at answers' next tokens that went through the model
    accepted_tokens: int = 0  # those of them that were right, and so spared a step
    busy_seconds: float = 0.0
    tokens_per_second: float = 0.0  # generated_tokens / busy_seconds
    graph_batch_sizes: tuple[int, ...] = ()
