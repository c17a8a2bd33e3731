"""`seamline quantize`"""

import os

from ..errors import OptionError
from ..options import QUANTIZATIONS, Options
from .command import argument, command, flag, takes_model
from .flags import LORA_HELP, LORA_SPELLINGS, scaled_adapters
from .output import notice
from .signals import Terminated

_TYPES = (*QUANTIZATIONS, "f16", "bf16", "f32")


@command
@takes_model
@argument("out", "OUT.gguf", "The file to write.")
@argument("kind", "TYPE", f"One of {', '.join(_TYPES)}.")
@flag("threads", int, "Default: the physical cores.", "--threads", "-t")
@flag("plugin", list[str], "A file that adds an architecture.")
@flag("lora", list[str], f"{LORA_HELP} It is merged.", *LORA_SPELLINGS)
def quantize(
    model: str, out: str, kind: str, threads: int | None, plugin: list[str] | None, lora: list[str] | None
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
