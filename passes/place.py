"""Gives each node a device, and says why."""

from dataclasses import replace

from ..backends.interface import local_name, rank_of
from ..errors import UnsupportedError
from ..graph import ops
from ..graph.alias import storage_of
from ..graph.node import Graph, Node, Placement
from ..graph.splits import does_work
from ..graph.types import Symbol
from ..graph.within_ops import ScoresWithin, Within
from .boundaries import settle_boundaries
from .cache_copies import with_cache_copies
from .target import Compilation


def place(graph: Graph, compilation: Compilation) -> Graph:
    placer = _Placer(graph, compilation)
    for node in filter(does_work, placer.graph.nodes):
        placer.decide(node)
    settle_boundaries(placer.graph, placer.placements, placer.free, placer.devices)
    return placer.rebuild()


def _cache_of(node: Node) -> Node | None:
    return next((storage_of(node.inputs[position]).node for position, _ in node.op.cache_operands), None)


class _Placer:
    def __init__(self, graph: Graph, compilation: Compilation) -> None:
        self.graph, self.compilation, self.target = graph, compilation, compilation.target
        self.devices, self.hosts = self.target.devices, self.target.hosts
        by_rank = {rank: self.target.hosts_on(rank) for rank in set(map(rank_of, self.devices))}
        self.hosts_beside = {name: by_rank[rank_of(name)] for name in self.devices}
        """A layer never leaves its rank: not by a fallback, a pin or offloading."""
        self.placements: dict[Node, Placement] = {}
        self.free: list[Node] = []
        """The nodes that neither a weight nor a cache holds in place."""
        self.weight_homes: dict[Node, str] = {}
        """Where each node's weights live, unless pinned."""
        self.before_layers = self._before_layers()
        self.graph, self._cache_copies = with_cache_copies(graph, lambda node: self._meant_for_cache(node).device)
        self._scores: dict[Node, Placement] = {}
        """The values with a column for each position of a cache or a text, and where they were made."""
        self._place_caches()

    def _before_layers(self) -> set[Node]:
        feeding: set[Node] = set()
        for node in reversed(self.graph.nodes):
            if node.layer is not None or node in feeding:
                feeding.update(node.inputs)
        before: set[Node] = set()
        for node in self.graph.nodes:
            if node in feeding and node.layer is None and all(x in before or not x.inputs for x in node.inputs):
                before.add(node)
        return before

    def _meant(self, node: Node) -> Placement:
        if node.layer is not None:
            return Placement(self.target.layers.get(node.layer, self.hosts[0]), "with its layer")
        if node in self.before_layers and self.target.input:
            return Placement(self.target.input, "with the first layer")
        if node in self.before_layers:
            return Placement(self.hosts[0], "the input stays on the host")
        return Placement(self.target.head or self.hosts[0], "with the output head")

    def _meant_for_cache(self, user: Node) -> Placement:
        meant = self._meant(user)
        stays = self.target.kv_offload or self.devices[meant.device].is_host
        return meant if stays else Placement(self.hosts_beside[meant.device][0], "kv_offload is off")

    def _place_caches(self) -> None:
        """A layer's keys and values stay together, on a device that runs every op on them."""
        groups: dict[int | None, dict[Node, list[Node]]] = {}
        for node in self.graph.nodes:
            if cache := _cache_of(node):
                groups.setdefault(cache.layer, {}).setdefault(cache, []).append(node)
        for caches in groups.values():
            users = [user for each in caches.values() for user in each]
            meant = self._meant_for_cache(users[0])
            if self._cache_copies.issuperset(caches):
                meant = Placement(meant.device, "a copy, for the layers here that share it")
            self.placements.update(dict.fromkeys(caches, self._first_willing(users, meant)))

    def decide(self, node: Node) -> None:
        if cache := _cache_of(node):
            held = self.placements[cache]
            moved = held.fell_back or not self.target.kv_offload
            reason = f"with its cache: {held.reason}" if moved else "with its cache"
            self.placements[node] = replace(held, reason=reason)
            if isinstance(node.shape[-1], Symbol):
                self._scores[node] = self.placements[node]
            return
        # Scores outweigh any weight that meets them, and attention fuses only on one device.
        if isinstance(node.op, ScoresWithin):
            self._scores[node] = self.placements[node] = self._first_willing([node], self._with_queries(node))
            return
        alike = (x for x in node.inputs if isinstance(node.op, Within) or x.shape[-1] == node.shape[-1])
        if scores := next((x for x in alike if x in self._scores), None):
            if not isinstance(node.op, Within):
                self._scores[node] = self._scores[scores]
            self.placements[node] = self._first_willing([node], self._scores[scores])
            return
        meant = self._meant(node)
        weights = [operand for operand in node.inputs if isinstance(operand.op, ops.Weight)]
        if not weights:
            self.placements[node] = self._first_willing([node], meant)
            if not self.placements[node].fell_back:
                self.free.append(node)
            return
        largest = max(weights, key=lambda weight: weight.type.nbytes)
        if node not in self.before_layers:
            meant = Placement(meant.device, "with its weight")
        home = self._first_willing([node], self._pinned(largest, meant))
        self.weight_homes[node] = home.device
        self.placements[node] = self._offloaded(node, home) or home

    def _with_queries(self, node: Node) -> Placement:
        """Where no cache holds attention in place, it follows a projection that runs on a card for a host's layer."""
        meant, source = self._meant(node), node
        while source.inputs and not source.op.weight_matrices(source.inputs):
            source = source.inputs[0]
        device = self.placements.get(source, meant).device
        offloaded = self.devices[meant.device].is_host and not self.devices[device].is_host
        return Placement(device, "with its queries") if offloaded and source.layer == node.layer else meant

    def _pinned(self, weight: Node, meant: Placement) -> Placement:
        pin = self.target.pins.get(weight.name, meant)
        if (rank := rank_of(meant.device)) == rank_of(pin.device):
            return pin
        on_host = self.devices[pin.device].is_host
        return replace(
            pin, device=self.hosts_beside[meant.device][0] if on_host else f"rank{rank}/{local_name(pin.device)}"
        )

    def _offloaded(self, node: Node, home: Placement) -> Placement | None:
        if self.target.stream_through and self.devices[home.device].is_host and not home.fell_back:
            # A layer that has a card of its own keeps its work there, so that activations stay put.
            wishes = (self._meant(node).device, self.target.stream_through, *self.devices)
            nearby = (self.devices[name] for name in wishes if rank_of(name) == rank_of(home.device))
            device = next((device for device in nearby if not device.is_host), None)
            if device and node not in self.before_layers and device.offload_pays(node) and device.supports_op(node):
                return Placement(device.name, "offloaded: a host weight, and a large batch")
        return None

    def _first_willing(self, nodes: list[Node], meant: Placement) -> Placement:
        refusals = []
        for name in (meant.device, *self.hosts_beside[meant.device]):
            answers = ((node, self.devices[name].supports_op(node)) for node in nodes)
            declined = next(((node, support) for node, support in answers if not support), None)
            if declined is None:
                break
            refusal = f"{name} declined {declined[0].op.name}: {declined[1].refusal}"
            refusals += [refusal] * (refusal not in refusals)
        else:
            raise UnsupportedError(
                f"No device runs {nodes[0].name}. {'; '.join(refusals)}. "
                "Let one of them run it, or use a file of the model whose types they take, such as Q8_0 or Q4_K_M."
            )
        if not refusals:
            return meant
        self.compilation.fall_back(f"{'; '.join(refusals)}; it runs on {name}", nodes[0].name)
        return Placement(name, f"fell back: {'; '.join(refusals)}", fell_back=True)

    def rebuild(self) -> Graph:
        """Weights and inputs get one node on each device that holds them."""
        nodes: list[Node] = []
        new: dict[Node, Node] = {}
        copies: dict[tuple[Node, str], Node] = {}

        def leaf(node: Node, placement: Placement) -> Node:
            if (node, placement.device) not in copies:
                op, on_host = node.op, self.devices[placement.device].is_host
                if isinstance(op, ops.Weight) and op.key in self.target.in_file and on_host and not op.dense:
                    op, placement = replace(op, in_file=True), replace(placement, reason="stays in the mapped file")
                copies[node, placement.device] = Node(op, (), node.types, node.name, node.layer, None, placement)
                nodes.append(copies[node, placement.device])
            return copies[node, placement.device]

        def operand(source: Node, user: Node, device: str) -> Node:
            if isinstance(source.op, ops.Weight):
                home = Placement(self.weight_homes.get(user, device), self._meant(user).reason)
                return leaf(source, self._pinned(source, home))
            return leaf(source, Placement(device, "with its user")) if isinstance(source.op, ops.Input) else new[source]

        for node in self.graph.nodes:
            if isinstance(node.op, (ops.Weight, ops.Input)):
                continue
            placement = self.placements.get(node)
            if placement is None:
                source = node.inputs[0] if node.inputs else None
                placement = Placement(new[source].device, "a view") if source in new else self._meant(node)
            new[node] = node.placed(placement, tuple([operand(x, node, placement.device) for x in node.inputs]))
            nodes.append(new[node])
        outputs = {name: operand(node, node, self.hosts[0]) for name, node in self.graph.outputs.items()}
        return Graph(tuple(nodes), outputs)
