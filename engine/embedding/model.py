"""An embedder or a reranker, as its headers describe it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from ...backends.accelerator import OFFLOAD_TOKENS
from ...errors import SeamlineError, UnsupportedError
from ...formats import ModelFile
from ...graph.lazy import lazy
from ...graph.types import TensorType
from ...models.common.registry import ModelGraph
from ...models.common.step import StepLimits
from ...options import AUTO, NONE, Options
from ...scheduler.plan import Plan
from ...scheduler.trials import PREFILL, SHORT_PREFILL, Workload
from ..model import Model
from ..plugins import find_architecture
from ..weights.checkpoint_mapping import Translated, read_as
from .recipe import DENSE_ACTIVATIONS, MAX_LENGTH, POOLING, RERANK_TEMPLATE, Recipe

_TOKENS_PER_TEXT, _MOST_TEXTS = 4, 256
"""These bound the texts in a step."""
_DENSE_IN_LLAMA_CPP = {"gemma-embedding": 2}
"""How many it applies, with no bias or activation."""
_FOR_GENERATING = ("draft", "draft_tokens", "prompt_cache", "prompt_cache_size", "snapshots", "chat_template_file")
_FOR_CACHES = ("cache_type_k", "cache_type_v", "kv_offload")


def is_embedder(file: ModelFile, options: Options) -> bool:
    """Or a reranker."""
    with suppress(SeamlineError):  # `Model` says what is wrong, and in the best order
        architecture = find_architecture(file, options.plugin)
        if architecture.encoder or options.pooling not in (None, "none"):
            return True
        if not options.pooling and file.metadata.get(f"{architecture.name}.{POOLING}"):
            return True
    if options.pooling or file.container == "gguf":
        return False
    from .folder import describes_an_embedder

    return describes_an_embedder(file)


def predicting(options: Options) -> Options:
    """For work that needs logits, which a decoder has even if its files make an embedder of it."""
    return replace(options, pooling=options.pooling or "none")


class EmbeddingModel(Model):
    """It has no cache, and no phase but prefill."""

    def __init__(
        self,
        file: ModelFile,
        options: Options,
        draft_file: ModelFile | None = None,
        adapter_files: Sequence[tuple[ModelFile, float]] = (),
        projector_file: ModelFile | None = None,
    ) -> None:
        if options.pooling == "none":
            raise UnsupportedError(
                f"{file.name} is a model for embedding or reranking: it cannot chat or generate text. "
                "Use `embed` or `rerank`, `seamline embed` or the server, and any --pooling but none."
            )
        if options.mmproj:
            raise UnsupportedError(f"{file.name} would embed only text here. Leave --mmproj and --vision out.")
        # A server's flags are for all its models, so these are no error.
        usual = {name: getattr(Options(), name) for name in (*_FOR_GENERATING, *_FOR_CACHES, "parallel")}
        self._idle = [name for name, value in usual.items() if getattr(options, name) not in (value, AUTO, NONE)]
        super().__init__(file, replace(options, **usual), None, adapter_files)
        self.given_options = options
        if self.adapters and "output.weight.lora_a" in self.adapters.weights and self.purpose == "reranking":
            raise UnsupportedError(
                f"The adapter changes the output matrix, of which {file.name} keeps only its answers' rows. "
                "Merge it with PEFT's `merge_and_unload`."
            )

    def _read(self) -> Translated:
        file = self.file
        stored = read_as(file, self.architecture, generates=False)
        if file.container == "safetensors":
            if (
                self.architecture.built_in
                and file.metadata.get("use_bidirectional_attention") is True
                and not self.architecture.encoder
            ):
                raise UnsupportedError(
                    f"{file.name} sets use_bidirectional_attention, which its architecture lacks. Use another model."
                )
            from .folder import with_modules

            stored = with_modules(file, stored, pooled_by_user=bool(self.options.pooling))
        elif RERANK_TEMPLATE in file.metadata:
            stored.settings[RERANK_TEMPLATE] = file.metadata[RERANK_TEMPLATE]
        return stored

    @lazy
    def recipe(self) -> Recipe:
        has_classifier = "cls.output.weight" in self.weights or "cls.weight" in self.weights
        encoder = self.architecture.encoder
        return Recipe.read(self.params, self.options.pooling, encoder=encoder, has_classifier=has_classifier)

    @property
    def purpose(self) -> str:
        return self.recipe.purpose

    @property
    def predicts(self) -> bool:
        return not self.architecture.encoder and not self.options.pooling

    def workload(self) -> Workload:
        usual = super().workload()
        context = min(usual.default_context, self.params.integer(MAX_LENGTH, usual.default_context))
        return replace(
            usual, phases=(PREFILL,), default_context=context, repeat_input=None, default_snapshots=lambda *_: 0
        )

    def graph(self, phase: str, context: int, batch: int, snapshots: int = 0, tokens: int | None = None) -> ModelGraph:
        return super().graph(phase if phase == SHORT_PREFILL else PREFILL, context, batch, 0, tokens)

    def _limits(self, phase: str, context: int, batch: int, snapshots: int, tokens: int | None) -> StepLimits:
        """A text is never cut in two, so one that is longer than the batch has a step to itself."""
        tokens = tokens or (OFFLOAD_TOKENS - 1 if phase == SHORT_PREFILL else max(batch, context))
        texts = min(-(-min(batch, tokens) // _TOKENS_PER_TEXT), _MOST_TEXTS)
        return StepLimits(tokens, texts, context, batch)

    def _build(self, tensors: Mapping[str, TensorType], limits: StepLimits) -> ModelGraph:
        from .head import build_embedder

        build = partial(build_embedder, self.architecture, self.recipe)
        return self.architecture.model_graph(self.params, tensors, limits, build)

    def notes(self, plan: Plan) -> tuple[str, ...]:
        recipe, width = self.recipe, next(iter(self.planned_graph(plan).graph.outputs.values())).type.bounds[-1]
        gives = "a score" if recipe.purpose == "reranking" else f"{min(recipe.dimensions or width, width)} numbers"
        guessed = "" if self.options.pooling or self.params.get(POOLING) or width == 1 else " (the model names none)"
        notes = [
            f"for {recipe.purpose}: up to {plan.context} tokens give {gives}, by {recipe.pooling} pooling{guessed}"
        ]
        if recipe.default_prompt:
            notes.append(f"texts begin with the model's prompt {recipe.default_prompt!r}, unless another is named")
        if "parallel" in self._idle:
            notes.append("parallel has no effect: a step holds as many texts as the batch has room for")
        return (*notes, *super().notes(plan))

    def warnings(self, plan: Plan) -> Iterator[str]:
        yield from super().warnings(plan)
        for name in (name for name in self._idle if name != "parallel"):
            yield f"{name} has no effect: a model for {self.recipe.purpose} generates nothing, and has no cache"
        if "auto_map" in self.file.metadata and self.architecture.built_in and not self.architecture.encoder:
            yield "the checkpoint brings code of its own (auto_map), which is not run: compare a vector with its own"
        is_cross_encoder = self.purpose == "reranking" and self.architecture.encoder and self.architecture.built_in
        if is_cross_encoder and self.file.container == "gguf" and "cls.weight" not in self.weights:
            yield (
                "the classifier has no first layer, which llama.cpp's converter drops from BERT's cross-encoders, "
                "so scores differ from the original's: run its folder, or convert that with `seamline quantize`"
            )

    def llama_cpp_doubts(self) -> Iterator[str]:
        layers = self.params.get(DENSE_ACTIVATIONS, [])
        has_bias = any(name.startswith("dense_") and name.endswith(".bias") for name in self.weights)
        if layers and (has_bias or layers != ["identity"] * _DENSE_IN_LLAMA_CPP.get(self.architecture.name, 0)):
            yield f"llama.cpp cannot apply the dense layers of {self.file.name}: run the file with Seamline"

    def with_own_keys(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """From all the keys of a GGUF that is written from a folder."""
        prefix, keys = f"{self.architecture.name}.", dict(given)
        if template := keys.pop(prefix + RERANK_TEMPLATE, None):
            names = dict.fromkeys([*keys.get("tokenizer.chat_templates", ()), "rerank"])
            keys |= {RERANK_TEMPLATE: template, "tokenizer.chat_templates": list(names)}
        if self.architecture.encoder:
            keys[prefix + "attention.causal"] = False
        return keys
