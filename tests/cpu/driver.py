"""Builds of the CPU kernels in another process, behind the extension's own `run`."""

import ctypes
import struct
import subprocess
from pathlib import Path

import torch

KERNELS = Path(__file__).parents[2] / "kernels" / "cpu"
FLAGS = ["-std=c++17", "-ffp-contract=fast", "-fno-math-errno", "-Wall", "-Wextra", "-Werror"]
ARM_BUILD = "aarch64-linux-gnu-g++", ["-O2", "-fno-schedule-insns", "-static"]  # optimised as in setup.py
# For each instruction set, a processor of qemu's that has it and no wider one.
ARM_PROCESSORS = {"neon": "cortex-a53", "neon_dotprod": "neoverse-n1", "neon_i8mm": "max,sve=off,pauth=off"}
DTYPE_CODES = {torch.float32: 1, torch.bfloat16: 2, torch.float16: 3, torch.int32: 4, torch.uint8: 5}


def build(program, compiler, flags):
    sources = [Path(__file__).with_suffix(".cpp"), KERNELS / "runtime.cpp", *KERNELS.glob("isa_*.cpp")]
    subprocess.run([compiler, *FLAGS, *flags, f"-I{KERNELS}", *sources, "-lgomp", "-o", program], check=True)
    return program


def span(value):
    """The bytes from a view's first element to its last."""
    if not torch.is_tensor(value) or not value.numel():
        return 0
    return (
        1 + sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
    ) * value.itemsize


def encode(value):
    """A mamba2::Tensor, then its bytes."""
    if not torch.is_tensor(value):
        return struct.pack("11qdq", 0, 0 if value is None else 6, *[0] * 9, value or 0, 0)
    filler = [0] * (4 - value.dim())
    fields = [0, DTYPE_CODES[value.dtype], value.dim(), *value.shape, *filler, *value.stride(), *filler, 0, span(value)]
    return struct.pack("11qdq", *fields) + ctypes.string_at(value.data_ptr(), span(value))


class Driver(subprocess.Popen):
    def __init__(self, *command, stderr=None):
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=stderr)

    def run(self, instruction_set, kernel, threads, inputs, outputs):
        for output in outputs:
            output.fill_(torch.nan if output.is_floating_point() else -1)  # so that an element left unwritten shows
        args = (*inputs, *outputs)
        self.stdin.write(f"{kernel}\n".encode() + struct.pack("2q", threads, len(args)) + b"".join(map(encode, args)))
        self.stdin.flush()
        for value in filter(span, args):
            data = self.stdout.read(span(value))
            assert len(data) == span(value), f"the driver died in {kernel}; its report is on standard error"
            ctypes.memmove(value.data_ptr(), data, len(data))
