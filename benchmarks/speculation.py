"""What speculation gains and costs, against the same model without it: `python -m benchmarks.speculation`."""

import argparse
import random
import sys
import time
from collections.abc import Sequence
from statistics import median
from typing import Any, NamedTuple

import seamline
from seamline.engine.llm import batcher_of

from .compare import positive
from .llama_cpp import SMOLLM2
from .machine import cpu_name, usable_cores
from .processes import BenchmarkError
from .table import markdown_table

_CODE = """def total_price(items, tax_rate):
    total = 0
    for item in items:
        if item.quantity <= 0:
            raise ValueError("The quantity must be positive")
        total += item.price * item.quantity
    if total > 100:
        total = total * 0.95
    shipping = 0 if total > 50 else 4.99
    return round(total * (1 + tax_rate) + shipping, 2)
"""


class Task(NamedTuple):
    name: str
    prompt: list[int]
    sampling: dict[str, Any]


def tasks(tokenizer: seamline.Tokenizer, tokens: int) -> list[Task]:
    def chat(text: str) -> list[int]:
        return tokenizer.encode_chat([{"role": "user", "content": text}])

    edit = f"Rename the function to order_cost, and print the whole code again.\n```python\n{_CODE}```"
    endless = {"max_tokens": tokens, "ignore_eos": True, "seed": 1}
    # The reply draws evenly from the prompt's few letters, so lookup mostly finds a match, and is right by chance only.
    letters = [tokenizer.encode(letter)[-1] for letter in "abcdefgh"]
    noise = {"logit_bias": dict.fromkeys(letters, 1e4), "temperature": 100, "top_k": 8, "top_p": 1, "min_p": 0}
    return [
        Task("Copy and edit", chat(edit), {"max_tokens": tokens, "temperature": 0}),
        Task("Prose, greedy", chat("Explain how a harbour is kept free of silt."), endless | {"temperature": 0}),
        Task("Code, greedy", chat("Write a Python class for a binary search tree."), endless | {"temperature": 0}),
        Task("A new story", chat("Tell a long story about a lighthouse."), endless | {"temperature": 1.2}),
        Task("Misleading matches", random.Random(0).choices(letters, k=512), endless | noise),
    ]


def timed_reply(llm: seamline.LLM, task: Task) -> tuple[float, list[int]]:
    """Tokens per second, once the prompt is cached."""
    llm.generate(task.prompt, max_tokens=1)
    start = time.perf_counter()
    tokens = llm.generate(task.prompt, **task.sampling).tokens
    return len(tokens) / (time.perf_counter() - start), tokens


def compare(plain: seamline.LLM, drafting: seamline.LLM, task: Task, rounds: int) -> list[str]:
    """A row of the table."""
    speeds: dict[seamline.LLM, list[float]] = {plain: [], drafting: []}
    order, replies, before = [plain, drafting], set(), batcher_of(drafting).counts()
    for _ in range(rounds):
        for llm in order:
            speed, tokens = timed_reply(llm, task)
            speeds[llm].append(speed)
            replies.add(tuple(tokens))
        order.reverse()  # so that a steady drift favours nobody
    if len(replies) != 1:
        raise BenchmarkError(f"Speculation changed the reply to {task.name!r}. That is a fault of Seamline's.")
    after, without, with_draft = batcher_of(drafting).counts(), median(speeds[plain]), median(speeds[drafting])
    accepted, drafted = after.accepted_tokens - before.accepted_tokens, after.drafted_tokens - before.drafted_tokens
    ratio = median(ours / theirs for ours, theirs in zip(speeds[drafting], speeds[plain], strict=True))
    guesses = f"{accepted // rounds} of {drafted // rounds}"
    return [task.name, str(len(tokens)), guesses, f"{without:.1f}", f"{with_draft:.1f}", f"{ratio:.2f}"]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("model", nargs="?", default=SMOLLM2, help="a trained model with a chat template")
    parser.add_argument("--quantize", default="q8_0", help="at load; none leaves the file's types")
    parser.add_argument("--draft", default="auto", help="auto, mtp or a smaller model")
    parser.add_argument("--draft-tokens", type=positive, help="most tokens guessed in a step")
    parser.add_argument("--rounds", type=positive, default=5, help="turns with and without drafts")
    parser.add_argument("-t", "--threads", type=positive, default=usable_cores(), help="threads of the model")
    parser.add_argument("-n", "--generate", type=positive, default=128, help="most tokens of a reply")
    given = parser.parse_args(argv)
    quantize = None if given.quantize == "none" else given.quantize
    options = {"devices": "cpu", "quantize": quantize, "threads": given.threads, "context": 1024 + given.generate}
    try:
        with (
            seamline.load(given.model, **options) as plain,
            seamline.load(given.model, draft=given.draft, draft_tokens=given.draft_tokens, **options) as drafting,
        ):
            rows = [compare(plain, drafting, task, given.rounds) for task in tasks(plain.tokenizer, given.generate)]
    except (BenchmarkError, seamline.SeamlineError) as error:
        sys.exit(str(error))
    print(f"{cpu_name()}; {given.model}, quantize {given.quantize}, draft {given.draft}, threads {given.threads}")
    print("Tokens per second, and the ratio within a round: the medians of the rounds\n")
    print(markdown_table(("Task", "Tokens", "Guesses right", "Without", "With", "Ratio"), rows))


if __name__ == "__main__":
    main()
