"""The public class."""

import logging
import os
import weakref
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from types import TracebackType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedTokenizerBase

from ..backends import release_threads
from ..decoder import models
from ..hf.checkpoints.sources import checked_source, pinned
from ..hf.loading import load_language_model
from ..hf.mtp import read_mtp_head
from .adapters import Sources, load_adapters, open_adapters
from .answer_form import AnswerForm
from .arguments import ANY_VOCABULARY, checked_integer, checked_number, checked_tokens
from .grammar import CompiledSchema
from .inbox import Inbox
from .job import Job, owner_path
from .memory import DEFAULT_MAX_BATCH, Limits, Plan
from .params import SamplingParams, token_limit
from .prefix_cache import partition_of
from .processors import LogitsProcessor
from .request import Request
from .runner import Runner
from .sampling import Sampler
from .scheduler import Scheduler
from .status import Status
from .text import TextTools
from .worker import GRACE_SECONDS, Worker

logger = logging.getLogger(__name__)
_DEFAULT_NEW_TOKENS = 64


def _plan(limits: Limits, model: nn.Module, speculate: bool) -> tuple[Plan, nn.Module | None]:
    """With the checkpoint's head for multi-token prediction, if there is room for it and for its drafts."""
    plain = limits.plan(model)
    if speculate and (mtp := read_mtp_head(model)) is not None:
        if (plan := limits.plan_with_head(model, mtp, plain)) is not None:
            return plan, mtp
        logger.warning(
            "The device or kv_cache_bytes has no room for the checkpoint's mtp.* head beside the longest request, "
            "so the head makes no drafts"
        )
    return plain, None


class Engine:
    """Generates for many requests at once, on one worker thread. Every method may be called from any thread.

    model: a `Mamba2ForCausalLM` or a hybrid, run in eval mode, or a checkpoint to load with `load_model`'s `device`,
        `dtype` and `quantize`.
    tokenizer: needed for `stop_strings` and `json_schema`. A checkpoint brings its own.
    adapters: LoRA adapters of the model, as folders or hub ids by their names, for `submit` to choose among.
    frozen: the caller will not change the model, so cached prefixes and captured graphs outlive idle time and
        pauses. A checkpoint that the engine loads is always frozen.
    generation_config: the defaults of `submit`, in place of the model's own.
    max_batch: how many requests run at once, each in a state slot.
    max_queue: how many more may wait.
    piece_length: the most prompt tokens that are prefilled between two decode steps. 256 by default.
    cache_bytes: the prefix cache's limit; 0 turns it off. By default 32 states, within 1 MiB to 1 GiB.
    kv_cache_bytes: the most that the running requests of a hybrid may hold in keys and values. 4 GiB by default.
    graphs: whether to capture the decode step.
    speculate: whether a step may also verify guesses at the next tokens, where that gains time. It changes no answer.

    On an NPU or GPU, the defaults of `piece_length`, `cache_bytes` and `kv_cache_bytes` follow the free memory, and
    what does not fit raises ValueError, before a checkpoint is loaded.
    """

    def __init__(
        self,
        model: nn.Module | str | os.PathLike[str],
        *,
        tokenizer: PreTrainedTokenizerBase | None = None,
        adapters: Sources | None = None,
        frozen: bool = False,
        generation_config: GenerationConfig | None = None,
        max_batch: int = DEFAULT_MAX_BATCH,
        max_queue: int = 1024,
        piece_length: int | None = None,
        cache_bytes: int | None = None,
        kv_cache_bytes: int | None = None,
        graphs: bool = True,
        speculate: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | str | None = None,
        quantize: str | None = None,
    ) -> None:
        for name, value in (("frozen", frozen), ("speculate", speculate)):
            if not isinstance(value, bool):
                raise TypeError(f"{name} is {value!r}; expected True or False")
        if not isinstance(generation_config, GenerationConfig | None):
            raise TypeError(f"generation_config is a {type(generation_config).__name__}; expected a GenerationConfig")
        limits = Limits(
            checked_integer("max_batch", max_batch, 1),
            None if piece_length is None else checked_integer("piece_length", piece_length, 1),
            None if cache_bytes is None else checked_integer("cache_bytes", cache_bytes, 0),
            None if kv_cache_bytes is None else checked_integer("kv_cache_bytes", kv_cache_bytes, 1),
        )
        checkpoint = os.fspath(model) if isinstance(model, (str, os.PathLike)) else None
        # The tokenizer is loaded on first use, by when the hub may have a later commit.
        revision = None if checkpoint is None else pinned(checked_source(checkpoint), {})
        self._text, opened = TextTools(tokenizer, checkpoint, revision), open_adapters(adapters)
        self._inbox = inbox = Inbox(checked_integer("max_queue", max_queue, 1))
        if isinstance(model, (str, os.PathLike)):
            model = load_language_model(
                os.fspath(model), revision=revision, device=device, dtype=dtype, quantize=quantize, check=limits.check
            )
            frozen = True  # nobody else holds this model
        elif device is not None or dtype is not None:
            raise ValueError("device and dtype are for loading a checkpoint; move a loaded model with model.to(...)")
        elif quantize is not None:
            raise ValueError("quantize is for loading a checkpoint; give a loaded model to mamba2_npu.quantize")
        language_model = models.language_model(model)
        self._model, self._generation_config = weakref.ref(language_model), generation_config  # the worker owns it
        mixed = load_adapters(language_model, opened) if opened else None  # before the free memory is divided
        self._adapter_ids = {} if mixed is None else mixed.ids

        def make_scheduler() -> Scheduler:
            plan, mtp = _plan(limits, language_model, speculate)
            logger.info("The engine runs with %s", plan)
            return Scheduler(Runner(language_model, plan.max_batch, graphs, mixed, mtp), inbox, plan, frozen, speculate)

        release_threads()  # idle threads of the caller's would cost the worker up to half its speed
        self._worker = Worker(inbox, make_scheduler)
        self._process = os.getpid()
        # An engine that is dropped finishes what it accepted and frees its thread.
        weakref.finalize(self, inbox.close).atexit = False

    @property
    def max_length(self) -> int | None:
        """The most tokens that a prompt and its answer can have together. Only attention sets a limit."""
        return None if self._worker.max_length is None else self._worker.max_length.tokens

    def submit(
        self,
        token_ids: Sequence[int] | Tensor,
        *,
        max_new_tokens: int | None = None,
        stop_tokens: Collection[int] | None = None,
        stop_strings: str | Collection[str] | None = None,
        stop_when: Callable[[int], bool] | None = None,
        min_new_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        seed: int | None = None,
        repetition_penalty: float | None = None,
        presence_penalty: float | None = None,
        frequency_penalty: float | None = None,
        logit_bias: Mapping[int, float] | None = None,
        logits_processor: LogitsProcessor | None = None,
        json_schema: Mapping[str, Any] | CompiledSchema | None = None,
        logprobs: int | None = None,
        prompt_logprobs: int | None = None,
        adapter: str | None = None,
        cache_salt: str | None = None,
        owner: Hashable = None,
        on_token: Callable[[int], object] | None = None,
        on_done: Callable[[Request], object] | None = None,
        block: bool = True,
        timeout: float | None = None,
    ) -> Request:
        """Queue the prompt `token_ids` ([T] or [1, T]). A bad argument raises TypeError or ValueError here.

        A setting that is None comes from the generation_config. If that has none, the defaults below apply.
        max_new_tokens: 64 by default. 0 only prefills the prompt, to score it or to cache it.
        stop_tokens: each ends the answer, as its last token. By default the model's end-of-sequence tokens.
        stop_strings: the answer ends with the token that completes one of them.
        stop_when: called on the worker with each new token; the answer ends with the first for which it is true.
        min_new_tokens: no stop token is chosen until the answer has this many.
        temperature: 0 is greedy; that is the default, or 1 if top_k, top_p or min_p is set. top_k: 0 keeps all.
        seed: by default drawn from torch's global generator.
        repetition_penalty: as in transformers, on the tokens of the prompt and the answer.
        presence_penalty, frequency_penalty: taken from the logit of a token in the answer, once and for each use.
        logit_bias: added to these tokens' logits.
        logits_processor: called on the worker with input_ids [1, T] and scores [1, V]; returns the scores.
        json_schema: the answer is a JSON value of this schema, unless a limit or a stop string cuts it short.
        logprobs, prompt_logprobs: report each token's logprob, and this many of the likeliest tokens.
        adapter: the name of one of the engine's `adapters`. By default the model answers without any.
        cache_salt: it shares cached prefixes only with the requests that have the same, and the same adapter.
        owner: whose request it is. Owners share the slots evenly, and one owner's requests start in their order.
            A tuple is a path, such as (customer, user), and the slots are shared at each of its levels.
        on_token: called on the worker with each new token. If it raises, the request ends with that error.
        on_done: a completion callback; see `Request.add_done_callback`.
        block, timeout: whether and how long to wait for room in a full queue before raising `queue.Full`.
        """
        if os.getpid() != self._process:
            raise RuntimeError("the engine's thread stayed in the parent of this forked process; make a new Engine")
        model = self._open_model()
        own_config, vocab_size = models.generation_config(model), models.vocab_size(model)
        config = self._generation_config or own_config
        prompt = checked_tokens("token_ids", token_ids, vocab_size)
        if not len(prompt):
            raise ValueError("token_ids is empty; expected at least one token, such as the beginning-of-text token")
        params = SamplingParams(
            config,
            vocab_size,
            own_config.eos_token_id,
            stop_tokens=stop_tokens,
            stop_strings=stop_strings,
            stop_when=stop_when,
            min_new_tokens=min_new_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            seed=seed,
            repetition_penalty=repetition_penalty,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
            logit_bias=logit_bias,
            logits_processor=logits_processor,
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
        )
        max_new_tokens = token_limit(config, len(prompt), max_new_tokens, _DEFAULT_NEW_TOKENS, self._worker.max_length)
        if on_token is not None and not callable(on_token):
            raise TypeError(f"on_token is {on_token!r}; expected a function that takes a token id")
        if adapter not in (None, *self._adapter_ids):
            raise ValueError(f"adapter is {adapter!r}; the engine has {', '.join(self._adapter_ids) or 'no adapters'}")
        if not isinstance(cache_salt, str | None):
            raise TypeError(f"cache_salt is of type {type(cache_salt).__name__}; expected a string")
        if timeout is not None:
            timeout = checked_number("timeout", timeout)
        request = Request(self._inbox)
        if on_done is not None:
            request.add_done_callback(on_done)
        text = self._text.detokenizer(params, prompt)
        sampler = Sampler(params, prompt, self._text.grammar(json_schema, vocab_size, params.stop_tokens))
        number, partition = 0 if adapter is None else self._adapter_ids[adapter], partition_of(adapter, cache_salt)
        job = Job(
            request, prompt, max_new_tokens, params, sampler, on_token, text, owner_path(owner), number, partition
        )
        self._release_threads()
        self._inbox.put(job, timeout if block else 0)
        return request

    def compile_schema(self, schema: Mapping[str, Any] | AnswerForm) -> CompiledSchema:
        """A `json_schema` for many requests, which `submit` then does not compile again."""
        return self._text.compiled(schema, models.vocab_size(self._open_model()))

    def _open_model(self) -> nn.Module:
        if (model := self._model()) is None:
            raise RuntimeError("the engine is closed")
        return model

    def _release_threads(self) -> None:
        if not self._inbox.on_worker():  # a callback's thread is about to use its own
            release_threads()

    def status(self) -> Status:
        status = self._inbox.status()
        status.cache_bytes, status.kv_cache_bytes = self._worker.cache.bytes, self._worker.tables.bytes
        if not self._worker.thread.is_alive():
            status.state = "closed"
        return status

    def pause(self) -> None:
        """Returns once the step in progress has ended. Requests keep their places, and `submit` still queues."""
        self._inbox.pause()

    def resume(self) -> None:
        self._release_threads()
        self._inbox.resume()

    def clear(self, *, active: bool = False) -> int:
        """Cancel the queued requests, and with `active` the running ones too. Returns how many that ended."""
        return sum(request._end("cancelled") for request in self._inbox.unfinished(active))

    def clear_cache(self, *, keep: Sequence[int] | Tensor = ()) -> None:
        """Forget every cached prefix, except the longest one that the token ids `keep` start with."""
        self._worker.cache.clear(checked_tokens("keep", keep, ANY_VOCABULARY))

    def close(self, *, cancel: bool = False, timeout: float | None = None) -> None:
        """Refuse new requests, finish or `cancel` the rest, and free the slots, the cache and the thread.

        What is left after `timeout` seconds, or at Ctrl-C, is cancelled.
        """
        if timeout is not None:
            timeout = checked_number("timeout", timeout)
        if os.getpid() != self._process:  # the thread stayed in the parent, and may have held a lock at the fork
            return
        if self._inbox.on_worker():  # a callback cannot wait for its own thread
            self._worker.stop(cancel, 0)
            return
        release_threads()
        ended = False
        try:
            ended = self._worker.stop(cancel, timeout)
        finally:
            if not ended:
                self._worker.stop(cancel=True, timeout=GRACE_SECONDS)

    def __enter__(self) -> "Engine":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        """Finish the requests, or cancel them if the block raised."""
        if kind is None:
            self.close()
        else:
            self.close(cancel=True, timeout=0)
