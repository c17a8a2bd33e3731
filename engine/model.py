"""A model as its headers describe it: architecture, hyper-parameters, weights and graphs. It loads no weight."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Self
from weakref import proxy

from ..backends import host_probe
from ..backends.accelerator import OFFLOAD_TOKENS
from ..backends.interface import WeightData
from ..errors import ModelFileError, OptionError, UnsupportedError
from ..formats import ModelFile
from ..formats.mixes import Mix
from ..graph.dtypes import DTYPES
from ..graph.indices import index_uses
from ..graph.lazy import lazy
from ..graph.node import Graph
from ..graph.ops import PAGE_CELLS, CacheRead, Input, Weight
from ..graph.types import TensorType
from ..models.common.params import Params
from ..models.common.registry import ModelGraph
from ..models.common.step import AHEAD, IMAGE_ROWS, LEAST_SNAPSHOT_CELLS, OUTPUT_ROWS, SNAPSHOTS_IN_A_WINDOW, StepLimits
from ..options import DEFAULT_SNAPSHOTS, Options
from ..passes.plugin_rewrites import apply_rewrites
from ..passes.weight_rotations import apply_rotation
from ..passes.weight_scales import apply_scales, scales_among
from ..scheduler.plan import Plan
from ..scheduler.trials import DECODE, DRAFT, MTP, PREFILL, SHORT_HEAD, SHORT_PREFILL, VISION, Workload
from .plugins import find_architecture, plugin_warnings, rewrites_for
from .rope_options import rope_warnings, with_rope_options
from .speculative.draft_plan import DRAFT_KEY, as_draft, draft_options
from .speculative.mtp_weights import is_only_mtp_block, with_mtp_block
from .speculative.short_head import ShortHead, short_step
from .weights.checkpoint_mapping import Translated, read_as, stored_names_shown
from .weights.hadamard_keys import has_transform, rotation_of
from .weights.leftovers import leftover_warnings, refuse_other_contents
from .weights.weight_data import array_weights, converted, with_scales_folded

if TYPE_CHECKING:
    from ..backends.cpu.encoder import Encoder
    from .images.projector import Projector
    from .weights.adapters.adapters import Adapters

OUTPUT_LIMIT = 16
"""Logits for a whole batch would outweigh the arena, so callers that want them run the head in slices."""
_LONG_WINDOW = 1024


class Model:
    def __init__(
        self,
        file: ModelFile,
        options: Options,
        draft_file: ModelFile | None = None,
        adapter_files: Sequence[tuple[ModelFile, float]] = (),
        projector_file: ModelFile | None = None,
    ) -> None:
        self.file, self.options, self.draft_file = file, options, draft_file
        self.adapter_files, self.projector_file = adapter_files, projector_file
        refuse_other_contents(file)
        if not file.tensors:
            raise ModelFileError(f"{file.name} holds no weights. It can serve as a tokenizer; name a model to run.")
        if is_only_mtp_block(file):
            raise ModelFileError(f"{file.name} holds only an MTP block. Name the model beside it, with --draft mtp.")
        self.architecture = find_architecture(file, options.plugin)
        self._rewrites = rewrites_for(options.plugin)
        stored, beside = self._read(), draft_file and is_only_mtp_block(draft_file)
        if draft_file and beside:
            if has_transform(draft_file):
                raise UnsupportedError(f"{draft_file.name} is an MTP block with rotated weights. Use --draft lookup.")
            stored = with_mtp_block(stored, read_as(draft_file, self.architecture), draft_file.name)
        self.stored, self.drafts_itself = stored, bool(beside) or options.draft == MTP
        self.stored_weights = stored.weights
        adjacent = self.architecture.adjacent_rope and file.container == "gguf"
        self.params = with_rope_options(Params(stored.settings, file.name, adjacent), options)
        if self.params.layers > len(self.stored_weights):
            raise ModelFileError(
                f"{file.name} has {len(self.stored_weights)} tensors, too few for {self.params.layers} layers. "
                "It may hold only a vocabulary; use a file with weights."
            )
        self._rotation = rotation_of(file, self.stored_weights, self.params)
        self._constants = array_weights(self._rotation.constants() if self._rotation else {})
        self.tables = large_tables(self.stored_weights)
        scales = {name.removesuffix("weight") + "scale" for name in self.tables}
        unchanged = {name: each for name, each in self.stored_weights.items() if name in self.tables or name in scales}
        self.weights = self.weights_as(options.quantize) | unchanged if options.quantize else self.stored_weights
        self.known_graphs: dict[tuple[str, int, int, int, int | None], ModelGraph] = {}
        self._graphs = lru_cache(maxsize=4)(partial(type(self)._graph, proxy(self)))  # no cycle: they go when it does
        self.most_drafted = options.most_drafted if options.asks_for_drafts else 0
        self.draft = Model(draft_file, draft_options(options, draft_file)) if draft_file and not beside else None
        if self.draft:
            self.draft.most_drafted = self.most_drafted
        self.adapters = self._adapters()
        self.projector = self._projector()

    @property
    def purpose(self) -> str:
        return "generation"

    @property
    def predicts(self) -> bool:
        """Whether it can give logits, whatever its purpose."""
        return True

    @property
    def is_plain(self) -> bool:
        """Whether its graphs follow from its own header, its options and Seamline's code alone."""
        return type(self) is Model and len(self.files) == 1 and self.architecture.built_in and not self._rewrites

    def _read(self) -> Translated:
        return read_as(self.file, self.architecture)

    def _adapters(self) -> "Adapters | None":
        if not self.adapter_files:
            return None
        from .weights.adapters.adapters import Adapters

        return Adapters(self.adapter_files, self)

    def _projector(self) -> "Projector | None":
        if not self.projector_file:
            return None
        from .images.projector import Projector

        if self.adapters and self.adapters.left_out:
            raise UnsupportedError(
                f"The adapter also changes the vision tower ({self.adapters.left_out[0]}), which Seamline does not "
                "adapt. Load it without images, or merge it with PEFT's `merge_and_unload`."
            )
        return Projector(self.projector_file, self)

    def with_options(self, options: Options) -> Self:
        """Of the same files."""
        return type(self)(self.file, options, self.draft_file, self.adapter_files, self.projector_file)

    @property
    def files(self) -> list[ModelFile]:
        others = (self.draft_file, *(file for file, _ in self.adapter_files), self.projector_file)
        return [self.file, *(file for file in others if file and file is not self.file)]

    @property
    def _added_weights(self) -> dict[str, WeightData]:
        return {name: each for part in (self.adapters, self.projector) if part for name, each in part.weights.items()}

    @property
    def all_weights(self) -> dict[str, WeightData]:
        """With those of the draft model, adapters and projector, and those that only the graph has."""
        drafts = self.draft.all_weights if self.draft else {}
        drafts = drafts | {head.key: head.weight} if (head := self._short_head) else drafts
        drafts = {DRAFT_KEY * bool(self.draft) + name: weight for name, weight in drafts.items()}
        return {**self.weights, **self._constants, **self._added_weights, **drafts}

    @lazy
    def _short_head(self) -> ShortHead | None:
        """That of whichever model drafts."""
        if self.draft:
            return ShortHead.of(self.draft.graph(DECODE, 1, 1).graph, self.draft.weights)
        return ShortHead.of(self.graph(MTP, 1, 1).graph, self.weights) if self.drafts_itself else None

    def check(self) -> None:
        """Raise whatever the headers rule out on any device."""
        self.graph(DECODE, 1, 1)
        if self.drafts_itself:
            self.graph(MTP, 1, 1)
        if self.draft:
            self.draft.check()
        if self.projector:
            self.graph(PREFILL, 1, 1)

    def weights_as(self, label: str, stored: Mapping[str, WeightData] | None = None) -> dict[str, WeightData]:
        stored = stored or self.stored_weights
        experts = self.params.integer("expert_count", 0, lowest=0)
        blocks = self.params.layers + len(self.stored.mtp_blocks)
        mix = Mix(label, blocks, "output.weight" not in stored, experts)
        weights = with_scales_folded(stored).items()
        return {name: converted(w, mix.type_of(name, w.type), self.encoder.convert) for name, w in weights}

    def quantizes_again(self, weights: dict[str, WeightData]) -> bool:
        changes = (
            (old.type.dtype, weights[name].type.dtype) for name, old in self.stored_weights.items() if name in weights
        )
        return any(old.encoded and new.quantized and old != new for old, new in changes)

    @lazy
    def encoder(self) -> "Encoder":
        from ..backends.cpu.encoder import Encoder

        return Encoder(self.options.threads or host_probe.usable_cores())

    def workload(self) -> Workload:
        trained = self.params.trained_context
        # LongRoPE's long factors cost quality at every length, so they wait until a long context is asked for.
        default = self.params.original_context if "rope_factors_long.weight" in self.weights else trained
        further = {
            DRAFT + PREFILL: self.draft,
            DRAFT + DECODE: self.draft,
            MTP: self.drafts_itself,
            (DRAFT + DECODE if self.draft else MTP) + SHORT_HEAD: self._short_head,
            VISION: self.projector,
        }
        return Workload(
            self.architecture.name,
            (PREFILL, DECODE, *filter(further.get, further)),
            self._phase_graph,
            range(self.params.layers),
            default,
            trained,
            frozenset(name for name, weight in self.weights.items() if weight.window),
            OUTPUT_ROWS,
            self._default_snapshots,
            frozenset((*self.tables, *(DRAFT_KEY + name for name in (self.draft.tables if self.draft else ())))),
            self.least_batch,
        )

    @lazy
    def least_batch(self) -> int:
        """An image whose rows see each other both ways needs one step, beside replies and from inside a page."""
        if self.projector and any(node.name == AHEAD for node in self.graph(PREFILL, 1, 1).graph.nodes):
            return self.projector.most_rows + max(self.options.parallel - 1, PAGE_CELLS)
        return 1

    def _default_snapshots(self, context: int, batch: int, on_cards: bool) -> int:
        """Those of a window must not undo what it saves: they get a quarter of the context, or less for a long one."""
        built = self.graph(DECODE, context, batch) if self.params.get("attention.sliding_window") else None
        window = max(each or 0 for each in (0, *built.pools)) if built and not built.state_slots else 0
        if window >= _LONG_WINDOW:  # a card has less memory than the host, and computes a prompt again quickly
            return 0 if on_cards else min(SNAPSHOTS_IN_A_WINDOW * (context // (8 * window)), DEFAULT_SNAPSHOTS)
        return min(context // (4 * LEAST_SNAPSHOT_CELLS), DEFAULT_SNAPSHOTS) if window else DEFAULT_SNAPSHOTS

    def _phase_graph(self, phase: str, context: int, batch: int, snapshots: int) -> Graph:
        if (head := self._short_head) and phase.endswith(SHORT_HEAD):
            if not self.draft:
                return head.apply(self.graph(MTP, context, batch, snapshots).graph)
            tokens = short_step(self.options, batch)
            return as_draft(head.apply(self.draft.graph(DECODE, context, batch, snapshots, tokens).graph))
        if self.draft and phase.startswith(DRAFT):
            return as_draft(self.draft.graph(phase.removeprefix(DRAFT), context, batch, snapshots).graph)
        if self.projector and phase == VISION:
            return self.projector.graph()
        return self.graph(phase, context, batch, snapshots).graph

    def graph(self, phase: str, context: int, batch: int, snapshots: int = 0, tokens: int | None = None) -> ModelGraph:
        """`tokens` narrows a step, and leaves the cache as the batch sizes it."""
        asked = phase, context, batch, snapshots, tokens
        return self.known_graphs.get(asked) or self._graphs(*asked)

    def _limits(self, phase: str, context: int, batch: int, snapshots: int, tokens: int | None) -> StepLimits:
        options = self.options
        most = {PREFILL: min(batch, context), SHORT_PREFILL: OFFLOAD_TOKENS - 1, DECODE: 1, MTP: 1}[phase]
        tokens = tokens or max(most, options.parallel)
        outputs = min(tokens, max(OUTPUT_LIMIT, options.parallel))
        types = DTYPES[options.cache_type_k], DTYPES[options.cache_type_v]
        limits = StepLimits(tokens, outputs, context, batch, options.parallel, *types, snapshots, self.most_drafted)
        if self.projector:
            limits = replace(limits, has_vision=True, image_width=self.projector.row_width * (phase == PREFILL))
        return replace(limits, mtp="drafts" if phase == MTP else "follows") if self.drafts_itself else limits

    def _build(self, tensors: Mapping[str, TensorType], limits: StepLimits) -> ModelGraph:
        built = self.architecture.model_graph(self.params, tensors, limits)
        if limits.image_width and not any(node.name == IMAGE_ROWS for node in built.graph.nodes):
            raise UnsupportedError(
                f"The architecture {self.architecture.name} has no place for images: it must begin with "
                "seamline.models.embed. Load it without --mmproj."
            )
        return built

    def _graph(self, phase: str, context: int, batch: int, snapshots: int, tokens: int | None) -> ModelGraph:
        limits = self._limits(phase, context, batch, snapshots, tokens)
        tensors = {name: weight.type for name, weight in self.weights.items()}
        with stored_names_shown(self.file, self.architecture.checkpoint):
            built = self._build(tensors, limits)
        scales = scales_among(built.unused, tensors)
        built = replace(built, unused=tuple(name for name in built.unused if name not in scales.values()))
        warnings = [] if phase == MTP else leftover_warnings(self.file, self.stored, self.architecture, built)
        graph, notes = apply_rewrites(built.graph, self._rewrites)
        # These come after the rewrites, which would not expect them. An adapter is neither rotated nor scaled.
        graph = self.adapters.apply(graph) if self.adapters else graph
        graph = apply_scales(apply_rotation(graph, self._rotation) if self._rotation else graph, scales, tensors)
        built = replace(built, graph=graph, notes=(*built.notes, *notes), warnings=tuple(warnings))
        self._check_weight_types(built.unused)
        for node, source, _ in index_uses(built.graph):
            if isinstance(source.op, Weight):  # kernels trust indices, and these would be a stranger's
                raise UnsupportedError(
                    f"{node.name} takes its indices from the tensor {source.name}, which nothing checks. "
                    "Pass them through an op of the plugin's own, whose results are checked."
                )
        trained = self.params.trained_context
        if context > trained and self.params.get("rope.scaling.dynamic") and "rope.scaling.type" not in self.params:
            raise OptionError(
                f"context is {context}, but beyond {trained} tokens {self.file.name} needs dynamic rope scaling, which "
                "Seamline does not apply. Shorten the context, or choose another kind with --rope-scaling."
            )
        learned = rows_indexed_by(built.graph, "positions")
        if learned is not None and context > learned:
            raise OptionError(
                f"context is {context}, but {self.file.name} has embeddings for only {learned} positions."
            )
        return built

    def _check_weight_types(self, unused: tuple[str, ...]) -> None:
        for name, weight in self.stored_weights.items():
            dtype = weight.type.dtype
            if dtype.name not in DTYPES and name not in unused:
                raise UnsupportedError(
                    f"Seamline cannot read {dtype} weights, such as {name} of {self.file.name}. "
                    "Use a version of the model in another type, such as Q4_K_M or bf16."
                )

    def planned_graph(self, plan: Plan, phase: str = DECODE, tokens: int | None = None) -> ModelGraph:
        return self.graph(phase, plan.context, plan.batch, plan.snapshots, tokens)

    def notes(self, plan: Plan) -> tuple[str, ...]:
        drafts = self.draft_file.notes if self.draft_file else ()
        added = (note for part in (self.adapters, self.projector) if part for note in part.notes)
        return (*self.file.notes, *drafts, *added, *self.planned_graph(plan).notes)

    def warnings(self, plan: Plan) -> Iterator[str]:
        built, context = self.planned_graph(plan), plan.context
        yield from built.warnings
        yield from self.stored.warnings
        if context > (trained := self.params.trained_context):
            yield f"the context of {context} is longer than the {trained} that the model was trained for"
        if self.quantizes_again(self.weights):
            yield "the file is quantized already: quantizing it again loses more than starting from f16 or bf16"
        if self.options.asks_for_drafts and self.options.parallel >= OUTPUT_LIMIT:
            yield f"draft has no effect while {self.options.parallel} replies run: they take every row of logits"
        if plan.batch < self.least_batch:
            yield f"an image is read in one step, so it may be refused with a batch under {self.least_batch}"
        if self.options.image_max_tokens and not self.projector:
            yield "image_max_tokens has no effect: no projector is loaded"
        yield from rope_warnings(self.params, self.options, built.graph)
        yield from plugin_warnings(self.options.plugin, self.architecture)


def large_tables(weights: Mapping[str, WeightData]) -> dict[str, WeightData]:
    """Those with a longer row for each token than the embedding has, if they can stay in their file."""
    embedding = weights.get("token_embd.weight")
    if not embedding:
        return {}
    *tokens, width = embedding.type.bounds
    outside_layers = {name: each for name, each in weights.items() if each.window and not name.startswith("blk.")}
    return {n: w for n, w in outside_layers.items() if [*w.type.bounds[:-1]] == tokens and w.type.bounds[-1] > width}


def rows_indexed_by(graph: Graph, input_key: str) -> int | None:
    """The size of the smallest table in which an input looks up rows."""
    uses = (use for use in index_uses(graph) if not isinstance(use[0].op, CacheRead))  # the context sizes those
    sizes = [limit for _, source, limit in uses if isinstance(source.op, Input) and source.name == input_key]
    return min(sizes, default=None)
