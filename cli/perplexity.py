"""`seamline perplexity`"""

import json

from ..options import Options
from .command import Count, command, flag, takes_model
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


@command
@takes_model
@flag("file", str, "The text to score.", "--file", "-f", required=True)
@flag("against", str, "A baseline to compare each prediction with.", metavar="MODEL")
@flag("chunks", Count(1), "Stop after this many chunks.")
@flag("as_json", bool, "Print JSON.", "--json")
def perplexity(model: str, options: Options, file: str, against: str | None, chunks: int | None, as_json: bool) -> None:
    """Measure perplexity on a text, in chunks of --context tokens (512 by default)."""
    from ..engine.diagnostics.perplexity import score_text
    from ..engine.text_files import read_text_file

    figures = score_text(model, read_text_file(file, "--file"), options, against, chunks).summary()
    lines = _OWN_LINES + _COMPARED_LINES if against else _OWN_LINES
    result(json.dumps(figures) if as_json else "\n".join(lines).format(**figures))
