"""Small row-wise launches join the one before them. Its last program to finish runs them, one after another.

So a router's choice, or a norm between two products, costs no launch. Each starts when all before it is done, as it
would on its own, so values may share memory as planned.
"""

from collections.abc import Iterable

from ....graph.record import record
from ....graph.types import upper_bound
from .call import Context, Counters, Launch, Work, tiles

NO_FOLLOWERS = {"followers": None, "FOLLOWERS": None, "CODES": None}
"""Arguments of each kernel that can take some."""
_ARRIVALS = Counters(1)
"""Apart from those that a leader has for its own shared sums."""
_MOST_TURNS = 4
"""Of all of a launch's followers. Each waits for memory, which takes about as long as a launch."""
_VALUES_IN_A_WARP, _MOST_WARPS = 1024, 4


@record
class Follower:
    inner: int
    tiles: int
    rows: int
    width: int
    columns: int
    """Between the rows of an expression's result; or those that top-k chooses among."""
    chosen: int
    """0 for an expression."""
    turns: int


def with_followers(work: Iterable[Work], context: Context) -> list[Work]:
    (most_turns,), joined = context.tuned("followers", {}, turns=_MOST_TURNS), list[Work]()
    for each in work:
        last = joined[-1] if joined else None
        both = _joined(last, each, most_turns) if isinstance(last, Launch) and isinstance(each, Launch) else None
        joined[len(joined) - bool(both) :] = [both or each]
    return joined


def _joined(leader: Launch, launch: Launch, most_turns: int) -> Launch | None:
    if "followers" not in leader.arguments or launch.kernel not in ("rowwise.map_rows", "rowwise.top_k"):
        return None
    own, warps = launch.arguments, leader.warps
    rows, width, (row_tiles, column_tiles, *_) = own["ROWS"], own["WIDTH"], (*launch.grid, 1)
    if leader.kernel == "matvec.matvec":  # its rows can be shared among more warps
        warps = max(warps, min(tiles(rows * width, _VALUES_IN_A_WARP), _MOST_WARPS))
    room = warps * _VALUES_IN_A_WARP
    if column_tiles > 1:  # only a pointwise expression has several, and it takes any width
        width = max(room // rows, width)
    while row_tiles > 1 and 2 * rows * width <= room:
        rows, row_tiles = 2 * rows, tiles(row_tiles, 2)
    span = upper_bound(own["width"].dim) if "width" in own else width
    before, turns = leader.arguments, row_tiles * tiles(span, width)
    if rows * width > room or turns + sum(each.turns for each in before["FOLLOWERS"] or ()) > most_turns:
        return None
    pointers: tuple[object, ...]
    if launch.kernel == "rowwise.top_k":
        pointers, code, sizes = (own["indices"], own["count"]), own["KEYS"], (own["COLUMNS"], own["COUNT"])
    else:
        pointers, code, sizes = (own["y"], own["count"], own["width"]), own["F"], (own["STRIDE"], 0)
    added = {
        "followers": (*(before["followers"] or (_ARRIVALS,)), (own["operands"], *pointers)),
        "FOLLOWERS": (*(before["FOLLOWERS"] or ()), Follower(own["inner"], row_tiles, rows, width, *sizes, turns)),
        "CODES": (*(before["CODES"] or ()), code),
    }
    return leader._replace(arguments={**before, **added}, warps=warps)
