"""One series of steps that reaches each kind of kernel, for the stages that compare or measure a whole model."""

import numpy as np
from numpy.typing import NDArray

from seamline import LLM
from seamline.engine.session import Feed
from seamline.graph.ops import PAGE_CELLS

from ..processes import BenchmarkError
from .setting import Workload


def room_for(length: int, sequences: int) -> dict[str, int]:
    """The options of `load` for sequences of this length."""
    return {"parallel": sequences, "context": -(-length // PAGE_CELLS) * PAGE_CELLS * sequences}


def conversation_options(workload: Workload) -> dict[str, int]:
    length = workload.prompt + sum(workload.later_steps) + 2 * len(workload.sequences)
    return room_for(length, max(workload.sequences))


def conversation(llm: LLM, workload: Workload) -> NDArray[np.float32]:
    """The logits after a prompt, after each later step, and of steps that several sequences share."""
    session, rng = llm._session, np.random.default_rng(0)

    def tokens(count: int) -> list[int]:
        return [int(token) for token in rng.integers(0, session.embedded_tokens, count)]

    session.cache.clear()
    rows = [session.extend(0, tokens(count))[None].copy() for count in (workload.prompt, *workload.later_steps)]
    for count in workload.sequences[1:]:
        rows.append(session.step([Feed(sequence, tokens(1)) for sequence in range(count)], range(count)).copy())
    return np.concatenate(rows)


def require_repeats(llm: LLM, wanted: NDArray[np.float32], workload: Workload) -> None:
    """To the bit. The first run captures each bucket. A race between programs may show in only some of the others."""
    for attempt in range(1 + workload.repeats):
        if not np.array_equal(found := conversation(llm, workload), wanted):
            rows = np.flatnonzero((found != wanted).any(-1)).tolist()
            raise BenchmarkError(f"In run {attempt}, rows {rows} differ by up to {worst_error(found, wanted):.3g}.")


def worst_error(actual: NDArray[np.float32], wanted: NDArray[np.float32]) -> float:
    """Of any row, relative to its length. What is not a number is infinitely wrong."""
    errors = np.linalg.norm(actual - wanted, axis=-1) / np.linalg.norm(wanted, axis=-1)
    return float(np.nan_to_num(errors, nan=np.inf).max())
