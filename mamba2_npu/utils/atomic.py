"""Puts finished files in their place, so that neither a failure nor a kill leaves half of one there."""

import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

CONFIGS = ("config.json", "adapter_config.json")  # a folder loads as a model or an adapter only with one of these


def _flush(path: Path) -> None:
    if not path.is_dir():
        with path.open("rb+") as file:  # some file systems report a full disk only now
            os.fsync(file.fileno())
        return
    with suppress(OSError):  # not every system can flush a folder
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _flush_tree(root: Path) -> None:
    for path in (*root.rglob("*"), root):
        _flush(path)


def move_into_place(source: Path, destination: Path) -> None:
    """Rename a file or a folder, once all of it is on the disk."""
    _flush_tree(source)
    os.replace(source, destination)
    _flush(destination.parent)


def move_model(staging: Path, folder: Path, replaced: Collection[str] = ()) -> None:
    """Move what `staging` holds into `folder`. If that fails, all of it is undone.

    replaced: files of `folder` that must leave first. They go to `old_files(staging)`, for the caller to remove.
    """
    _flush_tree(staging)
    if replaced:
        old_files(staging).mkdir()
    # Configs leave first and arrive last, so a process that is killed here leaves no mixture that would load.
    leaving = sorted(replaced, key=lambda name: name not in CONFIGS)
    arriving = sorted(os.listdir(staging), key=lambda name: name in CONFIGS)
    _move_all(
        [(folder / name, old_files(staging) / name) for name in leaving]
        + [(staging / name, folder / name) for name in arriving]
    )
    _flush(folder)


def old_files(staging: Path) -> Path:
    return staging.with_name("old")


def _move_all(moves: Sequence[tuple[Path, Path]]) -> None:
    """Make every move, or undo those that were made."""
    started = []
    try:
        for source, target in moves:
            started.append((source, target))  # noted first, since Ctrl-C can come just after a move
            os.replace(source, target)
    except BaseException:
        for source, target in reversed(started):
            if not os.path.lexists(source):
                os.replace(target, source)
        raise
