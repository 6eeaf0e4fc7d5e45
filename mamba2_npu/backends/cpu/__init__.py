"""The native CPU back end."""


def unavailable() -> str | None:
    return "the native kernels were not built"


def describe() -> list[str]:
    return []
