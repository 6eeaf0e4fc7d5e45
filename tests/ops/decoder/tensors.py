"""What the checks of the decoder's ops share. Each draws its values on the CPU and keeps them there for its oracle."""

import math
from itertools import accumulate

import torch

from tests.closeness import assert_close, assert_identical
from tests.ops.samples import scattered

# With three dtypes and three layouts, each check meets every one of both.
FORMATS = [(torch.float32, "contiguous"), (torch.bfloat16, "sliced"), (torch.float16, "reversed")]


def integers(values):
    return torch.tensor(values, dtype=torch.int32)


def boundaries(lengths):
    return integers(list(accumulate(lengths, initial=0)))


def placed(target, layout, *values):
    """Copies on the target's device."""
    return [None if value is None else scattered(value.clone().to(target.device), layout) for value in values]


def assert_output(actual, expected, dtype, times=1):
    """It is as its fake kernel says, and close to `expected`."""
    assert actual.dtype == dtype and actual.is_contiguous()
    assert_close(actual, expected, dtype, times=times)


def assert_same_or_unused(actual, expected, dtype):
    """Where `expected` holds a NaN, nothing was to be written."""
    actual, unused = actual.cpu(), expected.isnan()
    assert_identical(actual.isnan(), unused)
    assert_close(actual.masked_fill(unused, 0), expected.masked_fill(unused, 0), dtype)


def spoil(values, rows):
    """NaN and both infinities, in turn."""
    poison = torch.tensor([math.nan, math.inf, -math.inf], dtype=values.dtype)
    values[rows] = poison[torch.arange(values[rows].numel()) % 3].view(values[rows].shape)
