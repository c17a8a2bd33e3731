"""A full-size model's replayed CUDA graphs, against its kernels launched one by one."""

from functools import partial

import numpy as np

from ...processes import BenchmarkError
from ..card import load_on_card
from ..conversation import conversation, conversation_options, worst_error
from ..setting import Model, Workload
from ..worker import Worker


def run(worker: Worker) -> None:
    workload = worker.setting.workload
    worker.run({model.name: partial(_compare, model, workload) for model in workload.models[: workload.cases]})


def _compare(model: Model, workload: Workload) -> dict[str, int]:
    options = conversation_options(workload)
    with load_on_card(model, cuda_graphs=False, **options) as llm:
        eager = conversation(llm, workload)
    with load_on_card(model, **options) as llm:
        # The first time captures each bucket. A race between programs may show in only some of the others.
        for attempt in range(1 + workload.repeats):
            if not np.array_equal(replayed := conversation(llm, workload), eager):
                rows = np.flatnonzero((replayed != eager).any(-1)).tolist()
                raise BenchmarkError(
                    f"In run {attempt}, rows {rows} differ by up to {worst_error(replayed, eager):.3g}."
                )
    return {"Rows": len(eager), "Identical replays": workload.repeats}
