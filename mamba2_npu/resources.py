"""Where the recipes and kernel sources that ship with the package are."""

from pathlib import Path
from typing import Literal


def data_dir(name: Literal["configs", "kernels"]) -> Path:
    """The folder inside an installed package, or beside the package in a checkout."""
    package = Path(__file__).parent
    return package / name if (package / name).is_dir() else package.parent / name
