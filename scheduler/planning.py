"""From a workload, devices and options to a verified plan, with its choices and warnings in words."""

from collections.abc import Iterator, Sequence

from ..backends.interface import Backend, local_name, rank_of
from ..errors import UnsupportedError
from ..options import Options
from .crossings import crossings
from .fitting import fit, wanted_arrangement, wanted_units
from .paging import what_is_paged
from .plan import Plan, mebibytes
from .trials import DECODE, KnownPhases, Trial, Trials, Workload, borrowed_weights, expert_weights


def make_plan(
    workload: Workload, devices: Sequence[Backend], options: Options, known: KnownPhases | None = None
) -> Plan:
    trials = Trials(workload, devices, options, known)
    if trials.clustered and DECODE not in workload.phases:
        raise UnsupportedError("Only a model that generates text runs across ranks. Run this one in one process.")
    trial = fit(trials)
    for name, phase in trial.phases.items():
        if (name, trial.arrangement) not in trials.known:
            phase.verify()
    fallbacks = list(dict.fromkeys(_fallbacks(trials, trial)))
    if options.strict and fallbacks:
        raise UnsupportedError(f"strict allows no fallback, and the plan has this one: {fallbacks[0]}.")
    doubts = [doubt for device in devices for doubt in device.settings.doubts]
    warnings = [*fallbacks, *_idle_options(trials, trial), *doubts]
    return Plan(workload.name, workload.layers, trial, list(_choices(trials, trial)), warnings)


def _choices(trials: Trials, trial: Trial) -> Iterator[str]:
    wanted, chosen, options = wanted_arrangement(trials), trial.arrangement, trials.options
    used = [card for card, units in zip(trials.cards, chosen.units, strict=True) if units]
    where, layers = " and ".join(used or trials.cards), len(trials.workload.layers)
    on_cards = min(sum(chosen.units), layers)
    host = "the hosts" if trials.clustered else trials.host
    if chosen.context < wanted.context:
        for_cards = on_cards == layers and not chosen.cpu_moe and options.kv_offload and trial.fits()
        reason = f"to keep every layer on {where}" if for_cards else "to fit the memory"
        yield f"context lowered from {wanted.context} to {chosen.context} {reason}"
    if chosen.snapshots < wanted.snapshots:
        yield f"snapshots lowered from {wanted.snapshots} to {chosen.snapshots} to fit the memory"
    spared = used and options.snapshots is None and not wanted.snapshots
    if spared and (usual := trials.workload.default_snapshots(chosen.context, chosen.batch, False)):
        yield f"windows keep no snapshots on {where}, to spare memory: --snapshots {usual} lets edited prompts resume"
    if chosen.batch < wanted.batch:
        yield f"batch lowered from {wanted.batch} to {chosen.batch} to fit the memory"
    if chosen.cpu_moe > wanted.cpu_moe:
        yield f"the experts of {chosen.cpu_moe} of {layers} layers stay on {host}, to make room on {where}"
    if trials.cards and sum(chosen.units) < wanted_units(trials):
        left = f"{layers - on_cards} of {layers} layers and " if on_cards < layers else ""
        yield f"{left}the output head on {host}: there is no more room on {where}"
    if speeds := trials.ways_to_make_room:
        taken, other = ("experts", "layers") if chosen.cpu_moe > wanted.cpu_moe else ("layers", "experts")
        gain = speeds[taken] / speeds[other]
        verdict = f"about {gain:.1f} times as fast" if gain >= 1.05 else "about as fast"
        yield f"{taken} move to {host} rather than {other}: by the estimate, decode is {verdict} that way"
    if len(trials.cards) > 1 and used and not options.tensor_split and options.split_mode != "none":
        enough = "the fewest that hold the model" if sum(chosen.units) == wanted_units(trials) else "all that have room"
        yield f"{len(used)} of {len(trials.cards)} cards used for layers, {enough}"
    if trials.clustered:
        yield from _cluster_choices(trials, trial)
    for table in (op for op in trial.footprints[trials.host].in_file if op.key in trials.workload.tables):
        size = f"{mebibytes(table.type.nbytes)} of {table.type.dtype}"
        yield f"{table.key} stays in the mapped file, as {size}: a token reads one row of it"
    if not chosen.streams:
        yield f"host weights do not stream through {where} for large batches: there is no room for them"
    for name, phase in trial.phases.items():
        if borrowed := borrowed_weights(phase):
            receivers = " and ".join(dict.fromkeys(node.device for node in borrowed))
            size = mebibytes(sum(node.type.nbytes for node in borrowed))
            yield f"{name} streams up to {size} of weights through {receivers}"


def _cluster_choices(trials: Trials, trial: Trial) -> Iterator[str]:
    used = set(map(rank_of, trial.arrangement.homes[:-1]))
    if not trials.options.tensor_split and trials.options.split_mode != "none":
        enough = "the fewest that hold the model" if trial.fits() else "all that have room"
        yield f"{len(used)} of {len(trials.hosts)} ranks used for layers, {enough}"
    if hops := crossings(trial.phases[DECODE]):
        tokens = next(node.type.bounds[0] for node in trial.phases[DECODE].graph.nodes if node.name == "tokens")
        yield (
            f"the embedding and the output head stay on rank 0, so no logits cross the network: "
            f"a token sends {mebibytes(sum(hop.nbytes for hop in hops) // tokens)} of activations in {len(hops)} hops"
        )


def _fallbacks(trials: Trials, trial: Trial) -> Iterator[str]:
    for rank, host in enumerate(trials.hosts):
        yield from (f"rank {rank}: " * trials.clustered + card for card in trials.devices[host].settings.missed)
    for phase in trial.phases.values():
        for what, names in phase.fallbacks.items():
            yield f"{what} ({names[0]}{f' and {len(names) - 1} more' if len(names) > 1 else ''})"
    if trials.options.gpu_layers and not trials.cards:
        hosts = " and ".join(trials.hosts)
        yield f"gpu_layers is {trials.options.gpu_layers}, but there is no accelerator: all layers run on {hosts}"
    for host in trials.hosts:
        if in_file := [op for op in trial.footprints[host].in_file if op.key not in trials.workload.tables]:
            free = mebibytes(trials.devices[host].settings.budget or 0)
            size = mebibytes(sum(weight.type.nbytes for weight in in_file))
            owner = host if trials.clustered else "the host"
            paged = what_is_paged(trial, {weight.key for weight in in_file})
            yield f"{owner} has {free} free, so {size} of weights run from the mapped file, which is slower: {paged}"


def _idle_options(trials: Trials, trial: Trial) -> Iterator[str]:
    """No option is silently ignored."""
    options, graph = trials.options, next(iter(trial.phases.values())).stages["build"]
    if options.cpu_moe and not expert_weights(graph):
        yield "cpu_moe has no effect: the model has no experts"
    if options.snapshots and not trial.cache_bytes("snapshots"):
        yield "snapshots has no effect: the model has no state, and no window that the context outgrows"
    if not options.kv_offload and not any(trial.arrangement.units):
        yield "kv_offload has no effect: no layer is on an accelerator"
    if not options.cuda_graphs and not any(local_name(card).startswith("cuda:") for card in trials.cards):
        yield "cuda_graphs has no effect: there is no card"
    if options.threads and local_name(trials.host) != "cpu":
        yield "threads has no effect on the reference back end"
    if options.split_mode == "none" and not trials.cards:
        yield "split_mode has no effect: there is no accelerator"
    if options.batch and DECODE in trial.phases and 0 < trial.arrangement.context < options.batch:
        yield f"batch has no effect above the context: a step holds {trial.arrangement.context} tokens at most"
    if options.precision == "high" and "precision" in options.skip_passes:
        yield "precision has no effect: the precision pass is skipped"
    if options.flash_attn == "on" and "fuse" in options.skip_passes:
        yield "flash_attn has no effect: the fuse pass is skipped"
