"""`build-ascend --report`: each kernel's and the whole block's error and speed, beside the portable back end's."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...utils.resources import data_dir
from . import checks
from .samples import Samples, Sizes
from .timing import median_milliseconds

SIZES = Sizes(batch=4, length=2048, heads=16, headdim=64, groups=4, d_state=128, extras=False)
ESTIMATES = data_dir("kernels") / "ascend" / "estimates.json"  # written by benchmarks/ascend_estimates.py
ROUNDS = 11
BLOCK_DTYPES = (torch.float32, torch.bfloat16)
BLOCK_ALLOWANCE = 4  # a block chains several kernels, each within its own tolerance

Work = Callable[[], Sequence[Tensor]]
BlockClass = Callable[..., Any]  # `Mamba2Block`, which lies above the back ends and so is passed in


def cases(check: str) -> dict[torch.dtype, checks.Case]:
    """The first of each dtype."""
    return {case.dtype: case for case in reversed(checks.CHECKS[check])}


def row_name(name: str, dtype: torch.dtype) -> str:
    return f"{name} | {str(dtype).removeprefix('torch.')}"


def _row(name: str, error: float, limit: float, pair: Sequence[Work], device: torch.device) -> bool:
    ours, portable = median_milliseconds(pair, device, ROUNDS)
    saved = json.loads(ESTIMATES.read_text())
    estimate = saved["milliseconds"].get(name) if saved["sizes"] == SIZES._asdict() else None
    cells = [name, f"{error:.1e}" + ("" if error <= limit else " TOO LARGE"), f"{estimate:.3f}" if estimate else ""]
    print("|", " | ".join([*cells, f"{ours:.3f}", f"{portable:.3f}", f"{portable / ours:.2f}"]), "|", flush=True)
    return error <= limit


def _kernel_rows(passed: Sequence[str], device: torch.device) -> Iterator[bool]:
    for name in (each for each in passed if each not in checks.OFFERED):
        for dtype, case in cases(name).items():
            error = checks.largest_error(case, SIZES, device)
            pair = case.calls(case.arguments(Samples(SIZES, dtype, device)))
            yield _row(row_name(name, dtype), error, checks.TOLERANCE[dtype], pair, device)


def _block_work(block: Any, x: Tensor) -> dict[str, Work]:
    state = block.init_state(len(x))

    def train() -> Sequence[Tensor]:
        return torch.autograd.grad(block(x).float().square().mean(), [x, *block.parameters()])

    return {
        "block forward": torch.no_grad()(lambda: [block(x)]),
        "block forward and backward": train,
        "block decode step": torch.no_grad()(lambda: [block.step(x[:, 0], state)]),
    }


def _block_rows(block_class: BlockClass, device: torch.device) -> Iterator[bool]:
    d_model = SIZES.heads * SIZES.headdim // 2
    new_block = partial(block_class, d_model, d_state=SIZES.d_state, headdim=SIZES.headdim, ngroups=SIZES.groups)
    for dtype in BLOCK_DTYPES:
        torch.manual_seed(0)
        blocks = [new_block(backend=backend, dtype=dtype).to(device) for backend in ("auto", "portable")]
        blocks[1].load_state_dict(blocks[0].state_dict())
        x = torch.randn(SIZES.batch, SIZES.length, d_model).to(dtype).to(device).requires_grad_()
        ours, portable = (_block_work(block, x) for block in blocks)
        for name in ours:
            error = checks.relative_error(ours[name](), portable[name]())
            limit = BLOCK_ALLOWANCE * checks.TOLERANCE[dtype]
            yield _row(row_name(name, dtype), error, limit, [ours[name], portable[name]], device)


def write(passed: Sequence[str], block_class: BlockClass, device: torch.device) -> bool:
    """Print the report as Markdown, for the checks that `passed`. Returns whether every error is within tolerance."""
    print(f"\n{SIZES}")
    print("Errors are fractions of the largest value. Times are between device events: medians of alternated runs.")
    print("Estimates are a model's, for a 910B3, and leave out the host's time.\n")
    print(
        "| work | dtype | error | estimate, ms | ascend, ms | portable, ms | speed-up |\n|---|---|---|---|---|---|---|"
    )
    with torch.get_device_module(device).device(device):
        return all([*_kernel_rows(passed, device), *_block_rows(block_class, device)])
