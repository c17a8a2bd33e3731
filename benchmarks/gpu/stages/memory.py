"""Planned bytes against those that the driver says are gone, once kernels are loaded and graphs captured."""

from functools import partial

from seamline.backends.cuda.backend import CudaBackend

from ...processes import BenchmarkError
from ..card import load_on_card, open_card
from ..conversation import conversation, conversation_options
from ..setting import CARD, Model, Workload
from ..worker import Worker


def run(worker: Worker) -> None:
    workload, card = worker.setting.workload, open_card()
    models = workload.models[: workload.cases]
    worker.run({model.name: partial(_measure, model, workload, card) for model in models})


def _measure(model: Model, workload: Workload, card: CudaBackend) -> dict[str, float]:
    free = card.hardware.free_bytes
    before = free()
    with load_on_card(model, **conversation_options(workload)) as llm:
        planned, allocated = {each["name"]: each for each in llm.plan.describe_devices()}[CARD], llm.memory()[CARD]
        if any(planned[kind] != size for kind, size in allocated.items()):
            raise BenchmarkError(f"The plan was {planned}, but {allocated} is allocated.")
        loaded = before - free()
        conversation(llm, workload)
        running = before - free()
    return judge(sum(allocated.values()), card.reserve, loaded, running, before - free())


def judge(planned: int, reserve: int, loaded: int, running: int, closed: int) -> dict[str, float]:
    sizes = {"Planned": planned, "Reserve": reserve, "Loaded": loaded, "Running": running, "Closed": closed}
    figures = {f"{name}, MiB": size / 2**20 for name, size in sizes.items()}
    if max(loaded, running) > planned + reserve:
        raise BenchmarkError(f"The model takes more than its plan and the reserve: {figures}")
    if closed > reserve:
        raise BenchmarkError(f"Closing the model leaves more than the reserve: {figures}")
    return figures
