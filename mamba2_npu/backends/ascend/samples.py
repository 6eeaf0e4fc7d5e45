"""Arguments for each kernel, on which a device's results are compared with the portable back end's."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import CHUNK_LENGTH, packing, portable

CHUNK = CHUNK_LENGTH["npu"]
TAPS = 4


class Sizes(NamedTuple):
    batch: int
    length: int
    heads: int
    headdim: int
    groups: int
    d_state: int
    extras: bool  # whether the optional inputs are there, and activations are views


# Nothing is a multiple of a tile, and every option is on.
RAGGED = Sizes(batch=2, length=CHUNK + 11, heads=6, headdim=24, groups=2, d_state=20, extras=True)
# The head and state of the published models, over several chunks.
TYPICAL = Sizes(batch=1, length=3 * CHUNK, heads=8, headdim=64, groups=1, d_state=128, extras=False)
# Enough heads that each core of the scan takes several at once.
MANY_HEADS = Sizes(batch=5, length=9, heads=96, headdim=8, groups=2, d_state=8, extras=True)
# For the fused scan: more chunks than a core takes at once, and enough rows that each block has several tasks.
LONG_RAGGED = Sizes(batch=1, length=8 * CHUNK + 11, heads=3, headdim=64, groups=1, d_state=64, extras=True)
MANY_TASKS = Sizes(batch=24, length=9, heads=12, headdim=64, groups=3, d_state=64, extras=True)
# On this few blocks, each has the work that it has in a real model's call: many tasks, of many heads and whole chunks.
CROWDED = Sizes(batch=1, length=9 * CHUNK + 11, heads=8, headdim=64, groups=1, d_state=128, extras=True)
CROWDED_BLOCKS = 2
# The other published heads and states: one narrow slice, two unequal ones, and two whole ones of the widest state.
NARROW_HEADS = Sizes(batch=1, length=CHUNK + 11, heads=2, headdim=32, groups=1, d_state=64, extras=True)
UNEVEN_HEADS = Sizes(batch=1, length=2 * CHUNK + 11, heads=2, headdim=80, groups=1, d_state=128, extras=True)
WIDE_HEADS = UNEVEN_HEADS._replace(headdim=128, d_state=256)
# For the cube cores' convolution: a whole strip and a narrow one, each of more tiles than are under way at once.
MANY_TILES = Sizes(batch=2, length=5 * CHUNK + 11, heads=3, headdim=16, groups=1, d_state=16, extras=True)
# The sizes that are kept to a few blocks, so that each has several tasks.
BLOCKS = {CROWDED: CROWDED_BLOCKS, UNEVEN_HEADS: 1, WIDE_HEADS: 1, MANY_TILES: 1}
# Enough rows that each core takes several tiles, and rows too wide for one.
MANY_ROWS = Sizes(batch=13, length=128, heads=4, headdim=32, groups=1, d_state=128, extras=False)
WIDE_ROWS = Sizes(batch=1, length=3, heads=130, headdim=64, groups=1, d_state=8, extras=False)
# Nemotron 3 Nano's width, on rows enough for every core. CANN chooses its kernels by size.
REAL = Sizes(batch=8, length=16, heads=42, headdim=64, groups=1, d_state=128, extras=False)
# CANN's quantised GEMM has other kernels for a decode step.
FEW_ROWS = [RAGGED._replace(length=3), TYPICAL._replace(length=1)]
# A layer of mamba2-130m, decoding for a few batch sizes, and from one token up to a training batch.
_LAYER = Sizes(batch=1, length=1, heads=24, headdim=64, groups=1, d_state=128, extras=False)
DECODE_SIZES = [_LAYER._replace(batch=batch) for batch in (1, 16, 128)]
TIMED_SIZES = [
    _LAYER._replace(batch=batch, length=length) for batch, length in ((1, 1), (16, 1), (1, 128), (1, 1024), (4, 2048))
]


class Samples:
    """One method for each kernel, which returns its arguments. Equal settings give equal values."""

    def __init__(self, sizes: Sizes, dtype: torch.dtype, device: torch.device) -> None:
        self.sizes, self.dtype, self.device = sizes, dtype, device
        self.generator = torch.Generator().manual_seed(0)
        self.rows = sizes.batch * sizes.length
        self.inner = sizes.heads * sizes.headdim
        self.conv_width = self.inner + 2 * sizes.groups * sizes.d_state
        self.chunked = (sizes.batch, -(-sizes.length // CHUNK), CHUNK, sizes.heads)
        self.state_shape = (sizes.heads, sizes.headdim, sizes.d_state)

    def random(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(dtype).to(self.device)

    def activation(self, *shape: int) -> Tensor:
        if not self.sizes.extras:
            return self.random(*shape, dtype=self.dtype)
        return self.random(*shape[:-1], shape[-1] + 5, dtype=self.dtype)[..., 3:-2]

    def optional(self, value: Tensor) -> Tensor | None:
        return value if self.sizes.extras else None

    def _documents(self) -> Tensor | None:
        share = min(0.04, 4 / self.sizes.length)  # in a long row, some chunks must pass their state on
        starts = torch.rand(self.sizes.batch, self.sizes.length, generator=self.generator) < share
        starts[:, 0] = False
        return self.optional(starts.cumsum(1).int().to(self.device))

    def chunk_cumsum_fwd(self) -> tuple[Any, ...]:
        heads = self.sizes.heads
        mask = self.optional((self.random(*self.chunked[:3], 1) > -1).float().expand(self.chunked))
        return -self.random(heads).exp(), self.activation(*self.chunked), self.random(heads) - 3, mask, 0.0, 1e7

    def chunk_cumsum_bwd(self) -> tuple[Any, ...]:
        batch, chunks, _, heads = self.chunked
        d_last = self.optional(self.random(batch, chunks, 1, heads))
        return self.random(*self.chunked), self.random(*self.chunked), d_last, *self.chunk_cumsum_fwd()

    def causal_conv_fwd(self) -> tuple[Any, ...]:
        batch, length, width = self.sizes.batch, self.sizes.length, self.conv_width
        lengths = (length - torch.arange(batch) * 7 % length).int().to(self.device)
        return (
            self.activation(batch, length, width),
            self.random(width, TAPS, dtype=self.dtype),
            self.optional(self.random(width, dtype=self.dtype)),
            self.optional(self.random(batch, TAPS - 1, width)),
            self._documents(),
            self.optional(lengths),
            True,
        )

    def causal_conv_bwd(self) -> tuple[Any, ...]:
        batch, length, width = self.sizes.batch, self.sizes.length, self.conv_width
        d_final = self.optional(self.random(batch, TAPS - 1, width))
        return self.activation(batch, length, width), d_final, *self.causal_conv_fwd()

    def cube_conv_fwd(self) -> tuple[Any, ...]:
        x, weight, *others = self.causal_conv_fwd()
        return x, self.random(*weight.shape) if self.sizes.extras else weight, *others  # fp32, as under autocast

    def cube_conv_bwd(self) -> tuple[Any, ...]:
        x, weight, bias, _, *others = self.cube_conv_fwd()
        return self.activation(*x.shape), None, x, weight, bias, None, *others

    def scan_fwd(self) -> tuple[Any, ...]:
        batch, length, heads, headdim, groups, d_state, _ = self.sizes
        A, *others = self.chunk_cumsum_fwd()
        dt, dacs, _ = portable.chunk_cumsum_fwd(A, *others)
        x = self.activation(batch, length, self.inner).unflatten(2, (heads, headdim))
        B, C = (self.activation(batch, length, groups * d_state).unflatten(2, (groups, d_state)) for _ in "BC")
        state = self.optional(self.random(batch, *self.state_shape))
        return x, dt, dacs, A, B, C, self.optional(self.random(heads)), state, self._documents()

    def scan_bwd(self) -> tuple[Any, ...]:
        x, *others = self.scan_fwd()
        d_final = self.optional(self.random(self.sizes.batch, *self.state_shape))
        return self.random(*x.shape, dtype=self.dtype), d_final, x, *others

    def selective_scan_fwd(self) -> tuple[Any, ...]:
        """Without the extras it has Mamba-1's own d_state and its one group."""
        batch, length, _, _, groups, d_state, extras = self.sizes
        groups, d_state = (groups, d_state) if extras else (1, 16)
        x, dt, z = (self.activation(batch, length, self.inner) for _ in range(3))
        B, C = (self.activation(batch, length, groups * d_state).unflatten(2, (groups, d_state)) for _ in "BC")
        A, D, dt_bias = -self.random(self.inner, d_state).exp(), self.random(self.inner), self.random(self.inner) - 3
        state, mask = self.random(batch, self.inner, d_state), (self.random(batch, length) > -1).int()
        return x, dt, A, B, C, D, z, dt_bias, self.optional(state), self.optional(mask), self._documents(), True

    def selective_scan_bwd(self) -> tuple[Any, ...]:
        x, dt, A, *others = self.selective_scan_fwd()
        return self.activation(*x.shape), self.optional(self.random(len(x), *A.shape)), x, dt, A, *others

    def gated_norm_fwd(self) -> tuple[Any, ...]:
        x, z = (self.activation(self.rows, self.inner) for _ in "xz")
        weight = self.random(self.inner, dtype=self.dtype)
        return x, z, weight, 1e-5, self.inner // self.sizes.groups, self.sizes.extras

    def gated_norm_bwd(self) -> tuple[Any, ...]:
        return self.activation(self.rows, self.inner), *self.gated_norm_fwd()

    def plain_norm_fwd(self) -> tuple[Any, ...]:
        """For `gated_norm_fwd`: no gate, and one group."""
        weight = self.random(self.inner, dtype=self.dtype)
        return self.activation(self.rows, self.inner), None, weight, 1e-2, self.inner, False

    def plain_norm_bwd(self) -> tuple[Any, ...]:
        return self.activation(self.rows, self.inner), *self.plain_norm_fwd()

    def gate_fwd(self) -> tuple[Any, ...]:
        """For `gated_norm_fwd`: no norm."""
        x, z, *_ = self.gated_norm_fwd()
        return x, z, None, 1e-5, self.inner, False

    def gate_bwd(self) -> tuple[Any, ...]:
        return self.activation(self.rows, self.inner), *self.gate_fwd()

    def step(self) -> tuple[Any, ...]:
        heads, width = self.sizes.heads, self.conv_width
        batch = self.sizes.batch + self.sizes.extras
        slots = torch.arange(batch - 2, -2, -1, dtype=torch.int32).to(self.device)  # reversed, and the last is idle
        return (
            self.activation(batch, width),
            self.activation(batch, heads),
            self.random(batch, TAPS - 1, width),
            self.random(batch, *self.state_shape),
            self.random(width, TAPS, dtype=self.dtype),
            self.optional(self.random(width, dtype=self.dtype)),
            self.random(heads),
            self.random(heads) - 1,
            self.optional(self.random(heads)),
            self.optional(slots),
            0.0,
            1e7,
        )

    def quantized(self, shape: tuple[int, ...], bits: int, group: int, zeros: bool = False) -> tuple[Tensor, Tensor]:
        """The words and scales of a weight [..., O, I]."""
        *rows, inputs = shape
        words = torch.randint(-(2**31), 2**31, (*rows, inputs * bits // 32), generator=self.generator)
        scales = torch.randn(*rows, inputs // group, generator=self.generator) / 2**bits
        points = torch.randint(-8, 8, scales.shape, generator=self.generator).half() if zeros else None
        packed, scales = packing.to_npu_form(words.int(), scales.half(), bits, points)
        return packed.to(self.device), scales.to(self.device, self.dtype if group > packing.GROUP else torch.float16)

    def quantized_linear_fwd(self, bits: int, group: int | None, is_stacked: bool, zeros: bool) -> tuple[Any, ...]:
        """With extras, the weight starts inside its storage, as an expert or a later piece of a long head does."""
        inputs, skipped = (self.inner // 128 + 1) * 128, int(self.sizes.extras)
        outputs = self.conv_width + self.sizes.heads * skipped
        shape = (skipped + 1, outputs, inputs) if is_stacked else (outputs + 8 * skipped, inputs)
        at = skipped if is_stacked else slice(8 * skipped, None)
        packed, scales = self.quantized(shape, bits, group or inputs, zeros)
        bias = self.optional(self.random(outputs, dtype=self.dtype))
        return self.activation(self.rows, inputs), packed[at], scales[at], bias, outputs, 0

    def gemm(self, bias: bool, transpose_a: bool, transpose_b: bool) -> tuple[Any, ...]:
        """For `atb.gemm`."""
        rows, inner, columns = self.rows, self.inner, self.conv_width + self.sizes.heads
        a = self.activation(*((inner, rows) if transpose_a else (rows, inner)))
        b = self.random(*((columns, inner) if transpose_b else (inner, columns)), dtype=self.dtype)
        return a, b, self.random(columns, dtype=self.dtype) if bias else None, transpose_a, transpose_b
