"""A plan as one HTML page that needs no script, no other file and no network."""

from pathlib import Path

import jinja2

from ..scheduler.plan import Plan
from . import charts, summary


def plan_page(plan: Plan, model: str, parallel: int = 1) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "size": summary.size,
        "mib": summary.in_mebibytes,
        "counted": summary.counted,
        "grouped": summary.grouped,
        "traffic": summary.traffic,
        "timeline": charts.timeline,
        "percent": lambda share: f"{round(share, 3):g}%",
    }
    devices, estimate = summary.device_rows(plan), plan.estimate
    return environment.get_template("page.html").render(
        plan=plan,
        model=model,
        headline=summary.headline(plan, parallel),
        devices=devices,
        estimate=estimate,
        speeds=[] if isinstance(estimate, str) else summary.speed_rows(plan, estimate),
        colours=summary.device_colours(plan),
        bars=charts.memory_bars(devices),
        layer_map=charts.layer_map(plan),
        splits={phase: summary.split_rows(plan, phase) for phase in plan.phases},
        most_splits_listed=summary.MOST_SPLITS_LISTED,
        arenas={phase: list(charts.arena_charts(plan, phase)) for phase in plan.phases},
        arena_kinds=charts.ARENA_KINDS,
    )
