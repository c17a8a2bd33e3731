"""Requests to the Hugging Face hub, with its failures put in the user's terms. Importing this module is slow."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import huggingface_hub as hub
import numpy as np
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]  # exported lazily
from numpy.typing import NDArray

from ..errors import ModelFileError, SeamlineError, is_from_signal_handler
from .folders import stays_inside
from .hub_cache import COMMIT, MAY_ASK_THE_HUB, HubUnreachableError, Listing
from .hub_names import MAIN
from .sources import AbsentFileError

_TIMEOUT_SECONDS = 30
_FIRST_READ = 1 << 18


def fetch_listing(repo: str, revision: str) -> Listing:
    with _explained(repo):
        try:
            info = hub.HfApi().model_info(
                repo, revision=None if revision == MAIN else revision, timeout=_TIMEOUT_SECONDS
            )
        except hub_errors.RevisionNotFoundError:
            raise ModelFileError(f"{repo} has no branch, tag or commit {revision}. Check the link.") from None
    if not info.sha or not COMMIT.fullmatch(info.sha):
        raise HubUnreachableError(f"The hub named no revision of {repo}. Check HF_ENDPOINT and any proxy.")
    return Listing(info.sha, frozenset(file.rfilename for file in info.siblings or () if stays_inside(file.rfilename)))


def download(repo: str, commit: str, name: str) -> Path:
    with _explained(repo):
        # The hub's own progress bar shows only on a terminal.
        print(f"Downloading {name} from {repo}", file=sys.stderr, flush=True)
        return Path(hub.hf_hub_download(repo, name, revision=commit))


def record_revision(repo: str, revision: str, cached_file: str) -> None:
    """The client notes a branch's commit, for use offline, only when it is asked for a file by that branch."""
    with suppress(ModelFileError), _explained(repo):
        hub.hf_hub_download(repo, cached_file, revision=revision)


class RemoteFile:
    """A file that stays on the hub. Its header is read by range requests, and its tensors are not available."""

    def __init__(self, repo: str, commit: str, name: str) -> None:
        self.name = f"{repo}/{name}"
        self._repo = repo
        self._url = hub.hf_hub_url(repo, name, revision=commit)
        self._start, self.size = self._request(0, _FIRST_READ)

    def read(self, start: int, count: int) -> bytes:
        end = min(start + count, self.size)
        if end <= max(start, len(self._start)):
            return self._start[start:end]
        return self._request(start, end - start)[0]

    def view(self, start: int, count: int) -> NDArray[np.uint8]:
        raise ModelFileError(f"Only the header of {self.name} was read. Load the model to download its weights.")

    def release(self, start: int, count: int) -> None:
        pass

    def _request(self, start: int, count: int) -> tuple[bytes, int]:
        """Some bytes, and the size of the whole file."""
        headers = build_hf_headers() | {"Range": f"bytes={start}-{start + count - 1}", "Accept-Encoding": "identity"}
        with (
            _explained(self._repo),
            hub.get_session().stream(
                "GET", self._url, headers=headers, timeout=_TIMEOUT_SECONDS, follow_redirects=True
            ) as response,
        ):
            if response.status_code == 416:  # no range of an empty file exists
                return b"", 0
            hub.hf_raise_for_status(response)
            if span := re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", "")):
                skip, size = start - int(span[1]), int(span[2])
            else:  # some mirrors ignore ranges; hang up once there is enough
                skip, size = start, int(response.headers["Content-Length"])
            content = bytearray()
            for piece in response.iter_bytes():
                content += piece
                if len(content) >= skip + count:
                    break
        return bytes(content[skip : skip + count]), size


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    if not MAY_ASK_THE_HUB.get():
        raise HubUnreachableError(f"{repo} is not complete in the hub's cache. Download it with `seamline pull`.")
    try:
        yield
    except Exception as error:  # the HTTP library, and so its errors, differ between releases of the hub's client
        if isinstance(error, SeamlineError) or is_from_signal_handler(error):
            raise
        raise _explain(repo, error) from error


def _explain(repo: str, error: Exception) -> ModelFileError:
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    if isinstance(error, hub_errors.LocalEntryNotFoundError) and isinstance(error.__cause__, Exception):
        error = error.__cause__
    match error:
        case hub_errors.GatedRepoError():
            return ModelFileError(f"{repo} is gated. Accept its terms on its page on the hub, then {log_in}.")
        case hub_errors.RepositoryNotFoundError() | hub_errors.HFValidationError():
            return ModelFileError(
                f"{repo} is neither a path here nor a repository on the hub. "
                f"Check the name; if it is private, {log_in}."
            )
        case hub_errors.RevisionNotFoundError() | hub_errors.RemoteEntryNotFoundError():
            return AbsentFileError(f"A file that {repo} listed is no longer on the hub. Try again.")
        case hub_errors.OfflineModeIsEnabled():
            return HubUnreachableError(
                f"{repo} is not a path here, nor complete in the hub's cache, and offline mode is on. "
                "Unset HF_HUB_OFFLINE to download it."
            )
        case hub_errors.HfHubHTTPError() if error.response.status_code in (401, 403, 404):
            return ModelFileError(
                f"{repo} is not a path here, and the hub refuses it (HTTP {error.response.status_code}). "
                f"Check the name; if it is private, {log_in}."
            )
        case OSError(errno=int()) if not isinstance(error, ConnectionError | TimeoutError):
            return ModelFileError(
                f"{repo} cannot be saved in the hub's cache: {error}. Make room, or set HF_HOME to another folder."
            )
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    return HubUnreachableError(
        f"{repo} is not a path here, nor complete in the hub's cache, and the hub cannot be reached ({reason}). "
        "Check the connection and try again."
    )
