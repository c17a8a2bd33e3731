"""`seamline perplexity`"""

import json
from typing import Annotated

import typer

from ..options import Options
from .flags import ModelArgument, shared_flags
from .output import result

_OWN_LINES = (
    "perplexity  {perplexity:.4f} ± {perplexity_error:.4f}",
    "scored      {scored_tokens} tokens, in {chunks} × {chunk_tokens}",
)
_COMPARED_LINES = (
    "baseline    {baseline_perplexity:.4f}",
    "KL          {kl_mean:.6f} on average, {kl_p99:.6f} at the 99th percentile, {kl_max:.6f} at most",
    "same top    {top_token_agreement:.2%} of tokens",
)


@shared_flags
def perplexity(
    model: ModelArgument,
    options: Options,
    file: Annotated[str, typer.Option("--file", "-f", help="The text to score.")],
    against: Annotated[
        str | None, typer.Option("--against", metavar="MODEL", help="A baseline to compare each prediction with.")
    ] = None,
    chunks: Annotated[int | None, typer.Option("--chunks", min=1, help="Stop after this many chunks.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Measure perplexity on a text, in chunks of --context tokens (512 by default)."""
    from ..engine.diagnostics.perplexity import score_text
    from ..engine.text_files import read_text_file

    figures = score_text(model, read_text_file(file, "--file"), options, against, chunks).summary()
    lines = _OWN_LINES + _COMPARED_LINES if against else _OWN_LINES
    result(json.dumps(figures) if as_json else "\n".join(lines).format(**figures))
