"""AscendC kernels and ATB operations."""


def unavailable() -> str | None:
    return "the kernels are not built"
