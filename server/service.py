"""One model as the protocols see it."""

import os
import re

from ..engine.chat_turn import Sampling
from ..engine.llm import LLM, sampling_for
from ..options import PATH_OPTIONS
from .fields.schemas import GenerationFields
from .protocols.responses.store import Store
from .refusals import ApiError, as_api_error
from .settings import Entry, Settings

_PATH = re.compile(r"""(^|[\s'"(])([~.]*|[A-Za-z]:)[/\\]\S""")


class Service:
    def __init__(self, entry: Entry, settings: Settings, responses: Store) -> None:
        self.entry, self.settings, self.responses = entry, settings, responses
        self.name, self.thinking = entry.name, entry.thinking
        self.loaded: LLM | None = None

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
        """The engine's messages name the model's file, whose folders are not for clients to know."""
        refusal, llm = as_api_error(error), self.loaded
        if llm is None or os.sep not in (path := llm.tokenizer._name):
            return refusal
        return ApiError(refusal.status, str(refusal).replace(path, self.name), code=refusal.code, param=refusal.param)

    def without_folders(self, message: str) -> str | None:
        """Of a failure to load, which may name any file. None if a path would be left in it."""
        given = [getattr(self.entry.options, name) or () for name in PATH_OPTIONS]
        paths = [self.entry.source, *(path for each in given for path in ([each] if isinstance(each, str) else each))]
        for path in (path for path in paths if path != self.name):
            for spelling in (os.path.abspath(os.path.expanduser(path)), path):
                if len(folder := os.path.dirname(spelling)) > 1:
                    message = message.replace(folder + os.sep, "")
        return None if _PATH.search(message) else message
