"""A model on the hub: the one commit that a load reads, and its files, from the cache if the hub gives no answer."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import (
    HfApi,
    ResolvedRevision,
    constants,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    is_offline_mode,
    try_to_load_from_cache,
)
from huggingface_hub.errors import (
    FileMetadataError,
    GatedRepoError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
    RevisionResolutionError,
)
from huggingface_hub.utils import httpx
from transformers.utils import CONFIG_NAME

_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")
_FAILURES = (httpx.HTTPError, FileMetadataError, LocalEntryNotFoundError)


class Commit(ResolvedRevision):
    """A revision that has been looked up. It equals the name that was asked for, and `resolved` is its hash.

    failure: why the hub was not asked or did not answer, if so. Then only the cache is read.
    """

    failure: Exception | None = None
    files: list[str] | None = None  # once the hub has listed them

    def __reduce__(self) -> tuple:
        return *super().__reduce__(), {"failure": self.failure and ConnectionError(str(self.failure))}


def hub_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the options that say where files come from, for any `from_pretrained`."""
    chosen = {key: options[key] for key in _OPTIONS if options.get(key) is not None}
    return chosen | {"local_files_only": True} if getattr(chosen.get("revision"), "failure", None) else chosen


def _snapshot(repo: str, commit: str, options: Mapping[str, Any]) -> Path:
    cache = Path(options.get("cache_dir") or constants.HF_HUB_CACHE).expanduser()
    return cache / f"models--{repo.replace('/', '--')}" / "snapshots" / commit


def _cached_commit(repo: str, revision: str | None, options: Mapping[str, Any]) -> str | None:
    with suppress(RevisionResolutionError):
        found = HfApi().resolve_revision(
            repo, revision=revision, cache_dir=options.get("cache_dir"), local_files_only=True
        )
        if _snapshot(repo, found.resolved, options).is_dir():
            return found.resolved
    return None


def _ask_commit(repo: str, revision: str | None, options: Mapping[str, Any], cached: str | None) -> str:
    """Asks for a file, since the hub's API waits without a limit, and answers those to whom it refuses the files."""
    url, token = hf_hub_url(repo, CONFIG_NAME, revision=revision), options.get("token")
    try:
        commit = get_hf_file_metadata(url, token=token, retry_on_errors=cached is None).commit_hash
    except RemoteEntryNotFoundError as error:
        commit = error.response.headers.get(constants.HUGGINGFACE_HEADER_X_REPO_COMMIT)
    if commit is None:
        raise FileMetadataError("its answer names no commit")
    if commit != cached:  # a download by the revision's name is what tells the cache where that name now leads
        with suppress(RemoteEntryNotFoundError):
            hf_hub_download(repo, CONFIG_NAME, revision=revision, token=token, cache_dir=options.get("cache_dir"))
    return commit


def explained(repo: str, failure: Exception, wanted: str) -> Exception:
    """The error to raise for what neither the hub nor the cache gave."""
    cause = failure.__cause__ if isinstance(failure, LocalEntryNotFoundError) and failure.__cause__ else failure
    if isinstance(cause, (GatedRepoError, RevisionNotFoundError)):
        return cause
    if isinstance(cause, RepositoryNotFoundError):
        return FileNotFoundError(f"{repo} is not a folder, nor a model on the hub that you have access to")
    return ConnectionError(
        f"{repo} is not a folder, the cache lacks {wanted}, and the hub at {constants.ENDPOINT} could not be reached "
        f"or refused: {str(cause).strip() or type(cause).__name__}"
    )


def find_commit(repo: str, options: Mapping[str, Any]) -> Commit:
    """The commit of the options' `revision`. With one in the cache, a failure of the hub is not retried."""
    if isinstance(revision := options.get("revision"), Commit):
        return revision
    commit = cached = _cached_commit(repo, revision, options)
    failure: Exception | None = None
    if options.get("local_files_only") or is_offline_mode():
        failure = ConnectionError("local_files_only or HF_HUB_OFFLINE is set")
    else:
        try:
            commit = _ask_commit(repo, revision, options, cached)
        except _FAILURES as error:
            failure = error
            if cached is None or options.get("force_download"):
                raise explained(repo, error, "it") from error
            logging.getLogger(__name__).warning("The hub did not give %s, so its cached copy is used: %s", repo, error)
    if commit is None:
        assert failure is not None
        raise explained(repo, failure, "it")
    found = Commit(commit, None if revision is None else str(revision), repo)
    found.failure = failure
    return found


def download(repo: str, name: str, options: Mapping[str, Any], required: bool) -> str | None:
    """The local path of a file, or None if the commit has none. The options' `revision` is a `Commit`.

    If the hub has failed, a file of which the cache knows nothing counts as absent, unless it is `required`.
    """
    commit: Commit = options["revision"]
    path = "/".join(filter(None, (options.get("subfolder"), name)))
    known = try_to_load_from_cache(repo, path, options.get("cache_dir"), commit.resolved)
    if known is not None and not options.get("force_download"):
        return known if isinstance(known, str) else None
    if commit.failure is not None:
        if required:
            raise explained(repo, commit.failure, path) from commit.failure
        return None
    try:
        return hf_hub_download(repo, name, **hub_options(options))
    except RemoteEntryNotFoundError:
        return None
    except _FAILURES as error:
        raise explained(repo, error, path) from error


def list_files(repo: str, options: Mapping[str, Any]) -> list[str]:
    """The paths of the commit's files; of those in the cache, if the hub fails. `revision` is a `Commit`."""
    commit: Commit = options["revision"]
    snapshot = _snapshot(repo, commit.resolved, options)
    failure = commit.failure
    if failure is None:
        try:
            if commit.files is None:
                commit.files = HfApi().list_repo_files(repo, revision=commit.resolved, token=options.get("token"))
            return commit.files
        except _FAILURES as error:
            failure = error
    if not (cached := [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]):
        raise explained(repo, failure, "its files") from failure
    return sorted(cached)
