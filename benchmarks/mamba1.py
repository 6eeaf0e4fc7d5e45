"""The drop-in's Mamba-1 layer against its projections alone, and against transformers' mixer in plain torch."""

import argparse
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers.models.mamba.modeling_mamba import MambaMixer

from mamba2_npu.compat.mamba1 import Mamba

from .harness import alternate, in_fresh_process, peak_memory_growth, seconds
from .layer import PASSES, STOCK, job
from .table import HEADER, Row, Timings


class Shape(NamedTuple):
    d_model: int
    batch: int
    length: int
    bidirectional: bool


SHAPES = {"mamba-130m": Shape(768, 1, 2048, False), "Vim-Tiny": Shape(192, 32, 197, True)}


class StockLayer(nn.Module):
    """transformers' mixer. It has one direction, so a bidirectional layer is two, of which one reads backwards."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        config = transformers.MambaConfig(hidden_size=shape.d_model)
        self.mixers = nn.ModuleList(MambaMixer(config, layer_idx=0) for _ in range(1 + shape.bidirectional))
        for mixer in self.mixers[1:]:  # Vim's directions share these
            mixer.in_proj, mixer.out_proj = self.mixers[0].in_proj, self.mixers[0].out_proj

    def forward(self, x: Tensor) -> Tensor:
        y = self.mixers[0](x)
        return y if len(self.mixers) == 1 else y + self.mixers[1](x.flip(1)).flip(1)


def our_layer(shape: Shape) -> Mamba:
    return Mamba(shape.d_model, bimamba_type="v2" if shape.bidirectional else "none", if_divide_out=True)


def layer_job(shape: Shape, stock: bool, backward: bool) -> Callable[[], object]:
    layer = StockLayer(shape) if stock else our_layer(shape)
    return job(layer, torch.randn(shape.batch, shape.length, shape.d_model), backward)


def projections(shape: Shape, backward: bool) -> Callable[[], object]:
    """The floor: torch's own products for all of the layer's projections."""
    linears = [module for module in our_layer(shape).children() if isinstance(module, nn.Linear)]
    jobs = [job(each, torch.randn(shape.batch, shape.length, each.in_features), backward) for each in linears]
    return lambda: [each() for each in jobs]


def time_and_memory(shape: Shape, stock: bool, backward: bool, threads: int) -> tuple[float, float]:
    """The seconds and MiB of one call, for a fresh process. transformers' backward takes minutes, so there is one."""
    torch.set_num_threads(threads)
    layer_job(shape._replace(batch=1, length=4), stock, backward)()
    work, taken = layer_job(shape, stock, backward), []
    memory = peak_memory_growth(lambda: taken.append(seconds(work)))
    return taken[0], memory


def rows(name: str, rounds: int, with_stock: bool) -> Iterator[Row]:
    shape = SHAPES[name]
    for backward, direction in PASSES:
        contenders = {"projections": projections(shape, backward), "Mamba": layer_job(shape, False, backward)}
        timings = Timings(f"{name} layer {direction}, {shape.batch} x {shape.length}", alternate(contenders, rounds))
        yield from timings.time("Mamba", "projections")
        if with_stock:
            (_, ours), (timings.seconds[STOCK], theirs) = (
                in_fresh_process(time_and_memory, shape, stock, backward, torch.get_num_threads())
                for stock in (False, True)
            )
            yield from timings.speed("Mamba", STOCK)
            yield Row(timings.work, f"Mamba {ours:.0f} MiB", f"{STOCK} {theirs:.0f} MiB", ours / theirs, "x the memory")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.mamba1", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--no-transformers", action="store_true", help="leave out what takes minutes")
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    print(HEADER)
    for name in args.only:
        for row in rows(name, args.rounds, not args.no_transformers):
            print(row, flush=True)


if __name__ == "__main__":
    main()
