"""What the drop-in leaves out: names that import and then raise, and arguments that are refused."""

from functools import cache
from typing import Any, NoReturn

from torch import nn


@cache
def placeholder(name: str) -> Any:
    """A function that raises or, for a class's name, a class that can be subclassed but not built."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(
            f"mamba2_npu.compat does not implement {name}: it has no tensor parallelism, CUDA graphs or private "
            "kernels. Take the project's path without them, such as process_group=None, cg=False or "
            "use_mem_eff_path=False"
        )

    refuse.__name__ = refuse.__qualname__ = name
    return type(name, (nn.Module,), {"__init__": refuse}) if name[0].isupper() else refuse


def refuse_arguments(function: str, **arguments: object) -> None:
    """Raise for any of these arguments that is neither None nor False."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"mamba2_npu.compat does not implement the argument {name} of {function}")
