"""Makes `import mamba_ssm` and `import causal_conv1d` give the modules that `names.py` describes."""

import sys
import warnings
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.metadata import Distribution
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from .names import IMPLEMENTED, PACKAGES, UNIMPLEMENTED
from .unimplemented import placeholder


class DropInModule(ModuleType):
    """One of upstream's modules. Our code behind a name is imported when the name is first used."""

    def __init__(self, name: str) -> None:
        super().__init__(name, "Provided by mamba2_npu.compat.")
        self.__spec__, self.__path__, self.__package__ = ModuleSpec(name, None, is_package=True), [], name
        self.__all__ = [each for each in self._names() if not each.startswith("_")]

    def _names(self) -> list[str]:
        return [*IMPLEMENTED.get(self.__name__, ()), *UNIMPLEMENTED.get(self.__name__, "").split()]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._names()]

    def __getattr__(self, name: str) -> Any:
        if source := IMPLEMENTED.get(self.__name__, {}).get(name):
            module, _, own_name = source.partition(".")
            return getattr(import_module(f".{module}", __package__), own_name or name)
        if name in self._names():
            return placeholder(name)
        raise AttributeError(f"module {self.__name__!r}, as mamba2_npu.compat provides it, has no attribute {name!r}")


def entry_folder(package: str) -> str:
    """The folder that holds `package`'s metadata and, on another process's path, provides the package there."""
    return str(Path(__file__).parent / "entries" / f"for_{package}")


def _forget(package: str) -> None:
    for name in [name for name in sys.modules if name.partition(".")[0] == package]:
        del sys.modules[name]


def _add_module(name: str) -> ModuleType:
    if name not in sys.modules:
        sys.modules[name] = DropInModule(name)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(_add_module(parent), child, sys.modules[name])
    return sys.modules[name]


def provide(package: str) -> None:
    """Put our modules in the place of `package` and all under it."""
    _forget(package)
    metadata = Distribution.at(Path(entry_folder(package), f"{package}.dist-info"))
    vars(_add_module(package))["__version__"] = metadata.version
    for name in (*IMPLEMENTED, *UNIMPLEMENTED):
        if name.partition(".")[0] == package:
            _add_module(name)


def _installed_at(package: str) -> str | None:
    """Where another package of this name is. A bare folder without `__init__.py` is not one."""
    if package in sys.modules:
        return getattr(sys.modules[package], "__file__", None) or "sys.modules"
    spec = find_spec(package)
    if spec is None or spec.origin is None or Path(spec.origin).parent == Path(entry_folder(package)):
        return None
    return spec.origin


def install(force: bool = False) -> list[str]:
    """Make `import mamba_ssm` and `import causal_conv1d` give ours, here and in `multiprocessing`'s children.

    A package of either name that is already installed stays, with a warning, unless `force` is true.
    Returns the names that now give ours.
    """
    provided = []
    for package in PACKAGES:
        if not isinstance(sys.modules.get(package), DropInModule):
            if not force and (place := _installed_at(package)):
                warnings.warn(
                    f"{package} is installed ({place}) and stays in use; to hide it, call "
                    "mamba2_npu.compat.install(force=True) or give python -m mamba2_npu.compat --force",
                    stacklevel=2,
                )
                continue
            provide(package)
        if entry_folder(package) not in sys.path:  # a spawned child gets its parent's path, but not its modules
            sys.path.insert(0 if force else len(sys.path), entry_folder(package))
        provided.append(package)
    return provided


def uninstall() -> None:
    """Undo `install`. Names that were already imported keep working."""
    for package in PACKAGES:
        if isinstance(sys.modules.get(package), DropInModule):
            _forget(package)
        sys.path[:] = [folder for folder in sys.path if folder != entry_folder(package)]
