"""Fills a convolution's epilogue with the expression that follows it, such as a bias and an activation."""

from dataclasses import replace
from typing import cast

from ...graph.node import Node
from ...graph.ops import Map, Pick
from ...graph.state_ops import Convolve
from ..rewrite import Rewrite
from .chains import joined


def fuse_convolution(node: Node, ctx: Rewrite) -> None:
    match ctx.users(node):
        case [Node(Pick(0)) as state, Node(Pick(1)) as mixed] if ctx.used_once(mixed):
            (user,) = ctx.users(mixed)
        case _:
            return
    if not isinstance(user.op, Map) or user.type != mixed.type:
        return
    epilogue, others = joined([user], first=[mixed])
    # The expression moves up to the convolution, as the state's next version may be used before it.
    if epilogue.suits_registers(1) and (moved := ctx.already_there(others)) is not None:
        op = replace(cast(Convolve, node.op), epilogue=epilogue)
        if fused := ctx.if_supported(op, *node.inputs, *moved, parts=[node, user], name=node.name):
            ctx.replace_by_results([state, user], fused)
