"""`seamline bench`"""

import json
from dataclasses import replace

from ..errors import OptionError
from ..options import Options
from .command import Count, command, flag, takes_model
from .output import notice, printable, result


@command
@takes_model
@flag("prompt", Count(0), "Tokens of prefill; 0 leaves it out.", "--n-prompt", "-p", default=512)
@flag("generate", Count(0), "Tokens of decode; 0 leaves it out.", "--n-gen", "-n", default=128)
@flag("depth", Count(0), "Tokens in the cache beforehand.", "--n-depth", "-d", default=0)
@flag("repeats", Count(1), "Runs to take the median of.", "--repetitions", "-r", default=5)
@flag("as_json", bool, "Print JSON.", "--json")
@flag("profile", bool, "Also time each op and layer.")
@flag("trace", str, "Profile, and write a trace for Perfetto.", metavar="FILE")
def bench(
    model: str,
    options: Options,
    prompt: int,
    generate: int,
    depth: int,
    repeats: int,
    as_json: bool,
    profile: bool,
    trace: str | None,
) -> None:
    """Measure tokens per second in prefill and decode, summed over the --parallel sequences."""
    from ..engine.loading import open_session
    from ..engine.profiling.embedder_speed import bench_embedder, names_an_embedder
    from ..engine.profiling.model_profile import profile_session, unprofiled_speeds
    from ..engine.profiling.profile import check_trace_path
    from ..engine.profiling.random_work import cells_needed
    from ..engine.profiling.speed import measure_speed

    if not prompt and not generate:
        raise OptionError("-p and -n are both 0, so there is nothing to measure. Raise one of them.")
    if trace is not None:
        check_trace_path(trace)
    profile = profile or trace is not None
    if names_an_embedder(model, options):
        profiled, speeds = bench_embedder(model, options, prompt, depth, repeats, profile=profile)
        generate = 0
    else:
        if options.context is None:
            options = replace(options, context=cells_needed(prompt, generate, depth, options.parallel))
        session = open_session(model, options)
        work = (session, prompt, generate, depth, repeats)
        try:
            profiled = profile_session(*work) if profile else None
            speeds = unprofiled_speeds(profiled) if profiled else measure_speed(*work)
        finally:
            session.loaded.close()
    if profiled and trace is not None:
        profiled.write_trace(trace)
        notice(f"Wrote {trace}. Open it at https://ui.perfetto.dev.")
    prefill, decode = speeds.medians
    if as_json:
        workload = {
            "model": model,
            "prompt": prompt,
            "generate": generate,
            "depth": depth,
            "parallel": options.parallel,
        }
        figures = {
            "prefill_tps": prefill,
            "decode_tps": decode,
            "prefill_runs": speeds.prefill,
            "decode_runs": speeds.decode,
        }
        result(json.dumps(workload | figures | ({"profile": profiled.to_dict()} if profiled else {})))
        return
    for label, median, runs in (
        (f"prefill {prompt}", prefill, speeds.prefill),
        (f"decode {generate}", decode, speeds.decode),
    ):
        if runs:
            result(f"{label:<14}{median:9.1f} tokens/s  ({min(runs):.1f} to {max(runs):.1f} in {len(runs)} runs)")
    if profiled:
        result(f"\n{printable(str(profiled))}")
