"""The last table of `build-ascend --report`: small models of each family through the engine, against the CPU."""

import copy
import statistics
import time
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import nn

from ..engine import Engine, Request
from ..quantization import quantize
from .small_models import MODELS, VOCABULARY, small_model

WEIGHTS = ("bf16", "int8", "int4")
PROMPT_LENGTHS = (3, 150, 300)  # the longest is cut in two, and its second piece shares a step with decoded tokens
NEW_TOKENS = 32
BATCHES = (1, 8)
TOLERANCE = 0.1  # rounding gives up to a third of it, and an unrelated model more than 1


def on_device(model: nn.Module, weights: str, device: torch.device) -> nn.Module:
    """A copy in bf16. With int8 or int4 weights, `model` itself is quantised first."""
    return copy.deepcopy(model if weights == "bf16" else quantize(model, weights, device=device)).to(
        device, torch.bfloat16
    )


def prompt(length: int) -> list[int]:
    return torch.randint(1, VOCABULARY, (length,), generator=torch.Generator().manual_seed(length)).tolist()


@torch.no_grad()
def error(model: nn.Module, prompts: Sequence[list[int]], requests: Sequence[Request]) -> float:
    """The mean distance of the answers' logprobs from those of `model`'s forward, in standard deviations of those."""
    distances = []
    for token_ids, request in zip(prompts, requests, strict=True):
        answer = request.result()
        text = torch.tensor([token_ids + answer[:-1]])
        expected = model(text).logits[0, len(token_ids) - 1 :].log_softmax(-1)
        for row, token, scored in zip(expected, answer, request.logprobs, strict=True):
            distances.append(abs(scored.logprob - row[token].item()) / row.std().item())
    return statistics.fmean(distances)


def _step_milliseconds(engine: Engine, batch: int) -> float:
    """The median time from one of a request's tokens to its next."""
    times: list[float] = []
    engine.pause()
    requests = [engine.submit([1], max_new_tokens=NEW_TOKENS, on_token=lambda _: times.append(time.perf_counter()))]
    requests += [engine.submit([2 + row], max_new_tokens=NEW_TOKENS) for row in range(batch - 1)]
    engine.resume()
    for request in requests:
        request.result()
    return 1e3 * statistics.median(later - earlier for earlier, later in pairwise(times))


def _cells(name: str, weights: str, device: torch.device) -> tuple[bool, list[str]]:
    on_cpu, prompts, errors, times = small_model(name), list(map(prompt, PROMPT_LENGTHS)), [], []
    model = on_device(on_cpu, weights, device)
    for graphs in (True, False):
        with Engine(model, frozen=True, max_batch=max(BATCHES), graphs=graphs, speculate=False) as engine:
            requests = [engine.submit(each, max_new_tokens=NEW_TOKENS, logprobs=0) for each in prompts]
            errors.append(error(on_cpu, prompts, requests))
            is_missing = graphs and not engine.status().graph_batch_sizes
            times += ["not captured" if is_missing else f"{_step_milliseconds(engine, size):.2f}" for size in BATCHES]
    cells = [f"{each:.3f}" + ("" if each <= TOLERANCE else " TOO LARGE") for each in errors]
    return all(each <= TOLERANCE for each in errors) and "not captured" not in times, cells + times


def write(device: torch.device) -> bool:
    """Print the table as Markdown. Returns whether every model ran in a graph, and within tolerance."""
    print("\nRandom models with published layers, experts and heads, but narrow: their times are mostly launches.")
    print(
        "Errors are the logprobs' mean distance from the CPU's, in standard deviations. Times are of a decode step.\n"
    )
    timed = [f"batch {size} {way}, ms" for way in ("with graphs", "without") for size in BATCHES]
    header = ["layers of", "weights", "error with graphs", "without", *timed]
    print("|", " | ".join(header), "|\n" + "|---" * len(header) + "|")
    verdicts = []
    for name in MODELS:
        for weights in WEIGHTS:
            try:
                agrees, cells = _cells(name, weights, device)
            except (RuntimeError, FloatingPointError) as failure:  # the other rows may still tell something
                agrees, cells = False, ["FAILED: " + " ".join(str(failure).split())]
            print("|", " | ".join([name, weights, *cells]), "|", flush=True)
            verdicts.append(agrees)
    return all(verdicts)
