"""/memory"""

from collections import Counter

from ...engine.batching.stepper import Counts
from ...engine.llm import LLM, batcher_of
from ..encoding import Json
from .abilities import GENERATION
from .pool import Pool


def held_bytes(pool: Pool) -> Counter[str]:
    """Counted from the buffers. A model that is coming or going counts with all of its plan."""
    held: Counter[str] = Counter()
    for resident in pool.residents.values():
        if resident.status == "loaded" and (llm := resident.service.loaded):
            held.update({device: sum(kinds.values()) for device, kinds in llm.memory().items()})
        else:
            held.update(resident.need)
    return held


def batch_counts(llm: LLM | None) -> Counts | None:
    """An embedder has neither sequences nor a cache."""
    return batcher_of(llm).counts() if llm and llm._purpose == GENERATION else None


def memory_json(pool: Pool) -> Json:
    held, models = held_bytes(pool), []
    for resident in (each for each in pool.residents.values() if each.status == "loaded"):
        llm = resident.service.llm
        pages, free = (counts.pages, counts.free_pages) if (counts := batch_counts(llm)) else (0, 0)
        about = {"id": resident.name, "status": resident.status, "requests": resident.requests, "memory": llm.memory()}
        models.append(about | {"cache_pages": pages, "cache_pages_free": free})
    devices = [
        {"name": name, "budget": limit, "held": held[name]}
        for name, limit in pool.budgets.limits.items()
        if limit is not None or held[name] or name == pool.budgets.host
    ]
    return {"devices": devices, "models": models}
