"""The card's own rates, then prefill and decode by depth and number of sequences, and torch in bf16."""

from functools import partial

import torch

from seamline import DoesNotFitError
from seamline.engine.profiling.speed import measure_speed

from ...torch_llama import TorchLlama
from ..card import load_on_card, open_card, seconds_of
from ..conversation import room_for
from ..points import RATES, Figures, Point, points
from ..setting import Workload
from ..worker import Item, NotApplicableError, Worker


def run(worker: Worker) -> None:
    workload = worker.setting.workload
    first, *others = points(workload)
    items: dict[str, Item] = {
        RATES: partial(_rates, workload),
        first.name: partial(_seamline, first, workload),
        "no CUDA graphs": partial(_seamline, first, workload, graphs=False),
        "torch": partial(_torch, first, workload),
    }
    worker.run(items | {point.name: partial(_seamline, point, workload) for point in others})


def _rates(workload: Workload) -> dict[str, float]:
    """Bytes read, and f16 operations, in a second."""
    hardware, side = open_card().hardware, workload.probe_side
    with hardware.current():
        square = torch.randn(side, side, dtype=torch.float16, device=hardware.device)
        large = torch.randn(4 * side * side, device=hardware.device)
    reading = seconds_of(lambda: [large.sum() for _ in range(8)], hardware, workload.repeats) / 8
    multiplying = seconds_of(lambda: [square @ square for _ in range(4)], hardware, workload.repeats) / 4
    return {"bytes": large.nbytes / reading, "operations": 2 * side**3 / multiplying}


def _seamline(point: Point, workload: Workload, graphs: bool = True) -> Figures:
    prompt = workload.prompt if point.sequences == 1 else 0  # prompts are read one after another anyway
    room = room_for(point.depth + max(prompt, workload.generate), point.sequences)
    try:
        llm = load_on_card(point.model, cuda_graphs=graphs, **room)
    except DoesNotFitError:
        raise NotApplicableError("It does not fit this card.") from None
    with llm:
        speeds = measure_speed(llm._session, prompt, workload.generate, point.depth, workload.repeats)
    return point.figures("Seamline" if graphs else "Seamline, no CUDA graphs", speeds.prefill, speeds.decode)


def _torch(point: Point, workload: Workload) -> Figures:
    """Its decode repeats one position, halfway through the reply, and includes no transfer."""
    hardware, halfway = open_card().hardware, max(workload.generate // 2, 1)
    with hardware.current():
        model = TorchLlama(point.model.shape, workload.prompt + workload.generate, hardware.device)
        steps = model.step(0, workload.prompt), model.step(halfway, halfway + 1)
    prefill, decode = (seconds_of(step, hardware, workload.repeats) for step in steps)
    return point.figures("torch, bf16", [workload.prompt / prefill], [1 / decode]) | {"bytes": model.weight_bytes}
