"""What the drop-in leaves out: names that import and then raise, and arguments that are refused."""

from functools import cache
from typing import Any, NoReturn

from torch import nn


def _reason(name: str) -> str:
    if "mamba3" in name.lower():
        return "it belongs to Mamba-3, and only Mamba2 is implemented"
    if name.startswith("_"):
        return "it is private to upstream's own kernels; take the code path that calls the public functions"
    return "the drop-in has only Mamba2's layers, functions and language model; docs/mamba-ssm.md lists them"


def not_implemented(name: str) -> NotImplementedError:
    return NotImplementedError(f"mamba2_npu.compat does not implement {name}: {_reason(name)}")


@cache
def placeholder(name: str) -> Any:
    """A function that raises or, for a class's name, a class that can be subclassed but not used."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise not_implemented(name)

    refuse.__name__ = refuse.__qualname__ = name
    if not name[0].isupper():
        return refuse
    return type(name, (nn.Module,), {"__init__": refuse, "apply": staticmethod(refuse)})


def refuse_arguments(function: str, **arguments: object) -> None:
    """Raise for any of these arguments that is neither None nor False."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"mamba2_npu.compat does not implement the argument {name} of {function}")
