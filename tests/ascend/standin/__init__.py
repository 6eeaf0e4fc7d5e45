"""A stand-in for CANN, on which the unmodified torch_npu and all of our host code run without an NPU.

Device memory is host memory, and a stream runs each piece of work at once. AscendC kernels run on the emulator, ATB's
operations in src/atb.cpp, and torch's built-in ops on the CPU.
"""
