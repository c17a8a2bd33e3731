"""Compare the plan's estimates with what `seamline bench` measures: `python -m benchmarks.estimates`."""

import argparse
import sys

from seamline.engine.loading import open_session
from seamline.engine.profiling.random_work import cells_needed
from seamline.engine.profiling.speed import measure_speed
from seamline.options import Options
from seamline.scheduler.speed.estimate import product_kinds, speed_of
from seamline.scheduler.speed.known_rates import measure_and_save

from .cpu.files import EIGHT_FILES, title
from .machine import cpu_name
from .model_names import model_file
from .table import markdown_table

TOLERANCE = 0.25


def compare(name: str, prompt: int, generate: int, depth: int, rounds: int, repeats: int) -> list[tuple[float, float]]:
    """For prefill and decode: the estimate and the measured speed, each in its best round, as other work only slows."""
    options = Options(devices="cpu", context=cells_needed(prompt, generate, depth, 1))
    session, pairs = open_session(model_file(name), options), []
    trial = session.plan.trial
    try:
        for _ in range(rounds):  # a machine's speed drifts, so each round measures its rates anew
            rates = measure_and_save(trial.devices["cpu"].threads, product_kinds(trial, "cpu"))
            steps = (("prefill", min(prompt, session.batch), depth), ("decode", 1, depth + generate // 2))
            estimated = [speed_of(trial, phase, {"cpu": rates}, *step).tokens_per_second for phase, *step in steps]
            runs = measure_speed(session, prompt, generate, depth, repeats)
            pairs.append(list(zip(estimated, (max(runs.prefill), max(runs.decode)), strict=True)))
            print(title(name), *(f"{e:.1f} / {m:.1f}" for e, m in pairs[-1]), sep="  ", file=sys.stderr)
    finally:
        session.loaded.close()
    return [(max(e for e, _ in phase), max(m for _, m in phase)) for phase in zip(*pairs, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", default=list(EIGHT_FILES), help=model_file.__doc__)
    parser.add_argument("-p", type=int, default=512, help="tokens of prefill")
    parser.add_argument("-n", type=int, default=32, help="tokens of decode")
    parser.add_argument("-d", type=int, default=0, help="tokens in the cache beforehand")
    parser.add_argument("-r", type=int, default=3, help="runs in a round")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    found = {name: compare(name, given.p, given.n, given.d, given.rounds, given.r) for name in given.files}
    rows = [
        [title(name), *(cell for e, m in phases for cell in (f"{e:.1f} / {m:.1f}", f"{e / m:.2f}"))]
        for name, phases in found.items()
    ]
    print(f"{cpu_name()}; tokens a second, estimated / measured\n")
    print(markdown_table(("File", f"Prefill of {given.p}", "Ratio", f"Decode of {given.n}", "Ratio"), rows))
    worst = max(abs(e / m - 1) for phases in found.values() for e, m in phases)
    print(f"\nThe largest error is {worst:.0%}, and the target is {TOLERANCE:.0%}.")
    raise SystemExit(worst > TOLERANCE)


if __name__ == "__main__":
    main()
