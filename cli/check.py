"""`seamline check`"""

import click

from ..options import Options
from .command import command, flag, takes_model
from .output import result

_PROMPT = "The quick brown fox jumps over the lazy dog, and 12 of its friends watch from the old stone bridge."


@command
@takes_model
@flag("prompt", str, "Its first 64 tokens are used.", "--prompt", "-p", default=_PROMPT)
def check(model: str, options: Options, prompt: str) -> None:
    """Compare every node with the reference, and name the first that differs or is not finite."""
    from ..engine.loading import load

    with load(model, **vars(options)) as llm:
        found = llm._check(prompt)
    faults = [each for each in found if each.fault]
    for each in faults:
        result(f"{each.node.name} ({each.node.op.name} on {each.node.device}, {each.phase}) {each.fault}")
    if faults:
        click.get_current_context().exit(1)
    worst = max(found, key=lambda each: each.error)
    result(f"All {len(found)} nodes match the reference. The largest error is {worst.error:.2g}, in {worst.node.name}.")
