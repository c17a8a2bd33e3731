"""The hub's cache on disk, which only the hub's client writes, and our own lists of files beside it.

Its documented layout is read directly, because importing the client would delay every start.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from ..errors import ModelFileError, OptionError
from ..graph.record import record
from .atomic import replace_when_done
from .folders import stays_inside

COMMIT = re.compile(r"[0-9a-f]{40}")
MAY_ASK_THE_HUB = ContextVar("may_ask_the_hub", default=True)


class HubUnreachableError(ModelFileError):
    """The hub gave no answer, so whatever is cached is all that there is."""


@contextmanager
def cache_only() -> Iterator[None]:
    """Inside this, the calling thread sends the hub no request."""
    token = MAY_ASK_THE_HUB.set(False)
    try:
        yield
    finally:
        MAY_ASK_THE_HUB.reset(token)


@record
class Listing:
    """The files of a repository at one commit."""

    commit: str
    files: frozenset[str]


class CachedRepository:
    def __init__(self, repo: str, revision: str) -> None:
        from huggingface_hub import constants

        folder = "models--" + repo.replace("/", "--")
        self.revision = revision
        self._root = Path(constants.HF_HUB_CACHE) / folder
        self._listings = Path(constants.HF_ASSETS_CACHE) / "seamline" / folder

    def path(self, commit: str, name: str) -> Path:
        return self._root / "snapshots" / commit / name

    def downloaded(self) -> Listing | None:
        """The files of the revision that are on disk, whichever program fetched them."""
        try:
            commit = self.revision
            if not COMMIT.fullmatch(commit):
                commit = (self._root / "refs" / self.revision).read_text("ascii").strip()
            return self._snapshot(commit) if COMMIT.fullmatch(commit) else None
        except (OSError, ValueError):
            return None

    def snapshots(self) -> list[Listing]:
        """The files on disk of every commit, the last downloaded first: the cache does not know a commit's date."""
        found = []
        for folder in self._root.glob("snapshots/*"):
            with suppress(OSError):
                if COMMIT.fullmatch(folder.name) and (snapshot := self._snapshot(folder.name)).files:
                    found.append((max((folder / name).stat().st_mtime for name in snapshot.files), snapshot))
        return [snapshot for _, snapshot in sorted(found, key=lambda each: (-each[0], each[1].commit))]

    def _snapshot(self, commit: str) -> Listing:
        folder = self.path(commit, "")
        paths = [path for path in folder.rglob("*") if path.is_file()]
        return Listing(commit, frozenset(path.relative_to(folder).as_posix() for path in paths))

    def remembered(self, commit: str) -> Listing | None:
        """What the hub listed. It tells a file that does not exist from one that is not downloaded yet."""
        try:
            names = json.loads((self._listings / f"{commit}.json").read_bytes())
        except (OSError, ValueError):
            return None
        if isinstance(names, list) and all(isinstance(name, str) and stays_inside(name) for name in names):
            return Listing(commit, frozenset(names))
        return None

    def remember(self, listing: Listing) -> None:
        with suppress(OSError, OptionError):  # a cache that is read-only or full costs only a request at the next start
            self._listings.mkdir(parents=True, exist_ok=True)
            with replace_when_done(self._listings / f"{listing.commit}.json") as partial:
                partial.write_text(json.dumps(sorted(listing.files)), "ascii")
