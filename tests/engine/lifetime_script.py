"""Scenes that fork, or count what a process holds, and so need one of their own: `lifetime_script.py SCENE MODEL`."""

import faulthandler
import gc
import os
import resource
import signal
import sys
import threading
import traceback
import weakref
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np
import psutil
import pytest

import seamline
from seamline.backends.cpu import jit
from seamline.backends.cpu.pool import ThreadPool
from seamline.engine import forks
from seamline.engine.batching import generation
from seamline.graph import Builder, Op

PROMPT, GREEDY = [1, 2, 3], {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
X = np.arange(6.0).reshape(2, 3)
PATIENCE = 200


def load():
    return seamline.load(sys.argv[2], devices="cpu", threads=3, context=64)


def doubling(*ops):
    g = Builder()
    y = g.input("x", X.shape) * 2.0
    for op in ops:
        y = g.apply(op, y)
    return seamline.compile(g.finish(y=y), devices="cpu", threads=3)


@contextmanager
def in_a_child():
    """Use as `with in_a_child() as here: if here: ...`. The child leaves through the interpreter's usual exit."""
    if child := os.fork():
        yield False
        assert os.waitpid(child, 0)[1] == 0, "the child failed, or hung"
        return
    signal.alarm(PATIENCE)
    try:
        yield True
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    sys.exit(0)


@contextmanager
def another_thread_inside(owner, name, work, *, seconds=PATIENCE):
    """While `work` is held at its first call of this function."""
    arrived, may_go, results, original = threading.Event(), threading.Event(), [], getattr(owner, name)

    def held(*arguments):
        setattr(owner, name, original)
        arrived.set()
        may_go.wait(seconds)
        return original(*arguments)

    setattr(owner, name, held)
    thread = threading.Thread(target=lambda: results.append(work()))
    thread.start()
    assert arrived.wait(PATIENCE)
    try:
        yield results
    finally:
        may_go.set()
        thread.join()


def refused(message, *calls):
    for call in calls:
        with pytest.raises(seamline.SeamlineError, match=message):
            call()


def idle_at_the_fork():
    with load() as llm, doubling() as program:
        wanted, logits = llm.generate(PROMPT, **GREEDY).text, llm.logits(PROMPT * 20)
        stream = llm.stream(PROMPT, **GREEDY)
        first = next(stream)
        for process in (in_a_child(), nullcontext(True)):
            with process as here:
                if here:
                    assert first + "".join(stream) == wanted
                    assert np.array_equal(llm.logits(PROMPT * 20), logits)
                    assert np.array_equal(program(x=X)["y"], 2 * X)
                    llm.close()


def busy_at_the_fork():
    with load() as llm:
        wanted = llm.generate(PROMPT, **GREEDY).text
        for owner, name in ((ThreadPool, "run"), (generation.Generation, "__init__")):
            stream = llm.stream(PROMPT, **GREEDY)
            with (
                another_thread_inside(owner, name, lambda: llm.generate(PROMPT, **GREEDY).text) as results,
                in_a_child() as here,
            ):
                if here:
                    refused("forked while", lambda: llm.generate(PROMPT), lambda: llm.logits(PROMPT), stream.__next__)
                    llm.close()
                    assert load().generate(PROMPT, **GREEDY).text == wanted
            assert results == ["".join(stream)] == [wanted]
    with doubling() as program, another_thread_inside(ThreadPool, "run", lambda: program(x=X)), in_a_child() as here:
        if here:
            refused("forked while", lambda: program(x=X))
            program.close()


def compiling_at_the_fork():
    """It must be a process's first scene. The other thread is compiling, and then in a cached property."""
    for owner, name in ((jit, "object_code"), (ThreadPool, "__init__")):
        with another_thread_inside(owner, name, doubling, seconds=1), in_a_child() as here:
            if here:
                assert np.array_equal(doubling()(x=X)["y"], 2 * X)


def on_a_card_at_the_fork():
    with load() as llm, doubling() as program:
        forks.HostMemoryBackend = type("NoDeviceOfThese", (), {})
        with in_a_child() as here:
            if here:
                refused("parent's cards or ranks", lambda: llm.generate(PROMPT), lambda: program(x=X))


def closed_from_inside_a_call():
    @dataclass(frozen=True)
    class Closes(Op):
        def infer(self, x):
            return x

        def evaluate(self, x):
            program.close()

    with doubling(Closes()) as program:
        refused("inside one of its own steps", lambda: program(x=X))


def closed_while_in_use():
    llm, program = load(), doubling()

    def generate():
        refused("closed", lambda: llm.generate(PROMPT, temperature=0, ignore_eos=True))
        return True

    stream = llm.stream(PROMPT, **GREEDY)
    with another_thread_inside(ThreadPool, "run", generate, seconds=0.5) as results:
        llm.close()
    assert results == [True]
    with another_thread_inside(ThreadPool, "run", lambda: program(x=X), seconds=0.5) as results:
        program.close()
    assert np.array_equal(results[0]["y"], 2 * X)
    refused("closed", stream.__next__, lambda: llm.read(PROMPT, "logits"), lambda: seamline.profile(llm))
    refused(
        "closed", lambda: program(x=X), lambda: seamline.bench(program, x=X), lambda: seamline.profile(program, x=X)
    )
    for closed in (llm, program):
        closed.close()
        assert closed.plan.fits and not any(closed.memory()["cpu"].values())


def fifty_loads():
    def holdings(rounds):
        for _ in range(rounds):
            with load() as llm, doubling() as program:
                llm.generate("a", **GREEDY), next(llm.stream("b", ignore_eos=True)), program(x=X)
        process = psutil.Process()
        handles = threading.active_count(), process.num_fds()  # these may not wait for the collector
        del llm, program
        gc.collect()
        return handles, len(gc.get_objects()), process.memory_info().rss

    handles = threading.active_count(), psutil.Process().num_fds()
    before, after = holdings(10), holdings(50)
    print(before, after)
    assert after[0] == before[0] == handles
    assert after[1] - before[1] < 50 and after[2] - before[2] < 4 << 20


def closed_without_the_collector():
    gc.disable()
    for ending in (seamline.LLM.close, id):
        llm = load()
        llm.generate("a", **GREEDY), next(llm.stream("b", ignore_eos=True)), llm.logits(PROMPT)
        session = llm._session
        held = [session, session.model, session.model.file, session.plan, llm.tokenizer, llm.tokenizer._vocabulary]
        held = [weakref.ref(each) for each in (*held, *session.plan.trial.devices.values())]
        memory = [weakref.ref(buffer.memory) for buffer in session.plan.trial.devices["cpu"].buffers]
        ending(llm)
        assert memory and (ending is id or not any(each() is not None for each in memory))
        del llm, session
        alive = [type(each()) for each in held + memory if each() is not None]
        assert not alive, alive
        assert threading.active_count() == 1
    gc.enable()


def too_many_threads():
    """Each stack takes address space."""
    load().close()
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (1 << 30), resource.RLIM_INFINITY))
    refused("refused to start another thread", lambda: seamline.load(sys.argv[2], devices="cpu", threads=1000))
    assert threading.active_count() == 1
    with load() as llm:
        assert llm.generate(PROMPT, **GREEDY).tokens


if __name__ == "__main__":
    faulthandler.enable()
    for scene in sys.argv[1].split(","):
        print(scene, flush=True)
        globals()[scene]()
