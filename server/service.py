"""One model as the protocols see it."""

import os
import re
from collections.abc import Iterator

from ..engine.chat_turn import Sampling
from ..engine.llm import LLM, sampling_for
from ..options import PATH_OPTIONS
from .fields.schemas import GenerationFields
from .models.abilities import Abilities
from .protocols.responses.store import Store
from .refusals import ApiError, as_api_error
from .settings import Entry, Settings, public_name

_PATH = re.compile(r"""(^|[\s'"(])([~.]*|[A-Za-z]:)[/\\]\S""")


class Service:
    def __init__(self, entry: Entry, settings: Settings, responses: Store) -> None:
        self.entry, self.settings, self.responses = entry, settings, responses
        self.name, self.thinking = entry.name, entry.thinking
        self.loaded: LLM | None = None
        self.abilities: Abilities | None = None
        """Known once it has been planned."""
        mmproj = entry.options.mmproj
        self._may_have_projector = not os.path.exists(os.path.expanduser(entry.source)) if mmproj is None else mmproj

    @property
    def may_see(self) -> bool:
        return self.abilities.sees if self.abilities else bool(self._may_have_projector)

    @property
    def llm(self) -> LLM:
        """It is there for as long as a request holds the model."""
        if (llm := self.loaded) is None:
            raise ApiError(503, "The model is loading. Try again when /health gives 200.", code="model_loading")
        return llm

    def sampling(self, fields: GenerationFields) -> Sampling:
        """The request's values, over the server's, over the model's."""
        return sampling_for(self.llm, {**self.entry.sampling, **fields.sampling()})

    def refusal_for(self, error: Exception) -> ApiError:
        """The engine's messages name the model's files, whose folders are not for clients to know."""
        refusal, llm = as_api_error(error), self.loaded
        if llm is None:
            return refusal
        message = str(refusal)
        names = {path: public_name(path) for path in _paths_in([self.entry.options.lora, self.entry.options.mmproj])}
        names[llm.tokenizer._name] = self.name
        for path in sorted((path for path in names if os.sep in path), key=len, reverse=True):
            message = message.replace(path, names[path])
        return ApiError(refusal.status, message, code=refusal.code, param=refusal.param)

    def without_folders(self, message: str) -> str | None:
        """Of a failure to load, which may name any file. None if a path would be left in it."""
        paths = _paths_in([self.entry.source, *(getattr(self.entry.options, name) for name in PATH_OPTIONS)])
        for path in (path for path in paths if path != self.name):
            for spelling in (os.path.abspath(os.path.expanduser(path)), path):
                if len(folder := os.path.dirname(spelling)) > 1:
                    message = message.replace(folder + os.sep, "")
        return None if _PATH.search(message) else message


def _paths_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    for item in value if isinstance(value, list | tuple) else ():
        yield from _paths_in(item)
