import threading

import numpy as np

import seamline
from seamline.engine.batching.generation import Piece, Reply, Request
from seamline.engine.llm import batcher_of, sampling_for


class _Gate:
    """Lets steps run only while somebody waits for them, so that a test decides what arrives between which steps."""

    def __init__(self, batcher):
        self.jobs, self.stepper, self.done = batcher._thread.jobs, batcher._thread.stepper, None
        self.arrived = threading.Event()

    def __call__(self):
        if self.done and self.done():
            self.done = None
            self.arrived.set()
        everyone = [*self.stepper._open, *self.stepper.submitted.copy()]
        waits = self.done or self.jobs or not all(is_client(each) for each in everyone)
        return bool(waits) and (type(self.stepper).step(self.stepper) or bool(self.done))


def is_client(generation):
    return isinstance(getattr(generation.listener, "__self__", None), Client)


def drive(batcher, done):
    gate = batcher._thread.stepper.step
    gate.arrived.clear()
    gate.done = done
    batcher.wake()
    assert gate.arrived.wait(600)


class Client:
    """One request, submitted as a server would, and all that its listener heard."""

    def __init__(self, llm, prompt, top_logprobs=None, scores_prompt=False, reuses_prefix=True, lora=None, **sampling):
        self.batcher, self.events = batcher_of(llm), []
        vars(self.batcher._thread.stepper).setdefault("step", _Gate(self.batcher))
        resolved = sampling_for(llm, {"ignore_eos": True, **sampling})
        request = Request(prompt, resolved, True, top_logprobs, scores_prompt, reuses_prefix, lora=lora)
        self.handle = self.batcher.submit(request, self.hear)

    def hear(self, event):
        self.events.append(event)

    @property
    def tokens(self):
        return [token for event in self.events if isinstance(event, Piece) for token in event.tokens]

    @property
    def outcome(self):
        return self.events[-1] if self.events and isinstance(self.events[-1], (Reply, Exception)) else None

    def wait(self):
        drive(self.batcher, lambda: self.outcome)
        return self.outcome


def is_at_rest(llm):
    batcher_of(llm)._thread.park()()  # it has then heard of all that was cancelled
    counts = batcher_of(llm).counts()
    return (counts.waiting, counts.running, counts.free_pages) == (0, 0, counts.pages)


def assert_matches_reference(path, prompts, clients):
    """Each token's reported probability, against a pass of the reference back end over that sequence alone."""
    with seamline.load(path, devices="reference", context=256) as reference:
        for prompt, client in zip(prompts, clients, strict=True):
            logits = reference.logits(prompt + client.tokens)[len(prompt) - 1 : -1].astype(np.float64)
            wanted = logits - np.logaddexp.reduce(logits, -1, keepdims=True)
            found = [each.logprob for piece in client.events[:-1] for each in piece.logprobs]
            assert found and np.allclose(found, wanted[range(len(found)), client.tokens], atol=0.02)
