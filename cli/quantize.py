"""`seamline quantize`"""

import os
from typing import Annotated

import typer

from ..errors import OptionError
from ..options import QUANTIZATIONS, Options
from .flags import LORA_HELP, LORA_SPELLINGS, ModelArgument, scaled_adapters
from .output import notice
from .signals import Terminated

_TYPES = (*QUANTIZATIONS, "f16", "bf16", "f32")


def quantize(
    model: ModelArgument,
    out: Annotated[str, typer.Argument(metavar="OUT.gguf", help="The file to write.")],
    kind: Annotated[str, typer.Argument(metavar="TYPE", help=f"One of {', '.join(_TYPES)}.")],
    threads: Annotated[int | None, typer.Option("--threads", "-t", help="Default: the physical cores.")] = None,
    plugin: Annotated[list[str] | None, typer.Option("--plugin", help="A file that adds an architecture.")] = None,
    lora: Annotated[list[str] | None, typer.Option(*LORA_SPELLINGS, help=f"{LORA_HELP} It is merged.")] = None,
) -> None:
    """Convert and quantize a model, and write it as one GGUF file."""
    from ..engine.loading import describe
    from ..engine.weights.conversion import write_model

    label = {each.replace("_", ""): each for each in _TYPES}.get(kind.lower().replace("_", ""))
    if label is None:
        raise OptionError(f"TYPE is {kind!r}; it must be one of {', '.join(_TYPES)}.")
    options = Options(threads=threads, plugin=plugin or (), lora=scaled_adapters(lora or ()))
    described = describe(model, options, download=True)
    try:
        write_model(described, out, label)
    except Terminated:
        raise KeyboardInterrupt from None  # scripts expect its status
    notice(f"Wrote {out}: {label}, {os.path.getsize(os.path.expanduser(out)) / 2**20:,.1f} MiB.")
