"""The output folder. Files are staged, flushed and then renamed, so a kill never leaves half of one."""

import itertools
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..utils.atomic import CONFIGS, move_into_place, move_model
from .checkpoints import find_missing_file, holds_only_its_own_files, write_inventory

FORMAT = 2
MANIFEST = "run.json"
LOCK = ".mamba2-npu.lock"
SCRATCH = ".mamba2-npu-scratch"
MERGED = "merged"
ADAPTER_CONFIG = "adapter_config.json"
_LOGS = (".log", ".out", ".err")  # a shell or a scheduler makes these before the command starts


def _stamp(path: Path) -> list[int]:
    return [path.lstat().st_size, path.lstat().st_mtime_ns]


def manifest_of_model(model: str) -> dict[str, Any]:
    """The manifest of the run whose result, merged model or checkpoint this is, if any."""
    path = Path(model).expanduser().resolve()
    is_inside = re.fullmatch(rf"{MERGED}|checkpoint-\d+", path.name)
    return RunFolder(path).manifest() or (RunFolder(path.parent).manifest() if is_inside else None) or {}


class RunFolder:
    """`run.json` says which run a folder holds and how far it got: training, saving or finished."""

    def __init__(self, path: str | Path, say: Callable[[str], None] = print) -> None:
        self.path, self.say = Path(path).expanduser(), say
        self.staging = self.path / SCRATCH / "staging"
        self.tokens = self.path / SCRATCH / "tokens"

    def manifest(self) -> dict[str, Any] | None:
        try:
            manifest = json.loads((self.path / MANIFEST).read_bytes())
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
            return None
        if not isinstance(manifest, dict) or "mamba2_npu_run" not in manifest:
            return None
        if manifest["mamba2_npu_run"] > FORMAT:
            raise ValueError(f"{self.path} was written by a later release of mamba2-npu")
        return manifest

    def started_run(self) -> dict[str, Any]:
        """The manifest of a run that has left more than its manifest, which other settings could replace."""
        return (self.manifest() or {}) if self.path.is_dir() and self._contents() != {MANIFEST} else {}

    def _write_manifest(self, manifest: dict[str, Any]) -> None:
        draft = self.path / SCRATCH / MANIFEST
        draft.parent.mkdir(exist_ok=True)
        draft.write_text(json.dumps({"mamba2_npu_run": FORMAT} | manifest, indent=2) + "\n")
        move_into_place(draft, self.path / MANIFEST)

    def _contents(self) -> set[str]:
        names = {path.name for path in self.path.iterdir()} if self.path.exists() else set()
        return {name for name in names - {LOCK, SCRATCH} if not name.endswith(_LOGS)}

    def _refusal(self, reason: str) -> FileExistsError:
        return FileExistsError(f"{self.path} {reason}. It is left as it is; choose another --output-dir")

    @contextmanager
    def locked(self) -> Iterator[None]:
        if self.path.is_file():
            raise self._refusal("is a file")
        if self._contents() and self.manifest() is None:
            raise self._refusal(f"already holds {min(self._contents())}, and no run of this command")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / LOCK).acquire(timeout=0)
        except Timeout:
            raise self._refusal("is in use by a run that is still going") from None
        with lock:
            yield

    def claim(self, identity: dict[str, Any], recipe: dict[str, Any]) -> dict[str, Any]:
        """Return the manifest of the run with this identity, starting a new run if the folder holds none."""
        identity = json.loads(json.dumps(identity))
        manifest = self.manifest()
        if manifest is not None:
            manifest["identity"]["trainer"].pop("fsdp_config", None)  # older runs stored it, but it may change
            manifest["identity"].setdefault("quantize", None)  # older runs lack it
            # Only the keys that both have count, so that a later release can add or drop some.
            changed = [key for key, value in manifest["identity"].items() if identity.get(key, value) != value]
            if changed and self._contents() != {MANIFEST}:
                details = (f"{key} was {manifest['identity'][key]} and is now {identity.get(key)}" for key in changed)
                raise self._refusal(f"holds another run: {'; '.join(details)}")
            has_model = any(name in CONFIGS or name.endswith((".safetensors", ".bin")) for name in self._contents())
            if manifest["status"] == "training" and has_model:
                raise self._refusal("holds a model that this run did not write")
            if manifest["status"] == "finished" and self._contents().isdisjoint(CONFIGS):
                raise self._refusal("holds a finished run whose model has been removed")
            if not changed and (manifest["mamba2_npu_run"] == FORMAT or self.started_run()):
                return manifest
        self.remove_scratch()
        manifest = {"status": "training", "identity": identity, "recipe": recipe}
        self._write_manifest(manifest)
        return manifest

    def fresh_staging(self) -> Path:
        shutil.rmtree(self.staging, ignore_errors=True)
        self.staging.mkdir(parents=True)
        return self.staging

    def checkpoints(self) -> dict[int, Path]:
        """The checkpoints by step, oldest first."""
        matches = (re.fullmatch(r"checkpoint-(\d+)", name) for name in self._contents())
        return dict(sorted((int(match[1]), self.path / match[0]) for match in matches if match))

    def checkpoint_to_resume(self) -> Path | None:
        newest = next(reversed(self.checkpoints().values()), None)
        if newest is not None and (problem := find_missing_file(newest)):
            raise self.cannot_resume(problem)
        return newest

    def cannot_resume(self, problem: str) -> ValueError:
        *earlier, newest = self.checkpoints().values()
        instead = f"resume from {earlier[-1].name}" if earlier else "start again"
        return ValueError(f"{newest} is incomplete: {problem}. Restore it, or move the folder away to {instead}")

    def add_checkpoint(self, staged: Path) -> None:
        write_inventory(staged)
        self._set_aside(staged.name)
        move_into_place(staged, self.path / staged.name)

    def prune_checkpoints(self, keep: int) -> None:
        """A checkpoint that the user has added to or changed stays."""
        for checkpoint in list(self.checkpoints().values())[:-keep]:
            if not checkpoint.is_symlink() and holds_only_its_own_files(checkpoint):
                shutil.rmtree(checkpoint.rename(self.fresh_staging() / checkpoint.name))

    def _set_aside(self, name: str) -> None:
        """Rename what the user has put where the run must write."""
        if os.path.lexists(path := self.path / name):
            names = (self.path / f"{path.stem}.kept-{number}{path.suffix}" for number in itertools.count(1))
            kept = path.rename(next(name for name in names if not os.path.lexists(name)))
            self.say(f"The run writes its own {name}, so the one that was there is now {kept}")

    def publish(self, results: dict[str, Any]) -> None:
        """Move the staged model in. Its config goes last, so the folder cannot be loaded until it is complete."""
        manifest = self.manifest() or {}
        staged = sorted(self.staging.iterdir(), key=lambda path: path.name in CONFIGS)
        stamps = manifest.pop("saving", {})
        for path in (self.path / each.name for each in reversed(staged)):
            if path.exists() and _stamp(path) == stamps.get(path.name):  # a killed attempt left it
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            self._set_aside(path.name)
        self._write_manifest(manifest | {"status": "saving", "saving": {path.name: _stamp(path) for path in staged}})
        move_model(self.staging, self.path)
        self._write_manifest(manifest | {"status": "finished", "results": results})

    def has_merged(self) -> bool:
        return "merged" in (self.manifest() or {}) and (self.path / MERGED / CONFIGS[0]).exists()

    def record_merged(self) -> None:
        self._write_manifest((self.manifest() or {}) | {"merged": True})

    def publish_merged(self) -> None:
        self._set_aside(MERGED)
        self.record_merged()
        move_into_place(self.staging, self.path / MERGED)

    def point_adapter_at(self, base: str) -> None:
        """Record where the finished adapter's base model is now."""
        path, draft = self.path / ADAPTER_CONFIG, self.fresh_staging() / ADAPTER_CONFIG
        config = json.loads(path.read_bytes())
        if config["base_model_name_or_path"] != base:
            draft.write_text(json.dumps(config | {"base_model_name_or_path": base}, indent=2) + "\n")
            move_into_place(draft, path)

    def remove_scratch(self) -> None:
        shutil.rmtree(self.path / SCRATCH, ignore_errors=True)
