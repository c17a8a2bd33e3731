"""Tries whole models with launches that start before the one before has ended."""

from statistics import median
from unittest.mock import patch

from seamline import LLM
from seamline.backends.cuda import lowering
from seamline.backends.cuda.lowering import tuning
from seamline.engine.profiling.speed import measure_speed

from ..card import load_on_card
from ..conversation import conversation, conversation_options, require_repeats
from ..setting import Model, Workload
from .candidates import Tile

KEY, ON = "overlap", {"on": 1}


def require_same_logits(workload: Workload) -> None:
    for model in workload.models[: workload.cases]:
        # With the same tiles, so that sums have the same order.
        with patch.object(lowering, "overlaps", lambda context: False), _loaded(model, ON, workload) as llm:
            in_turn = conversation(llm, workload)
        with _loaded(model, ON, workload) as llm:
            require_repeats(llm, in_turn, workload)


def token_microseconds(workload: Workload, tile: Tile) -> float:
    with _loaded(workload.dense, tile, workload, parallel=1) as llm:
        return 1e6 / median(measure_speed(llm._session, 0, workload.generate, 0, workload.repeats).decode)


def _loaded(model: Model, tile: Tile, workload: Workload, **options: int) -> LLM:
    others = tuning.from_table
    with patch.object(tuning, "from_table", lambda question: tile if question.key == KEY else others(question)):
        return load_on_card(model, **conversation_options(workload) | options)
