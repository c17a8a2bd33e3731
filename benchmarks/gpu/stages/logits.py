"""A full-size model's logits on the card, against the cpu back end's with f32 activations."""

from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from seamline import load

from ...processes import BenchmarkError
from ..card import load_on_card
from ..conversation import conversation, conversation_options, worst_error
from ..setting import Model, Workload
from ..worker import Worker

_MARGIN, _LEAST, _MOST = 2, 0.01, 0.6
"""Rounding errors grow with a model's depth, so the limit is a multiple of the cpu's own, within these bounds."""


def run(worker: Worker) -> None:
    workload = worker.setting.workload
    models = [*filter(None, map(_shallow, workload.models)), *workload.models]
    worker.run({model.name: partial(_compare, model, workload) for model in models})


def _shallow(model: Model) -> Model | None:
    """The same kernels and tiles, with too few layers for rounding to hide a small mistake."""
    layers = model.shape.count("full_attention_interval") or 2
    if layers >= model.shape.layers:
        return None
    return Model(f"{model.name}-{layers}l", replace(model.shape, layers=layers), model.mix)


def _compare(model: Model, workload: Workload) -> dict[str, float]:
    options = conversation_options(workload)
    with load_on_card(model, **options) as llm:
        logits = [conversation(llm, workload)]
    for precision in ("fast", "high"):
        with load(model.file, devices="cpu", precision=precision, **options) as llm:
            logits.append(conversation(llm, workload))
    return judge(*logits)


def judge(card: NDArray[np.float32], cpu: NDArray[np.float32], exact: NDArray[np.float32]) -> dict[str, float]:
    error, usual = worst_error(card, exact), worst_error(cpu, exact)
    limit = min(max(_MARGIN * usual, _LEAST), _MOST)
    if error > limit:
        rows = ", ".join(f"{worst_error(*pair):.2g}" for pair in zip(card, exact, strict=True))
        raise BenchmarkError(f"The card's error is {error:.3g}, cpu's {usual:.3g}, the limit {limit:.3g}. Rows: {rows}")
    same = int((card.argmax(-1) == exact.argmax(-1)).sum())
    return {"Card's error": error, "cpu's error": usual, "Limit": limit, "Rows": len(card), "Same top token": same}
