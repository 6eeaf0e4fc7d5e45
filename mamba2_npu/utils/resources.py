"""What is installed and where: versions, the recipes and kernel sources that we ship, and the user's cache."""

import os
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Literal


def installed_version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"


def data_dir(name: Literal["configs", "kernels"]) -> Path:
    """The folder inside an installed package, or beside the package in a checkout."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


def cache_dir() -> Path:
    """Where builds and measurements of this machine are kept. It may not exist yet."""
    folder = os.environ.get("MAMBA2_NPU_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "mamba2-npu")
    return Path(folder).expanduser().resolve()
