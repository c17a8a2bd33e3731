"""How ranks agree on a model and a plan, and what those other than rank 0 then do."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from ...backends.devices import open_own_devices
from ...backends.interface import Backend
from ...backends.remote import ending
from ...backends.remote.device import offer_of, offered_device
from ...backends.remote.ending import ending_with_the_cluster as ending_with_the_cluster
from ...backends.remote.launch import Launch
from ...backends.remote.launch import current_launch as current_launch
from ...errors import (
    DeviceError,
    DoesNotFitError,
    ModelFileError,
    OptionError,
    SeamlineError,
    SeamlineWarning,
    how_to_install,
)
from ...options import Options
from ...scheduler.loaded import Loaded
from ...scheduler.plan import Plan
from ...scheduler.trials import Arrangement, Trials
from ..model import Model
from ..planning import plan_model
from .identity import model_digest, part_digest, version, weight_checksums

if TYPE_CHECKING:
    from ...backends.remote.mesh import Mesh

OWN_OPTIONS = ("devices", "threads", "cuda_graphs", "plugin", "lora", "mmproj")
"""Each rank has its own of these. Rank 0 decides all the others."""
_latest: "WeakValueDictionary[int, Mesh]" = WeakValueDictionary()
"""By rank."""


@contextmanager
def joined(launch: Launch) -> Iterator["Mesh"]:
    """An error inside is passed on to every rank, and closes the mesh. Otherwise it stays open."""
    try:
        from ...backends.remote.mesh import Mesh
        from ...backends.remote.rendezvous import meet
    except ImportError as error:
        raise DeviceError(
            f"Ranks talk through torch, which cannot be imported ({error}). {how_to_install('cluster')}."
        ) from None
    if (earlier := _latest.get(launch.rank)) and earlier.is_open:
        raise OptionError("The other ranks still hold the model that was loaded before. A cluster takes one at a time.")
    mesh = _latest[launch.rank] = Mesh(launch, *meet(launch))
    ending.joined(mesh)
    try:
        with mesh.shared_fate(timed=False):  # a download may take any time
            yield mesh
    except BaseException:
        mesh.close()
        raise


def plan_over_ranks(mesh: "Mesh", model: Model, *, loading: bool) -> Plan:
    """For rank 0. If `loading`, the others start to load their parts."""
    devices, own = _offer(mesh, model, loading)
    offers = [mesh.receive(rank, "offer").message for rank in mesh.peers]
    for rank, offer in zip(mesh.peers, offers, strict=True):
        if refusal := _difference(rank, offer, own):
            raise mesh.fail(refusal)
    plan = plan_model(model, [*devices, *(offered_device(each) for offer in offers for each in offer["devices"])])
    if not loading:
        return plan
    if not plan.fits:
        raise DoesNotFitError(plan.refusal())
    orders = {
        "kind": "load",
        "options": asdict(model.options),
        "devices": [offer["devices"] for offer in (own, *offers)],
        "arrangement": asdict(plan.trial.arrangement) | {"in_file": sorted(plan.trial.arrangement.in_file)},
    }
    for rank in mesh.peers:
        mesh.send(rank, orders | {"part": part_digest(plan.trial, rank)})
    with mesh.shared_fate():
        for rank in mesh.peers:
            _compare_weights(mesh, model, plan, rank)
    return replace(plan, mesh=mesh)


def _compare_weights(mesh: "Mesh", model: Model, plan: Plan, rank: int) -> None:
    ours = weight_checksums(model.all_weights | model.stored_weights, plan.trial, rank, mesh.progressed)
    theirs = mesh.receive(rank, "checksums").message["weights"]
    if differing := next((key for key in ours if ours[key] != theirs[key]), None):
        raise mesh.fail(
            ModelFileError(
                f"rank {rank} has another model than rank 0: {differing} differs, so one of the two copies is "
                "changed or damaged. Give every rank a copy of the same file."
            )
        )


def _offer(mesh: "Mesh", model: Model, loading: bool) -> tuple[list[Backend], dict[str, Any]]:
    options = model.options
    with mesh.shared_fate():
        devices = open_own_devices(options.devices, mesh.launch, options.threads, options.cuda_graphs)
        digest = "+".join(model_digest(file, with_weights=loading) for file in model.files)
    facts = {"version": version(), "loading": loading, "name": model.file.name, "model": digest}
    return devices, {"kind": "offer", **facts, "devices": [offer_of(device) for device in devices]}


def _difference(rank: int, theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> SeamlineError | None:
    if theirs["version"] != ours["version"]:
        return DeviceError(
            f"rank {rank} runs Seamline {theirs['version']}, and rank 0 runs {ours['version']}. "
            "Install the same version on every machine."
        )
    if theirs["loading"] != ours["loading"]:
        return OptionError(f"Of rank 0 and rank {rank}, one only plans. Start the same command on every rank.")
    if theirs["model"] != ours["model"]:
        return ModelFileError(
            f"rank {rank} has another model than rank 0: its {theirs['name']} has the digest {theirs['model']}, "
            f"and rank 0's {ours['name']} has {ours['model']}. Give every rank a copy of the same file, "
            "and of the same adapters and projector."
        )
    return None


def work(launch: Launch, describe: Callable[[], Model], *, loading: bool) -> None:
    """All that a rank other than 0 does. It returns when rank 0 has its plan, or has closed the model."""
    with joined(launch) as mesh:
        model = describe()
        devices, offer = _offer(mesh, model, loading)
        mesh.send(0, offer)
        orders = mesh.receive(0, "load", "goodbye").message
        if orders["kind"] == "load":
            with mesh.shared_fate():
                loaded = _load_part(mesh, model, devices, orders)
            try:
                with mesh.shared_fate(timed=False):
                    loaded.follow()
            finally:
                loaded.close()
    mesh.close()


def _load_part(mesh: "Mesh", model: Model, own: Sequence[Backend], orders: Mapping[str, Any]) -> Loaded:
    """The passes are run again here, on rank 0's arrangement: a graph could only be sent as a pickle."""
    model = model.with_options(_agreed_options(model.options, Options(**orders["options"]), mesh.rank))
    devices = [
        device
        for rank, offers in enumerate(orders["devices"])
        for device in (own if rank == mesh.rank else map(offered_device, offers))
    ]
    sent = Arrangement(**orders["arrangement"])
    arrangement = replace(sent, units=tuple(sent.units), homes=tuple(sent.homes), in_file=frozenset(sent.in_file))
    trials = Trials(model.workload(), devices, model.options)
    trial = trials.complete(trials.run(arrangement))
    if part_digest(trial, mesh.rank) != orders["part"]:
        raise DeviceError("Its part compiles differently there than on rank 0. Give every rank the same plugins.")
    checksums = weight_checksums(model.all_weights | model.stored_weights, trial, mesh.rank, mesh.progressed)
    mesh.send(0, {"kind": "checksums", "weights": checksums})
    plan = Plan(model.architecture.name, trials.workload.layers, trial, (), (), mesh=mesh)
    try:
        return Loaded(plan, model.all_weights, lambda nbytes: mesh.progressed())
    finally:
        if model.options.quantize:
            model.encoder.close()


def _agreed_options(own: Options, leading: Options, rank: int) -> Options:
    agreed = replace(leading, **{name: getattr(own, name) for name in OWN_OPTIONS})
    for name, value in vars(own).items():
        if value not in (getattr(agreed, name), getattr(Options(), name)):
            message = f"rank {rank} takes {name} from rank 0: it is {getattr(agreed, name)!r}, not {value!r}"
            warnings.warn(message, SeamlineWarning, stacklevel=2)
    return agreed
