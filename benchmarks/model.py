"""mamba2-130m's prefill and decoding against transformers and the floors."""

import copy
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
import transformers
from torch import nn

from mamba2_npu import Engine, ops
from mamba2_npu.hf.loading import model_config, new_model

from .engine import decode_rate
from .harness import seconds, take_turns
from .layer import DEFAULT_CHUNK, STOCK, STOCK_BEST
from .table import Row, Timings

MODEL, NEW_TOKENS, SEQUENCES, BEST_CHUNK = "mamba2-130m", 64, 8, 64


def stock_model(model: nn.Module) -> nn.Module:
    config = transformers.Mamba2Config(**model_config(MODEL).to_dict() | {"model_type": "mamba2"})
    stock = transformers.Mamba2ForCausalLM(config)
    stock.load_state_dict(model.state_dict())
    return stock.to(model.device).eval()


class TokenClock(transformers.generation.BaseStreamer):
    """When each token reached the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        """The last token has been put already."""


def decode_seconds(model: nn.Module, new_tokens: int) -> float:
    """Through `generate`, without the prompt."""
    clock, prompt = TokenClock(), torch.randint(1, 30000, (1, 8), device=model.device)
    model.generate(prompt, streamer=clock, max_new_tokens=new_tokens + 1, do_sample=False, eos_token_id=None)
    return clock.times[-1] - clock.times[-1 - new_tokens]


class Contest:
    def __init__(self, device: str, rounds: int) -> None:
        self.device, self.rounds = device, rounds
        self.model = new_model(MODEL).to(device).eval()
        self.half, self.stock = copy.deepcopy(self.model).bfloat16(), stock_model(self.model)
        mixers = [layer.mixer for layer in self.model.backbone.layers]
        self.weights = [projection.weight for mixer in mixers for projection in (mixer.in_proj, mixer.out_proj)]

    def ids(self, length: int) -> torch.Tensor:
        return torch.randint(1, 50000, (1, length), device=self.device)

    def timed(self, **contenders: Callable[[], object]) -> dict[str, Callable[[], float]]:
        return {name: partial(seconds, torch.no_grad()(work), self.device) for name, work in contenders.items()}

    def prefill(self, length: int) -> Iterator[Row]:
        ids = self.ids(length)
        inputs = {
            weight.shape[1]: torch.randn(length, weight.shape[1], device=self.device) for weight in self.weights[:2]
        }
        head = self.model.lm_head.weight

        def floor() -> None:
            for weight in self.weights:
                F.linear(inputs[weight.shape[1]], weight)
            F.linear(inputs[head.shape[1]][-1:], head)

        def stock(chunk: int) -> None:
            for layer in self.stock.backbone.layers:
                layer.mixer.chunk_size = chunk
            self.stock(ids, logits_to_keep=1)

        contenders = self.timed(
            floor=floor,
            fp32=lambda: self.model(ids, logits_to_keep=1),
            bf16=lambda: self.half(ids, logits_to_keep=1),
            **{STOCK: partial(stock, DEFAULT_CHUNK), STOCK_BEST: partial(stock, BEST_CHUNK)},
        )
        timings = Timings(f"prefill of {length} tokens", take_turns(contenders, self.rounds), length)
        yield from timings.time("fp32", "floor") + timings.time("bf16", "fp32")
        yield from timings.speed("fp32", STOCK) + timings.speed("fp32", STOCK_BEST)

    def decode(self) -> Iterator[Row]:
        weights = [*self.weights, self.model.lm_head.weight]
        inputs = [torch.randn(1, weight.shape[1], device=self.device) for weight in weights]
        flat = torch.cat([weight.detach().flatten() for weight in weights])

        contenders = self.timed(
            sums=lambda: [flat.sum() for _ in range(NEW_TOKENS)],
            products=lambda: [list(map(ops.linear, inputs, weights)) for _ in range(NEW_TOKENS)],
        )
        for name, model in {"fp32": self.model, STOCK: self.stock}.items():
            contenders[name] = partial(decode_seconds, model, NEW_TOKENS)
        measured = take_turns(contenders, 2 * self.rounds)
        measured["streaming the weights"] = min(measured["sums"], measured["products"])
        timings = Timings("decode through `generate`", measured, NEW_TOKENS)
        yield from timings.time("fp32", "streaming the weights")
        yield from timings.speed("fp32", STOCK)

    def decode_many(self) -> Iterator[Row]:
        tokens = SEQUENCES * NEW_TOKENS
        with Engine(self.model, frozen=True, max_batch=SEQUENCES, speculate=False) as engine:

            def ours(count: int) -> float:
                return tokens / decode_rate(engine, [self.ids(8)[0].tolist() for _ in range(count)], NEW_TOKENS)

            contenders = {"fp32": partial(ours, SEQUENCES), "one sequence": partial(ours, 1)}
            timings = Timings(f"decode in `Engine`, {SEQUENCES} sequences", take_turns(contenders, self.rounds), tokens)
        yield from timings.speed("fp32", "one sequence")


def rows(device: str, rounds: int) -> Iterator[Row]:
    contest = Contest(device, rounds)
    yield from contest.prefill(512)
    yield from contest.prefill(2048)
    yield from contest.decode()
    yield from contest.decode_many()
