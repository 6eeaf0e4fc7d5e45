"""How people name a GGUF model, and which files such a name stands for."""

import re
from collections.abc import Iterable

SUFFIX = ".gguf"
_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.DOTALL)
_ON_HUB = re.compile(
    r"(?:(?:https://)?(?:hf|huggingface)\.co/)?(\w[\w-]*/\w[\w.-]*)(?::([\w.-]+)|/((?:\w[\w.+-]*/)*\w[\w.+-]*\.gguf))"
)
_NOT_A_MODEL = re.compile(r"(^|[/._-])(mmproj|imatrix)[^/]*$|(^|/)mtp-[^/]*$", re.IGNORECASE)


def on_hub(name: str) -> tuple[str, str] | None:
    """The repository, and the file or type in it, of "owner/name/file.gguf" or "owner/name:Q4_K_M"."""
    return None if (match := _ON_HUB.fullmatch(name)) is None else (match[1], match[2] or match[3])


def part_names(name: str) -> list[str]:
    """All the files of the model that this one belongs to, in order."""
    if (part := _PART.fullmatch(name)) is None:
        return [name]
    return [f"{part[1]}-{number:05}-of-{part[3]}{SUFFIX}" for number in range(1, int(part[3]) + 1)]


def models_among(files: Iterable[str]) -> list[str]:
    """The first file of each model."""
    return sorted({part_names(name)[0] for name in files if name.endswith(SUFFIX) and not _NOT_A_MODEL.search(name)})


def chosen_model(source: str, models: list[str], kind: str | None) -> str:
    """The only one, or the only one of this type."""
    ending = re.compile(rf"(^|[/._-]){re.escape(kind or '')}(-00001-of-\d{{5}})?\.gguf$", re.IGNORECASE)
    matches = [name for name in models if kind is None or ending.search(name)]
    if len(matches) != 1:
        found = f"{len(matches)} GGUF models" + (f" of the type {kind}" if kind else "")
        choices = f"; name one as {source}/FILE, from {', '.join(matches or models)}" if models else ""
        raise (ValueError if matches else FileNotFoundError)(f"{source} has {found}{choices}")
    return matches[0]
