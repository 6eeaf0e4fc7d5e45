"""A checkpoint lists its files, so that a run can tell a complete one, and its own files from the user's."""

import json
from collections.abc import Collection
from pathlib import Path

INVENTORY = "inventory.json"


def file_sizes(checkpoint: Path) -> dict[str, int]:
    files = (path for path in sorted(checkpoint.rglob("*")) if path.is_file() and path != checkpoint / INVENTORY)
    return {path.relative_to(checkpoint).as_posix(): path.stat().st_size for path in files}


def read_inventory(checkpoint: Path) -> dict[str, int] | None:
    try:
        return json.loads((checkpoint / INVENTORY).read_bytes())
    except (OSError, ValueError):
        return None


def write_inventory(checkpoint: Path, only: Collection[str] | None = None) -> None:
    sizes = {name: size for name, size in file_sizes(checkpoint).items() if only is None or name in only}
    (checkpoint / INVENTORY).write_text(json.dumps(sizes, indent=2) + "\n")


def find_missing_file(checkpoint: Path) -> str | None:
    """Says which file is missing or cut short, and so keeps the checkpoint from being resumed exactly."""
    listed, sizes = read_inventory(checkpoint), file_sizes(checkpoint)
    if listed is None:
        return f"{INVENTORY} is missing"
    for name, size in listed.items():
        if name not in sizes:
            return f"{name} is missing"
        if sizes[name] != size:
            return f"{name} has {sizes[name]:,} bytes and not {size:,}"
    return None


def holds_only_its_own_files(checkpoint: Path) -> bool:
    listed, sizes = read_inventory(checkpoint), file_sizes(checkpoint)
    return listed is not None and sizes.items() <= listed.items()
