"""Decides which models are loaded. Only the event loop's thread changes it, except in `adopt`, `open` and `close`.

Loads take turns, first come first served. The one whose turn it is marks the models that must leave, and later requests
for those wait behind it. So a request waits for requests that began before that mark, and for one load of each model.
"""

import asyncio
import gc
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Sequence
from contextlib import ExitStack, asynccontextmanager
from typing import Any, Literal

from ...engine.llm import LLM
from ...engine.local_models.budgets import Budgets, Bytes, Planned, need_of
from ...errors import SeamlineError
from ..refusals import ApiError, as_api_error
from ..service import Service
from ..transport.threads import started_threads
from .abilities import Abilities

_MOST_NAMED = 100


class Resident:
    """A model's place in the pool."""

    def __init__(self, service: Service) -> None:
        self.service, self.name = service, service.name
        self.status: Literal["loaded", "loading", "unloaded"] = "unloaded"
        self.need: Bytes = {}
        """Set from before its first byte is allocated until its last is freed."""
        self.context: int | None = None
        """That of its latest plan."""
        self.requests = self.loads = 0
        self.waiting: list[asyncio.Future[None]] = []
        self.is_leaving = self.is_coming = False
        self.last_used = 0.0
        self.idle_seconds = service.entry.idle_seconds
        self.timer: asyncio.TimerHandle | None = None

    @property
    def shown_status(self) -> str:
        """To a client it is loading from its first request on."""
        return "loading" if self.status == "unloaded" and self.waiting else self.status


class Pool:
    budgets: Budgets

    def __init__(self, services: Iterable[Service], is_alone: bool, most: int, log: Callable[[str], None]) -> None:
        """A model that `is_alone` is loaded at the start, and answers to any name. `most` is 0 for no limit."""
        self.residents = {service.name: Resident(service) for service in services}
        self.is_alone, self._most, self._log = is_alone, most, log
        self.unloads = not is_alone or any(each.idle_seconds is not None for each in self.residents.values())
        self._turn, self._changed = asyncio.Lock(), asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._threads = ExitStack()

    def adopt(self, llm: LLM) -> None:
        """The one model, loaded by the caller."""
        (resident,) = self.residents.values()
        resident.service.loaded, resident.status, resident.loads = llm, "loaded", 1
        resident.need, resident.context = need_of(llm.plan), llm.plan.context
        resident.service.abilities = Abilities.of(llm._session.model)
        self.budgets = Budgets(llm.plan.trial.devices.values())
        if self.unloads and self.budgets.spans_ranks:
            self._log("--idle-seconds changes nothing: a model over ranks stays loaded.")
            self.unloads = False

    def open(self) -> None:
        if self.unloads:
            self._threads.callback(self.budgets.close)
        self._threads.callback(self._close_models)
        if self.unloads:  # a plan, for /plan or for a refusal, need not wait for a load
            self._planner = self._threads.enter_context(started_threads(1, "seamline-plan"))
            self._loader = self._threads.enter_context(started_threads(1, "seamline-load"))

    def start_timers(self) -> None:
        for resident in self.residents.values():
            self._settle(resident)

    async def stop(self) -> None:
        self.unloads = False
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def close(self) -> None:
        """It waits for a load that is under way."""
        self._threads.close()
        self._close_models()

    def named(self, name: str | None) -> Resident:
        """The name is only compared with the ids."""
        if self.is_alone or (not name and len(self.residents) == 1):
            return next(iter(self.residents.values()))
        if name in self.residents:
            return self.residents[name]
        raise self.unknown(name)

    def unknown(self, name: str | None) -> ApiError:
        ids = [*self.residents]
        choices = ", ".join(ids[:_MOST_NAMED]) + " and the rest of /v1/models" * (len(ids) > _MOST_NAMED)
        if not name:
            message = f"The request names no model. Set model to one of: {choices}."
            return ApiError(400, message, code="missing_required_parameter", param="model")
        message = f"This server has no model {name[:100]!r}. Use one of: {choices}."
        return ApiError(404, message, code="model_not_found", param="model")

    @asynccontextmanager
    async def holding(self, resident: Resident, wait: Callable[[asyncio.Future[None]], Any]) -> AsyncIterator[None]:
        """The model is loaded inside this. `wait` is awaited until the future that it gets is done."""
        ticket = asyncio.get_running_loop().create_future()
        resident.waiting.append(ticket)
        try:
            self._settle(resident)
            await wait(ticket)
            ticket.result()
            yield
        finally:
            if ticket.cancel():
                resident.waiting.remove(ticket)
            elif ticket.exception() is None:
                resident.requests -= 1
                resident.last_used = time.monotonic()
            self._settle(resident)

    async def planned(self, resident: Resident) -> Planned:
        """What a load would do now."""
        entry = resident.service.entry

        def plan() -> Planned:
            return self.budgets.plan(entry.source, entry.options, is_alone=self.is_alone)

        try:
            planned = await asyncio.get_running_loop().run_in_executor(self._planner, plan)
        except Exception as error:
            raise self._failure(resident, error) from None
        resident.context, resident.service.abilities = planned.plan.context, Abilities.of(planned.model)
        return planned

    def _settle(self, resident: Resident) -> None:
        """Called after every change of a model or of its requests."""
        if resident.timer:
            resident.timer.cancel()
        if resident.status == "loaded" and not resident.is_leaving:
            resident.requests += len(resident.waiting)
            while resident.waiting:
                resident.waiting.pop(0).set_result(None)
            if self.unloads and not resident.requests and resident.idle_seconds is not None:
                resident.timer = asyncio.get_running_loop().call_later(
                    resident.idle_seconds, lambda: self._start(self._expire(resident))
                )
        elif self.unloads and resident.status == "unloaded" and resident.waiting and not resident.is_coming:
            resident.is_coming = True
            self._start(self._bring_in(resident))
        self._changed.set()

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.ensure_future(work))
        task.add_done_callback(self._tasks.discard)

    async def _expire(self, resident: Resident) -> None:
        if self._is_idle(resident):
            await self._unload(resident, "it was idle")

    async def _bring_in(self, resident: Resident) -> None:
        try:
            planned = await self.planned(resident)
            if not planned.plan.fits:
                raise ApiError(400, f"{resident.name}: {planned.plan.refusal()}", code="model_does_not_fit")
            async with self._turn:
                if await self._make_room(resident, need_of(planned.plan)):
                    await self._load(resident, planned)
        except Exception as error:
            refusal = error if isinstance(error, ApiError) else self._failure(resident, error)
            while resident.waiting:
                resident.waiting.pop().set_exception(ApiError(refusal.status, str(refusal), code=refusal.code))
        resident.is_coming = False
        self._settle(resident)

    async def _make_room(self, resident: Resident, need: Bytes) -> bool:
        """False if every request for it has left meanwhile."""
        marked: list[Resident] = []
        try:
            while resident.waiting:
                self._changed.clear()
                holders = sorted((each for each in self.residents.values() if each.need), key=lambda r: r.last_used)
                going = [each for each in holders if each.status != "loaded"]
                idle = [each for each in holders if self._is_idle(each)]
                if (victims := self._fewest([*going, *idle], holders, need)) == []:
                    return True
                if victims and victims[0] in idle:
                    await self._unload(victims[0], f"{resident.name} needs the room")
                    continue
                if victims is None and not marked:
                    order = [*going, *idle, *(each for each in holders if each not in going + idle)]
                    marked = self._fewest(order, holders, need) or []
                    for each in marked:
                        each.is_leaving = True
                await self._changed.wait()
            return False
        finally:
            for each in marked:
                each.is_leaving = False
                self._settle(each)

    def _fewest(self, order: Sequence[Resident], holders: Sequence[Resident], need: Bytes) -> list[Resident] | None:
        """The earliest in `order` that make room, without any that could stay. None if all of them would not."""

        def is_enough(leaving: Sequence[Resident]) -> bool:
            staying = [each.need for each in holders if each not in leaving]
            return self.budgets.hold([need, *staying]) and not 0 < self._most <= len(staying)

        victims = list(order)
        if not is_enough(victims):
            return None
        for spared in reversed(order):
            if is_enough(rest := [each for each in victims if each is not spared]):
                victims = rest
        return victims

    @staticmethod
    def _is_idle(resident: Resident) -> bool:
        return resident.status == "loaded" and not resident.requests

    async def _load(self, resident: Resident, planned: Planned) -> None:
        def load() -> None:
            resident.service.loaded = planned.load()
            collect_garbage()

        resident.status, resident.need, started = "loading", need_of(planned.plan), time.monotonic()
        try:
            await asyncio.get_running_loop().run_in_executor(self._loader, load)
        except Exception:
            resident.status, resident.need = "unloaded", {}
            raise
        resident.status, resident.last_used = "loaded", time.monotonic()
        resident.loads += 1
        self._log(
            f"Loaded {resident.name} in {resident.last_used - started:.1f} s, with a context of {resident.context}"
        )
        for choice in planned.plan.choices:
            self._log(f"note: {resident.name}: {choice}")

    async def _unload(self, resident: Resident, why: str) -> None:
        def unload() -> None:
            _close(resident.service)
            collect_garbage()

        resident.status, resident.idle_seconds = "unloaded", resident.service.entry.idle_seconds
        resident.is_coming = True  # no load of it begins before this has ended
        try:
            await asyncio.get_running_loop().run_in_executor(self._loader, unload)
            self._log(f"Unloaded {resident.name}: {why}")
        finally:
            resident.need, resident.is_coming = {}, False
            self._settle(resident)

    def _failure(self, resident: Resident, error: Exception) -> ApiError:
        if not isinstance(error, SeamlineError):
            return as_api_error(error)
        self._log(f"error: {resident.name} cannot be loaded: {error}")
        cause = resident.service.without_folders(str(error)) or "The server's log has the cause."
        return ApiError(500, f"{resident.name} cannot be loaded. {cause}", code="model_load_failed")

    def _close_models(self) -> None:
        for resident in self.residents.values():
            _close(resident.service)


def _close(service: Service) -> None:
    llm, service.loaded = service.loaded, None
    if llm:
        llm.close()


def collect_garbage() -> None:
    """A plan's graphs are frozen, so that no request waits while they are searched. They may be dead by now."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()
