"""Feeds tokens to a loaded model: pages, inputs, chunked prefill."""

import reprlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence, Sized
from functools import partial
from itertools import islice
from numbers import Integral
from typing import Any, NamedTuple
from weakref import proxy

import numpy as np
from numpy.typing import NDArray

from ..backends.interface import Best
from ..errors import ContextFullError, NumericsError, OptionError
from ..graph.node import Graph
from ..graph.ops import PAGE_CELLS, Input
from ..models.common.step import (
    AHEAD,
    IMAGE_ROW_COUNT,
    OUTPUT_ROWS,
    OUTPUTS,
    STATE_LOADS,
    STATE_STORES,
    TOKENS,
    for_window,
    pages_of_a_step,
)
from ..scheduler.cache.kv_cache import PagedCache
from ..scheduler.loaded import Loaded
from ..scheduler.plan import Plan
from ..scheduler.runner import Pending, Runner
from ..scheduler.trials import DRAFT, MTP, PREFILL, SHORT_HEAD, VISION
from ..text.chat.images import ImageRows
from ..text.tokenizer.tokenizer import context_full
from .attachment_inputs import AttachmentInputs, Span
from .attachments import ID_MASK, Attachments
from .model import OUTPUT_LIMIT, Model, rows_indexed_by
from .progress import byte_progress
from .prompt_cache.opening import new_writer, open_prompt_cache, open_store
from .prompt_cache.writer import Writer

Logits = NDArray[np.float32]


class Feed(NamedTuple):
    """Tokens to add to one sequence."""

    sequence: int
    tokens: Sequence[int]


class Session:
    """It trusts its caller with token ids and lengths. Logits that it returns are valid until the next step."""

    def __init__(self, model: Model, plan: Plan, target: "Session | None" = None) -> None:
        """That of a draft model runs on what its `target` has loaded."""
        self.model, self.plan = model, plan
        built = model.planned_graph(plan)
        self.vocab_size = built.graph.outputs["logits"].type.bounds[-1]
        self.embedded_tokens = rows_indexed_by(built.graph, "tokens") or self.vocab_size
        sizes = built.pools, model.options.parallel, plan.context
        self.cache = PagedCache(*sizes, partial(Session._copy_page, proxy(self)), built.state_slots, plan.snapshots)
        usual = (name for name in plan.phases if name not in (MTP, VISION) and not name.endswith(SHORT_HEAD))
        graphs = {name: plan.phases[name].graph for name in usual}
        own = {name: graph for name, graph in graphs.items() if name.startswith(DRAFT) == bool(target)}
        # The smallest phase that holds a step runs it.
        self._phases = sorted((_most_tokens(graph), name) for name, graph in own.items())
        self.batch = self._phases[-1][0]
        self._step_cells = pages_of_a_step(self.batch) * PAGE_CELLS if any(built.pools) else None
        self.most_rows = own[self._phases[-1][1]].outputs["logits"].type.bounds[0]
        self._names = [tuple(for_window(name, window) for name in ("slots", "pages", "S")) for window in built.pools]
        self.writer: Writer | None = target.writer if target else None
        store = None if target else open_store(model.options)  # a bad folder should not wait for the weights
        self.loaded: Loaded = target.loaded if target else _load(model, plan)
        self.steps_in_flight = self.loaded.steps_in_flight
        self.attached = AttachmentInputs(model, self.loaded)
        try:
            self.writer = new_writer(model, self.loaded, store) if store else self.writer
            self.prompt_cache = self.writer and open_prompt_cache(model, [*own], self.cache, self.loaded, self.writer)
        except BaseException:
            self.loaded.close()
            raise

    def room(self, start: int) -> int:
        """How many tokens a step can add to a sequence of this length."""
        return min(self.batch, self._step_cells - start % PAGE_CELLS) if self._step_cells else self.batch

    def pieces(self, tokens: Sequence[int], start: int = 0) -> list[Sequence[int]]:
        """One for each step that adds the tokens to a sequence of this length."""
        found, done = [], 0
        while done < len(tokens):
            found.append(tokens[done : done + self.room(start + done)])
            done += len(found[-1])
        return found

    def step(self, feeds: Sequence[Feed], rows: Sequence[int], runner: Runner | None = None) -> Logits:
        """The logits of the given rows, which count through all the feeds' tokens."""
        return finite(self.collect(self.submit(feeds, rows, runner)))

    def submit(self, feeds: Sequence[Feed], rows: Sequence[int], runner: Runner | None = None) -> Pending:
        """Start a step. Devices work in order, so later steps may count on its tokens being in the cache."""
        inputs, sizes = self.prepare(feeds, rows)
        has_images = sizes.get(IMAGE_ROW_COUNT, 1) > 1
        runner = runner or (self.loaded.runners[PREFILL] if has_images else self._runner_for(sizes[TOKENS]))
        pending = runner.submit(inputs, sizes)
        for sequence, tokens in feeds:
            self.cache.append(sequence, tokens)
        return pending

    def collect(self, pending: Pending, best: Best | None = None) -> Logits:
        """Oldest first. The caller must check that the rows it uses are finite."""
        return pending.output("logits", best)

    def step_one(self, sequence: int, token: int, best: Best | None = None) -> Logits:
        """`submit` and `collect` for one token, in few calls: after a step's weights, Python runs on cold caches."""
        cache, position = self.cache, len(self.cache.tokens[sequence])
        entry, cell = divmod(position, PAGE_CELLS)
        if (not cell or cache.states) and not cache.reserve(sequence, 1):
            raise _context_full()
        inputs: dict[str, Any] = {"tokens": [token], "positions": [position], "sequences": [sequence], OUTPUT_ROWS: [0]}
        sizes = {TOKENS: 1, OUTPUTS: 1}
        for pool, (slots, table, visible) in zip(cache.pools, self._names, strict=True):
            inputs[slots], inputs[table] = [pool.table.item(sequence, entry) * PAGE_CELLS + cell], pool.table
            sizes[visible] = min(position + 1, pool.window or position + 1)
        if cache.states:
            inputs[STATE_LOADS], inputs[STATE_STORES] = cache.state_addressing(sequence, 1)
        if self.attached.are_needed:
            self.attached.add([(sequence, position, (token,))], inputs, sizes)
        runner = self.loaded.runners[self._phases[0][1]]
        runner.run(inputs, sizes)
        cache.append(sequence, (token,))
        return runner.output("logits", sizes, best)

    def _copy_page(self, window: int | None, source: int, target: int) -> None:
        self._runner_for(1).copy_page(window, source, target)

    def _runner_for(self, tokens: int) -> Runner:
        return self.loaded.runners[next(name for most, name in self._phases if tokens <= most)]

    def prepare(self, feeds: Sequence[Feed], rows: Sequence[int]) -> tuple[dict[str, Any], dict[str, int]]:
        """Reserve a step's pages and slots. Gives its inputs, and the values of its symbols."""
        cache = self.cache
        if not all(cache.reserve(sequence, len(fed)) for sequence, fed in feeds):
            raise _context_full()
        inputs, sizes = self.addressing([(each, len(cache.tokens[each]), fed) for each, fed in feeds], rows)
        if cache.states:
            addressing = [cache.state_addressing(sequence, len(fed)) for sequence, fed in feeds]
            inputs[STATE_LOADS] = [slot for loads, _ in addressing for slot in loads]
            inputs[STATE_STORES] = [slot for _, stores in addressing for slot in stores]
        return inputs, sizes

    def addressing(self, spans: Sequence[Span], rows: Sequence[int]) -> tuple[dict[str, Any], dict[str, int]]:
        """For each sequence, some tokens that start at a position whose pages it holds."""
        tokens, positions, sequences = list[int](), list[int](), list[int]()
        for sequence, start, fed in spans:
            tokens += [key & ID_MASK for key in fed]
            positions += range(start, start + len(fed))
            sequences += [sequence] * len(fed)
        inputs: dict[str, Any] = {"tokens": tokens, "positions": positions, "sequences": sequences, OUTPUT_ROWS: rows}
        sizes, longest = {TOKENS: len(tokens), OUTPUTS: len(rows)}, max(start + len(fed) for _, start, fed in spans)
        self.attached.add(spans, inputs, sizes)
        ahead = int(inputs[AHEAD].max()) if self.attached.reads_images_whole else 0
        for pool, (slots, table, visible) in zip(self.cache.pools, self._names, strict=True):
            inputs[slots] = [slot for each, start, fed in spans for slot in pool.slots(each, start, start + len(fed))]
            inputs[table] = pool.table
            sizes[visible] = min(longest, (pool.window or longest) + ahead)
        return inputs, sizes

    def extend(self, sequence: int, tokens: Sequence[int]) -> Logits:
        """Add any number of tokens. Gives the last one's logits."""
        pieces, in_flight = self.pieces(tokens, len(self.cache.tokens[sequence])), deque[Pending]()
        for number, chunk in enumerate(pieces, 1):
            if len(in_flight) == self.steps_in_flight:
                self.collect(in_flight.popleft())
            in_flight.append(self.submit([Feed(sequence, chunk)], [len(chunk) - 1] * (number == len(pieces))))
        logits: Logits = finite([self.collect(pending) for pending in in_flight][-1])[0]
        return logits

    def all_logits(self, tokens: Sequence[int]) -> Iterator[Logits]:
        """Every token's logits, from an empty context, a few rows at a time."""
        self.cache.release(0)
        for chunk in self.pieces(tokens):
            runner = self._runner_for(len(chunk))
            first, *later = chunks(range(len(chunk)), OUTPUT_LIMIT)
            yield self.step([Feed(0, chunk)], first, runner)
            for rows in later:
                sizes = {**runner.sizes, OUTPUTS: len(rows)}
                runner.repeat({OUTPUT_ROWS: np.array(rows)}, sizes)
                yield finite(runner.output("logits", sizes))

    def attachments(self, images: Sequence[tuple[int, ImageRows]], lora: object) -> Attachments:
        """Of a request. It raises for those that no step could run."""
        adapters, others = self.model.adapters, self.model.options.parallel - 1
        if not adapters and lora not in (None, [], ()):
            raise OptionError("lora chooses among the adapters that were loaded, and there are none. Load with --lora.")
        for start, rows in images if self.attached.reads_images_whole else ():
            if rows.count > min(self.room(start), self.batch - others):
                raise OptionError(
                    f"This model reads the {rows.count} tokens of an image in one step, and batch is {self.batch}. "
                    f"Load it with --batch {rows.count + max(others, PAGE_CELLS)} or more."
                )
        scales = adapters.scales_for(lora) if adapters and lora is not None else self.attached.scales
        return Attachments(images, None if scales == self.attached.scales else scales)

    def checked(self, tokens: object) -> list[int]:
        """Kernels trust these."""
        if isinstance(tokens, (str, bytes)) or not isinstance(tokens, Iterable) or getattr(tokens, "ndim", 1) != 1:
            raise OptionError(f"The tokens are {reprlib.repr(tokens)}; they must be a list of token ids.")
        context, limit = self.plan.context, self.embedded_tokens
        ids = list(islice(tokens, context + 1))
        if not ids:
            raise OptionError("The prompt is empty. Give at least one token.")
        if len(ids) > context:
            raise context_full(len(tokens) if isinstance(tokens, Sized) else f"at least {len(ids)}", context)
        for token in ids:
            whole = type(token) is int or (isinstance(token, Integral) and not isinstance(token, bool))
            if not whole or not 0 <= int(token) < limit:
                raise OptionError(
                    f"{reprlib.repr(token)} is not a token id of this model; they run from 0 to {limit - 1}."
                )
        return [int(token) for token in ids]


def _load(model: Model, plan: Plan) -> Loaded:
    label = f"Quantizing to {model.options.quantize}" if model.options.quantize else "Loading"
    try:
        with byte_progress(label, sum(own.sizes["weights"] for own in plan.own_footprints.values())) as advance:
            return Loaded(plan, model.all_weights, advance)
    finally:
        for each in (model, model.draft):
            if each and each.options.quantize:
                each.encoder.close()


def _most_tokens(graph: Graph) -> int:
    return next(node.type.bounds[0] for node in graph.nodes if isinstance(node.op, Input) and node.name == "tokens")


def chunks(items: Sequence[int], size: int) -> list[Sequence[int]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _context_full() -> ContextFullError:
    return ContextFullError("The sequences together hold more tokens than the context. Raise `context`.")


def not_finite() -> NumericsError:
    return NumericsError(
        "The model's logits are not finite: a weight is damaged, or a value overflowed. "
        "`seamline check` with the same options names the first node that goes wrong."
    )


def finite(logits: Logits) -> Logits:
    if not np.isfinite(logits).all():
        raise not_finite()
    return logits
