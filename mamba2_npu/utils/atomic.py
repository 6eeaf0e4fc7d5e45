"""Puts finished files in their place, so that neither a failure nor a kill leaves half of one there."""

import filecmp
import json
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

CONFIGS = ("config.json", "adapter_config.json")  # a folder loads as a model or an adapter only with one of these
HIDDEN = ".saving"  # how the names of all that a save keeps in the folder begin
_JOURNAL = "moves.json"
Moves = Sequence[tuple[Path, Path]]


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


def _is_config(name: str) -> bool:
    return os.path.basename(name) in CONFIGS


def _moves(staging: Path, folder: Path, leaving: Collection[str], arriving: Collection[str]) -> Moves:
    """Configs leave first and arrive last, so a process that is killed in between leaves no mixture that would load."""
    out = [(folder / name, staging.with_name("replaced") / name) for name in sorted(leaving, key=_is_config)[::-1]]
    return out + [(staging / name, folder / name) for name in sorted(arriving, key=_is_config)]


def _undo(moves: Moves) -> None:
    for source, target in reversed(moves):
        if not os.path.lexists(source) and os.path.lexists(target):
            os.replace(target, source)


def _move_all(moves: Moves) -> None:
    """Make every move, or undo those that were made."""
    try:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            os.replace(source, target)
    except BaseException:
        _undo(moves)
        raise


def move_model(staging: Path, folder: Path) -> None:
    """Move what `staging` holds into `folder`, which has none of those names. If that fails, all of it is undone."""
    _flush_tree(staging)
    _move_all(_moves(staging, folder, (), os.listdir(staging)))
    _flush(folder)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with FileLock(lock := folder / f"{HIDDEN}.lock"):
        try:
            yield
        finally:
            lock.unlink(missing_ok=True)


def _clear(work: Path) -> None:
    """Remove a save's hidden folder, after undoing its moves if they are not complete."""
    if (journal := work / _JOURNAL).exists():
        leaving, arriving = json.loads(journal.read_bytes())
        moves = _moves(work / "new", work.parent, leaving, arriving)
        last = moves[-1][1]
        # With a new file in the last place, either this save is complete or another program has saved here since.
        if not last.exists() or any(source == last and not target.exists() for source, target in moves):
            _undo(moves)
            _flush(work.parent)
        journal.unlink()
    shutil.rmtree(work, ignore_errors=True)


def _clear_killed(folder: Path) -> None:
    for work in folder.glob(f"{HIDDEN}-*"):
        if work.is_dir() and not any(work.glob("old/*")):  # there, earlier releases kept the only copies
            with suppress(Timeout), FileLock(work / "lock", timeout=0):
                _clear(work)


def undo_killed_save(folder: Path) -> None:
    """If a save was killed between its renames, put the old files back. One that is still at it is waited for."""
    if any(folder.glob(f"{HIDDEN}-*/{_JOURNAL}")):
        with _locked(folder):
            _clear_killed(folder)


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """An empty folder to fill and then `commit`. It lies inside `folder`: renames work only within one file system."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        with _locked(folder):
            _clear_killed(folder)
            work = Path(tempfile.mkdtemp(prefix=f"{HIDDEN}-", dir=folder))
            stack.enter_context(FileLock(work / "lock"))  # the system releases it if this process is killed
        try:
            (work / "new").mkdir()
            yield work / "new"
        finally:
            if not (work / _JOURNAL).exists():  # first, since on a full disk even the lock may need this room
                shutil.rmtree(work / "new", ignore_errors=True)
            with _locked(folder):
                _clear(work)


def files_under(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def commit(staging: Path, obsolete: Collection[str]) -> None:
    """Move the files of a `staged` folder into place, and remove the `obsolete` ones. That happens whole or not at all.

    Between two renames the folder does not load. If the process is killed there, the next load or save undoes them.
    """
    work, folder, arriving = staging.parent, staging.parents[1], files_under(staging)
    _flush_tree(staging)
    with _locked(folder):
        _clear_killed(folder)
        leaving = sorted(name for name in {*obsolete, *arriving} if (folder / name).is_file())
        changed = [
            name for name in arriving if name not in leaving or not filecmp.cmp(staging / name, folder / name, False)
        ]
        if leaving == arriving and len(changed) <= 1:  # one rename, so other programs too can always load the folder
            for name in changed:
                os.replace(staging / name, folder / name)
        else:
            (draft := work / "draft").write_text(json.dumps([leaving, arriving]))
            _flush(draft)
            draft.rename(work / _JOURNAL)
            _flush(work)
            _move_all(_moves(staging, folder, leaving, arriving))
        _flush(folder)
        (work / _JOURNAL).unlink(missing_ok=True)
