"""A loaded embedder or reranker."""

import reprlib
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from numbers import Integral
from typing import Any, NoReturn, TypeVar

import numpy as np
from numpy.typing import NDArray

from ...errors import NumericsError, OptionError, SeamlineError, SeamlineWarning, UnsupportedError
from ...scheduler.plan import Plan
from ...text import Tokenizer, recommended_sampling
from ...text.chat.turn import checked_flag
from ..diagnostics.checking import MOST_TOKENS, Comparison
from ..forks import Turns
from ..llm import LLM, _usable
from .head import SCORES, UNIT_VECTORS, VECTORS
from .model import EmbeddingModel
from .packing import Packer, Text
from .texts import Naming, TextReader

Result = TypeVar("Result")
Floats = NDArray[np.float32]
Progress = Callable[[int], object] | None

_USES = {
    "embedding": "`embed`, `seamline embed` or /v1/embeddings",
    "reranking": "`rerank` or /v1/rerank",
}


def _of_predictor(name: str) -> Any:
    return property(lambda self: getattr(self._predictor(), name))


class EmbeddingLLM(LLM):
    """Callers' threads take turns, a step at a time."""

    def __init__(
        self, model: EmbeddingModel, plan: Plan, tokenizer: Tokenizer | SeamlineError, load_predictor: Callable[[], LLM]
    ) -> None:
        self._load_predictor, self._predictors = load_predictor, list[LLM]()
        self._tokenizer, self._recommended = tokenizer, recommended_sampling(model.file)
        self._purpose, self._turns = model.recipe.purpose, Turns(plan)
        packer = self._packer = Packer(model, plan)
        self._session = packer  # type: ignore[assignment]  # `LLM` asks it only for the plan, the model and its memory
        sizes = plan.context, model.params.trained_context, packer.embedded_tokens
        self._reader = TextReader(model.recipe, partial(_usable, tokenizer), *sizes)

    def _embed(
        self,
        texts: Iterable[str | Sequence[int]],
        dimensions: int | None = None,
        normalize: bool = True,
        truncate: bool = False,
        prompt_name: str | None = None,
        progress: Progress = None,
        name_of: Naming | None = None,
    ) -> tuple[Floats, int]:
        name_of = name_of or "Text {}".format
        if self._purpose != "embedding":
            self._refuse("it gives no vectors")
        width = self._packer.width
        if dimensions is None:
            dimensions = min(self._reader.recipe.dimensions or width, width)
        elif isinstance(dimensions, bool) or not isinstance(dimensions, Integral) or not 0 < int(dimensions) <= width:
            raise OptionError(f"dimensions is {reprlib.repr(dimensions)}; it must be a whole number from 1 to {width}.")
        output = UNIT_VECTORS if checked_flag("normalize", normalize) else VECTORS
        read = self._reader.texts(texts, prompt_name, checked_flag("truncate", truncate), name_of)
        return self._rows(read, output, int(dimensions), progress, name_of)

    def _rerank(
        self, query: str, documents: Iterable[str], truncate: bool = False, progress: Progress = None
    ) -> tuple[Floats, int]:
        if self._purpose != "reranking":
            self._refuse("it has no classifier to rerank with")
        pairs = self._reader.pairs(query, documents, checked_flag("truncate", truncate))
        scores, tokens = self._rows(pairs, SCORES, 1, progress, "Document {}".format)
        return scores[:, 0], tokens

    def read(self, tokens: Sequence[int], *names: str) -> dict[str, NDArray[Any]]:
        from .measuring import read_text_nodes

        (text,) = self._reader.texts([tokens], None, False, lambda _: "The text")
        return self._alone(lambda packer: read_text_nodes(packer, text, names))

    def _check(self, text: str) -> list[Comparison]:
        from .measuring import check_text

        (read,) = self._reader.texts([text], None, True, lambda _: "The prompt")
        return self._alone(lambda packer: check_text(packer, Text(read.ids[:MOST_TOKENS])))

    def memory(self) -> dict[str, dict[str, int]]:
        held = super().memory()
        for device, kinds in (item for predictor in self._predictors for item in predictor.memory().items()):
            held[device] = {kind: size + held.get(device, {}).get(kind, 0) for kind, size in kinds.items()}
        return held

    def close(self) -> None:
        """Free all memory and close the files. Calls under way end with an error."""
        if not self._turns.refusal:  # or what it would free is the parent's
            self._turns.take(self._packer.loaded.close)
        for predictor in self._predictors:
            predictor.close()
        for file in self._packer.model.files:
            file.close()

    def _rows(
        self, texts: list[Text], output: str, width: int, progress: Progress, name_of: Naming
    ) -> tuple[Floats, int]:
        rows = np.empty((len(texts), width), np.float32)

        def fill(step: slice, packer: Packer) -> bool:
            rows[step] = packer.run(texts[step], output, width)
            return bool(np.isfinite(rows[step]).all())

        self._alone(bool)
        for step in self._packer.steps(texts):
            if not self._alone(partial(fill, step)):  # it may have spread to its neighbours, so each is tried alone
                indices = range(step.start, step.stop)
                index = next((i for i in indices if not self._alone(partial(fill, slice(i, i + 1)))), step.start)
                raise NumericsError(
                    f"{name_of(index)} gives numbers that are not finite. `seamline check` finds the first such node; "
                    "the file may be damaged."
                )
            if progress:
                progress(step.stop - step.start)
        return rows, sum(len(text.ids) for text in texts)

    def _alone(self, function: Callable[[Packer], Result]) -> Result:
        def if_open() -> Result:
            if not self._packer.loaded.runners:
                raise SeamlineError("This model is closed. Load it again.")
            return function(self._packer)

        if self._turns.refusal:
            raise SeamlineError(self._turns.refusal)
        return self._turns.take(if_open)

    def _refuse(self, what: str) -> NoReturn:
        name = self._packer.model.file.name
        raise UnsupportedError(f"{name} is a model for {self._purpose}: {what}. Use {_USES[self._purpose]}.")

    def _predictor(self) -> LLM:
        """Programs ask such decoders for logits too, as the model card of Qwen3-Reranker does."""
        model = self._packer.model

        def load_once(_: Packer) -> None:
            if not self._predictors:
                warnings.warn(
                    f"{model.file.name} is a model for {self._purpose}, so it is loaded again, outside its plan, "
                    'to predict tokens. To load it only for that, pass pooling="none" (--pooling none).',
                    SeamlineWarning,
                    stacklevel=1,
                )
                self._predictors.append(self._load_predictor())

        if not model.predicts:
            self._refuse("it cannot chat or generate text")
        if not self._predictors:
            self._alone(load_once)
        return self._predictors[0]

    # All that generates goes through one of these.
    _batcher, _call, _answer = map(_of_predictor, ("_batcher", "_call", "_answer"))
    _continuation, _prompt_ids, _checked = map(_of_predictor, ("_continuation", "_prompt_ids", "_checked"))
