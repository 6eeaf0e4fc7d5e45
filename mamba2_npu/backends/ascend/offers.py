"""Ways to run the decoder's ops on the device. Where none passed its self-check and takes a call, torch's ops run.

They are not timed against those: they exist to save launches and waits, which a single call's time does not show.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import routing
from .samples import RAGGED, REAL, TYPICAL, Samples, Sizes

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def _first_float_dtype(*args: object) -> torch.dtype:
    return next(arg.dtype for arg in args if isinstance(arg, Tensor) and arg.is_floating_point())


class Offer(NamedTuple):
    """A vendor's op, a kernel of ours, or several in a row. `run`, `reference` and `takes` have the same arguments."""

    name: str  # of its self-checks, one for each dtype; ATB's start with "atb_"
    run: Callable[..., Any]
    reference: Callable[..., Any]  # in torch's own ops; the self-check compares the two
    samples: Sequence[Callable[[Samples], Sequence[Any]]]  # each makes one case's arguments
    takes: Callable[..., bool] = lambda *_: True  # whether a call is within its limits
    dtypes: Sequence[torch.dtype] = FLOATS
    dtype_of: Callable[..., torch.dtype] = _first_float_dtype
    updated: tuple[int, ...] = ()  # the arguments that change in place
    sizes: Sequence[Sizes] = (RAGGED, TYPICAL, REAL)

    def passed(self, dtype: torch.dtype) -> bool:
        return routing.is_usable() and routing.verdicts().get(routing.check_name(self.name, dtype), "") is None

    def serves(self, *args: Any) -> bool:
        return self.passed(self.dtype_of(*args)) and self.takes(*args) and routing.all_strided(args)
