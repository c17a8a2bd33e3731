"""Device strings, such as `cuda@24GiB/no-attention,cpu@12GiB`, and the back ends that they stand for."""

import re
from dataclasses import replace
from itertools import count

from ..errors import DeviceError, OptionError
from ..graph.op_names import op_names
from ..graph.record import record
from ..options import bytes_in
from . import host_probe
from .cuda import DEFAULT_CAPABILITY, OLDEST_CAPABILITY, discovery
from .interface import NOT_STATED, Backend, DeviceSettings, StatedRates
from .reference import ReferenceBackend
from .remote.launch import MOST_RANKS, Launch

_HOSTS = ("cpu", "reference")
_FORMER_OPS = {
    **dict.fromkeys(("linear_add", "linear_activation", "norm_gated_linear"), "epilogue"),
    **dict.fromkeys(("gate", "norm_add"), "map"),
    "norm_linear": "prologue",
    "route": "top_k",
    "combine_experts": "matmul",
}
"""Released names, and what does their work."""
_KINDS = (*_HOSTS, "cuda", "sim")
_DEVICE = re.compile(
    r"(?:rank(?P<rank>[0-9]{1,4})/)?"
    r"(?P<kind>[a-z]+)(?::(?P<index>[0-9]{1,4}))?(?:@(?P<memory>[^/]*))?(?P<extras>(?:/[^/]*)*)"
)
_SYNTAX = "A device is [rankN/]KIND[:INDEX][@MEMORY][/no-OP], as in cpu@12GiB, cuda@24GiB or sim/no-attention."
_MOST_DEVICES = 64
_NUMBER = r"([0-9]{1,6}(?:\.[0-9]{1,6})?)"
_RATES = {
    "bandwidth": (re.compile(rf"{_NUMBER}gbps"), 1e9),
    "operations": (re.compile(rf"{_NUMBER}tflops"), 1e12),
    "link": (re.compile(rf"link{_NUMBER}gbps"), 1e9),
}


@record
class DeviceSpec:
    kind: str
    index: int | None = None
    memory: int | None = None
    refused_ops: frozenset[str] = frozenset()
    capability: int | None = None
    rank: int | None = None
    """None is every rank."""
    stated: StatedRates = NOT_STATED
    gigabytes: str | None = None
    """The number, if the memory was given in GB."""


def open_devices(text: str, threads: int | None = None, cuda_graphs: bool = True) -> list[Backend]:
    """The accelerators in the order given, then the host. `reference` comes last, to run what all others decline."""
    specs = parse_devices(text)
    ranks = [spec.rank for spec in specs if spec.rank is not None]
    if not ranks:
        return _open(specs, "", threads, cuda_graphs)
    from .remote.device import RemoteDevice

    for spec in specs:
        if spec.kind == "cuda" and spec.rank != 0 and max(ranks) and (spec.index is not None or spec.memory is None):
            raise OptionError(
                f"devices {text!r} names a real card of another rank, which needs every rank started by torchrun. "
                "To plan for it here, give its memory and no index, as in rank1/cuda@24GiB."
            )
    # What the text leaves open about a described rank is taken to be as on this machine.
    described = [_open(_of_rank(specs, n), f"rank{n}/", threads, cuda_graphs) for n in range(max(ranks) + 1)]
    return [*described[0], *(RemoteDevice(device) for devices in described[1:] for device in devices)]


def open_own_devices(text: str, launch: Launch, threads: int | None, cuda_graphs: bool) -> list[Backend]:
    """Those that one rank of a running cluster offers."""
    specs = parse_devices(text)
    if absent := [spec.rank for spec in specs if (spec.rank or 0) >= launch.size]:
        raise OptionError(f"devices names rank{absent[0]}, but the ranks that were started are 0 to {launch.size - 1}.")
    own = _of_rank(specs, launch.rank) if specs else []
    return _open(own, f"rank{launch.rank}/", threads, cuda_graphs, launch.local_rank, launch.local_size)


def _of_rank(specs: list[DeviceSpec], rank: int) -> list[DeviceSpec]:
    return [spec for spec in specs if spec.rank in (None, rank)] or [DeviceSpec("cpu")]


def _open(
    specs: list[DeviceSpec], prefix: str, threads: int | None, cuda_graphs: bool, place: int = 0, sharers: int = 1
) -> list[Backend]:
    """The `sharers` of a machine divide the cards, memory and cores that the user has not assigned."""
    hosts = [spec for spec in specs if spec.kind in _HOSTS] or [DeviceSpec("cpu")]
    named = _named([spec for spec in specs if spec.kind not in _HOSTS])
    devices, missed = [_accelerator(spec, prefix + name, cuda_graphs) for spec, name in named], list[str]()
    if not specs:
        devices, missed = discovery.usable_cards(cuda_graphs, prefix, slice(place, None, sharers))
    (host,) = hosts
    probed = host.memory is None
    budget = host_probe.free_memory() if probed else host.memory
    budget = budget // sharers if probed and budget else budget
    settings = DeviceSettings(prefix + host.kind, budget, probed, host.refused_ops, tuple(missed), host.stated)
    if host.kind == "reference":
        return [*devices, ReferenceBackend(settings)]
    from .cpu.backend import CpuBackend

    cpu = CpuBackend(settings, threads or max(host_probe.usable_cores() // sharers, 1))
    return [*devices, cpu, ReferenceBackend(DeviceSettings(f"{prefix}reference"))]


def parse_devices(text: str) -> list[DeviceSpec]:
    if text.strip().lower() == "auto":
        return []
    specs = [_parse_device(part.strip()) for part in text.split(",")]
    hosts = [spec.rank for spec in specs if spec.kind in _HOSTS]
    if len(set(hosts)) < len(hosts) or (None in hosts and len(hosts) > 1):
        raise OptionError(f"devices {text!r} names more than one host. Keep one, either cpu or reference.")
    if len(specs) > _MOST_DEVICES:
        raise OptionError(f"devices names {len(specs)} devices; the limit is {_MOST_DEVICES}.")
    return specs


def _parse_device(text: str) -> DeviceSpec:
    parts = _DEVICE.fullmatch(text.lower())
    if not parts:
        raise OptionError(f"Cannot read the device {text!r}. {_SYNTAX}")
    kind, index = parts["kind"], parts["index"]
    if kind not in _KINDS:
        raise OptionError(f"There is no kind of device {kind!r}. Use {', '.join(_KINDS)}, or auto on its own.")
    if index and kind in _HOSTS:
        raise OptionError(f"The host has no index: write {kind}, not {text!r}.")
    spec = DeviceSpec(kind, int(index) if index else None, _parse_memory(parts["memory"], text))
    if parts["rank"]:
        if int(parts["rank"]) >= MOST_RANKS:
            raise OptionError(f"The device {text!r} is beyond the limit of {MOST_RANKS} ranks, which count from 0.")
        spec = replace(spec, rank=int(parts["rank"]))
    for extra in parts["extras"].split("/")[1:]:
        if extra.startswith("no-"):
            spec = replace(spec, refused_ops=spec.refused_ops | {_op_name(extra.removeprefix("no-"), text)})
        elif kind == "cuda" and (capability := re.fullmatch(r"sm_?([0-9]{2,3})", extra)):
            spec = replace(spec, capability=int(capability[1]))
        else:
            spec = replace(spec, stated=_with_rate(spec, extra, text))
    if any(spec.stated) and not spec.stated.bandwidth:
        raise OptionError(f"The device {text!r} states rates, but not its memory's. Add that, as in /1008GBps.")
    decimal = re.fullmatch(r"([0-9]+) ?gb", parts["memory"] or "")
    return replace(spec, gigabytes=decimal[1]) if decimal else spec


def _with_rate(spec: DeviceSpec, extra: str, device: str) -> StatedRates:
    for name, (pattern, unit) in _RATES.items():
        if found := pattern.fullmatch(extra):
            if name == "link" and spec.kind in _HOSTS:
                raise OptionError(f"The host {device!r} has no link. State it on the card, as in cuda@24GiB/{extra}.")
            if not float(found[1]) or getattr(spec.stated, name):
                raise OptionError(f"The device {device!r} has /{extra}. State each rate once, and above 0.")
            return spec.stated._replace(**{name: float(found[1]) * unit})
    raise OptionError(
        f"Cannot read /{extra} in the device {device!r}. Use /no-OP, or for a card /sm75 and the like. "
        "Rates are written /1008GBps, /165TFLOPS and /link32GBps."
    )


def _parse_memory(text: str | None, device: str) -> int | None:
    if text is None:
        return None
    if (size := bytes_in(text)) is None:
        raise OptionError(
            f"Cannot read the memory in the device {device!r}. Give a number and a unit, as in 24GiB or 512MiB."
        )
    return size


def _op_name(spelled: str, device: str) -> str:
    name = _FORMER_OPS.get(spelled.replace("-", "_"), spelled.replace("-", "_"))
    if name not in (known := op_names()):
        raise OptionError(
            f"The device {device!r} refuses {spelled!r}, which is no op. The ops are: {', '.join(known)}."
        )
    return name


def _named(specs: list[DeviceSpec]) -> list[tuple[DeviceSpec, str]]:
    """A device with no index takes its kind's lowest free one."""
    taken = [f"{spec.kind}:{spec.index}" for spec in specs if spec.index is not None]
    if twice := [name for name in taken if taken.count(name) > 1]:
        raise OptionError(f"devices names {twice[0]} twice. Name each device once.")
    named = []
    for spec in specs:
        name = f"{spec.kind}:{spec.index}"
        if spec.index is None:
            name = next(name for index in count() if (name := f"{spec.kind}:{index}") not in taken)
            taken.append(name)
        named.append((spec, name))
    return named


def _accelerator(spec: DeviceSpec, name: str, cuda_graphs: bool) -> Backend:
    settings = DeviceSettings(name, spec.memory, refused_ops=spec.refused_ops, stated=spec.stated)
    if spec.kind == "sim":
        from .sim import SimBackend

        return SimBackend(settings)
    if spec.index is not None or spec.memory is None:
        return discovery.open_card(settings, spec.capability, cuda_graphs)
    capability = spec.capability or DEFAULT_CAPABILITY
    if capability < OLDEST_CAPABILITY:
        raise DeviceError(
            f"{name} is described as sm_{capability}. Cards from sm_{OLDEST_CAPABILITY} on are supported."
        )
    from .cuda.described import DescribedCard

    if size := spec.gigabytes:
        doubt = f'{name} was given {size} GB, which is {spec.memory / 2**30:.1f} GiB, but a "{size} GB" card has'
        settings = replace(settings, doubts=(f"{doubt} {size} GiB: write cuda@{size}GiB",))
    return DescribedCard(settings, capability)
