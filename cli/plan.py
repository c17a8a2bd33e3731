"""`seamline plan`"""

import json
from typing import Any

import click

from ..errors import OptionError
from ..options import Options
from ..server.settings import PARALLEL, public_name
from .command import command, flag, takes_model
from .output import notice, printable, result
from .serve import server_settings


@command
@takes_model
@flag("as_json", bool, "Print JSON. Sizes are bytes.", "--json")
@flag("html", str, "Also write the plan as a web page.", metavar="FILE")
@flag("why", str, "Say where the matching nodes and weights are, and why.", metavar="REGEX")
@flag("serve", bool, f"Take the flags of `serve`, and its -np {PARALLEL}.")
@flag("compare", bool, "Tabulate every GGUF model of a repository or folder.")
def plan(
    model: str,
    options: Options,
    sampling: dict[str, Any],
    thinking: dict[str, Any],
    serving: dict[str, Any],
    as_json: bool,
    html: str | None,
    why: str | None,
    serve: bool,
    compare: bool,
) -> None:
    """Show memory, splits, reasons and estimated speed. It loads no weights. The status is 1 if nothing fits."""
    from ..engine import loading
    from ..engine.batching.generation import check_sampling
    from ..engine.text_files import write_page
    from ..report.table import plan_table, why_table

    if serve:  # refuse what `serve` would refuse
        settings = server_settings(serving)
        if settings.config or settings.models_dir:
            raise OptionError("`plan` is for one model. A server with several gives each one's at /plan?model=ID.")
        check_sampling(sampling)
    elif stray := [*serving, *sampling, *thinking]:
        raise OptionError(f"--{stray[0].replace('_', '-')} changes no plan. Leave it out, or add --serve.")
    if compare:
        if html is not None or why is not None:
            raise OptionError("--html and --why show one plan. Leave them out, or leave --compare out.")
        _compare(model, options, as_json)
        return
    planned = loading.plan(model, **vars(options))
    found = None if why is None else planned.why(why)
    name = public_name(model)
    if html is not None:
        from ..report.page import plan_page

        write_page(html, plan_page(planned, name, options.parallel))
        notice(f"Wrote {html}")
    if as_json:
        result(json.dumps(planned.to_dict() | ({"why": found} if found else {}), indent=2))
    else:
        result(printable(why_table(found) if found else plan_table(planned, name, options.parallel)))
    for warning in planned.warnings if found and not as_json else ():
        notice(f"warning: {warning}")
    if not planned.fits:
        if as_json or found:
            notice(planned.refusal())
        click.get_current_context().exit(1)


def _compare(location: str, options: Options, as_json: bool) -> None:
    from ..engine.comparing import compare
    from ..report.table import comparison_table

    found = compare(location, options)
    result(json.dumps(found, indent=2) if as_json else printable(comparison_table(found)))
    if not any(row["fits"] for row in found["models"]):
        click.get_current_context().exit(1)
