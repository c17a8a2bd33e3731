"""Why a repository's projector was left out, kept so that a cached model starts without asking the hub again."""

import hashlib
from contextlib import suppress
from pathlib import Path

from ...errors import OptionError
from ...formats import ModelFile
from ...formats.atomic import replace_when_done
from ...options import Options
from ..cluster.identity import version


class Refusal:
    def __init__(self, model: ModelFile, projector: str, options: Options) -> None:
        from huggingface_hub import constants

        # A cached file's path holds its commit. Without one, the hub is being asked anyway.
        paths = [str(each.path) for each in model.mapped_files()]
        key = repr(
            (paths, projector, options.plugin, options.tokenizer, options.asks_for_drafts and options.draft, version())
        )
        name = hashlib.sha256(key.encode()).hexdigest()[:32]
        self._path = Path(constants.HF_ASSETS_CACHE, "seamline", "refused-projectors", name) if paths else None

    def recall(self) -> str | None:
        with suppress(OSError, ValueError):
            return self._path.read_text("utf-8") if self._path else None
        return None

    def keep(self, reason: str) -> None:
        if self._path:
            with suppress(OSError, OptionError):  # a cache that is read-only costs only a request at the next start
                self._path.parent.mkdir(parents=True, exist_ok=True)
                with replace_when_done(self._path) as partial:
                    partial.write_text(reason, "utf-8", "replace")
