"""`seamline devices`"""

from .command import command, flag
from .output import result


@command
@flag("measure", bool, "Time this processor anew, for plans' estimates.")
def devices(measure: bool) -> None:
    """Show the instruction set, threads, memory and cards, and why any cannot be used."""
    from ..engine.diagnostics.machine import describe_machine

    sections = describe_machine(measure=measure)
    width = max(len(label) for facts in sections.values() for label, _ in facts)
    for heading, facts in sections.items():
        result("\n".join([heading, *(f"  {label:{width}}  {text}" for label, text in facts)]))
