"""`interrupt_script.py MODEL COUNT`: a signal's handler raises in the main thread, at random moments of every call."""

import faulthandler
import random
import signal
import sys
import threading
import time

import numpy as np
from batching_support import is_at_rest

import seamline
from seamline.graph import Builder

PROMPT, GREEDY = [1, 2, 3], {"temperature": 0, "ignore_eos": True}
LONG = {"seed": 1, "temperature": 1.5, "max_tokens": 20, "ignore_eos": True}
CHAT = [{"role": "user", "content": "Hi"}]


class TimeIsUpError(Exception):
    pass


def main(model, count):
    llm, g, chance = seamline.load(model, devices="cpu", parallel=3, context=256), Builder(), random.Random(0)
    llm.tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    program = seamline.compile(g.finish(y=g.input("x", (2, 3)) * 2.0), devices="cpu")
    calls = [
        lambda: llm.generate(PROMPT, max_tokens=1, **GREEDY).tokens,
        lambda: llm.generate("text", max_tokens=4, **GREEDY).tokens,
        lambda: "".join(llm.stream(PROMPT, max_tokens=3, **GREEDY)),
        lambda: [reply.tokens for reply in llm.generate_many([PROMPT, [4], [5], [6]], max_tokens=2, **GREEDY)],
        lambda: llm.chat(CHAT, max_tokens=2, **GREEDY).tokens,
        lambda: llm.logits(PROMPT).tolist(),
        lambda: program(x=np.ones((2, 3)))["y"].tolist(),
    ]
    usual, theirs = [call() for call in calls], llm.generate([7, 8], **LONG).tokens
    ended, heard, raising = threading.Event(), [], []

    def bystander():
        while not ended.wait(0.02):
            try:
                heard.append(llm.generate([7, 8], **LONG).tokens)
            except BaseException as error:
                heard.append(error)

    def on_alarm(*_):
        if raising:
            raise raising[0]

    bystanders = [threading.Thread(target=bystander, daemon=True) for _ in range(2)]
    for thread in bystanders:
        thread.start()
    signal.signal(signal.SIGALRM, on_alarm)
    sys.unraisablehook = lambda _: None  # an interrupt may land in a finalizer
    for number in range(count):
        faulthandler.dump_traceback_later(120, exit=True)
        index = number % len(calls)
        try:
            try:
                raising = [chance.choice([KeyboardInterrupt, TimeIsUpError])]
                # More follow, some of them while the first is being handled.
                signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-6, 2e-3), chance.uniform(1e-5, 3e-4))
                while True:
                    assert calls[index]() == usual[index]
            finally:
                raising = []
        except (KeyboardInterrupt, TimeIsUpError):
            signal.setitimer(signal.ITIMER_REAL, 0)
        assert calls[index]() == usual[index], number
    while len(heard) < 2:
        time.sleep(0.01)
    ended.set()
    for thread in bystanders:
        thread.join()
    assert not [reply for reply in heard if reply != theirs]
    assert is_at_rest(llm)
    print(f"{count} interrupts beside {len(heard)} replies")


main(sys.argv[1], int(sys.argv[2]))
