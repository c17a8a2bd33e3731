"""A full-size model's replayed CUDA graphs, against its kernels launched one by one."""

from functools import partial

from ..card import load_on_card
from ..conversation import conversation, conversation_options, require_repeats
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
        require_repeats(llm, eager, workload)
    return {"Rows": len(eager), "Identical replays": workload.repeats}
