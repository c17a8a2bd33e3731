"""`seamline graph`"""

from ..options import Options
from .command import command, flag, takes_model
from .output import notice, result


@command
@takes_model
@flag("after", str, "build, drop_rows, precision, place, fuse, split or memory.", metavar="PASS", default="split")
@flag("layer", int, "Only this layer's nodes.", metavar="N")
@flag("phase", str, "prefill, decode or short.", metavar="PHASE", default="prefill")
@flag("dot", bool, "Print Graphviz, for `dot -Tsvg`.")
def graph(model: str, options: Options, after: str, layer: int | None, phase: str, dot: bool) -> None:
    """Print the model's graph, one typed line per node. It loads no weights."""
    from ..engine.loading import plan
    from ..report.dot import graph_dot
    from ..report.ir import Excerpt, graph_text

    planned = plan(model, **vars(options))
    excerpt = Excerpt(planned, phase, after, layer)
    for warning in planned.warnings:
        notice(f"warning: {warning}")
    if not planned.fits:
        notice("warning: this plan does not fit. `seamline plan` with the same options says what would.")
    result(graph_dot(excerpt) if dot else graph_text(excerpt))
