"""Why a pod does not fit, in the units that its author used."""

from collections.abc import Iterable, Sequence
from itertools import chain

from vcuda import names
from vcuda.errors import quoted
from vcuda.request import Share
from vcuda.units import WHOLE, format_size
from webhook.placement.fit import Room, usable
from webhook.placement.needs import Need

_SHOWN = 4  # events hold 1,024 bytes


def _asked(share: Share) -> str:
    memory = format_size(share.memory_on(0))
    if share.core == WHOLE:
        cards = "a whole card" if share.cards == 1 else f"{share.cards} whole cards"
        each = " each" if share.cards > 1 else ""
        return f"{cards} with {memory}{each}" if share.memory else cards
    if not share.memory:
        memory = f"{share.memory_percent or share.core}% of the memory"
    where = "one card" if share.cards == 1 else f"each of {share.cards} cards"
    return f"{share.core}% of the time and {memory} on {where}"


def _free(room: Room) -> str:
    return f"{max(room[0], 0)}% with {format_size(max(room[1], 0))}"


def explain(need: Need, nodes: Iterable[Sequence[Room]], closed: int) -> str:
    """One text for all nodes: kube-scheduler counts equal texts and cuts a long list short."""
    asked = ", and ".join(map(_asked, need.shares[:_SHOWN]))
    if len(need.shares) > _SHOWN:
        asked += f", and more for {len(need.shares) - _SHOWN} other containers"
    for key, entries in ((names.GPU_TYPE, need.types), (names.GPU_UUID, need.uuids)):
        if entries:
            asked += f" ({key} is {quoted(','.join(entries))})"
    by_node = [usable(need, rooms) for rooms in nodes]
    rooms = list(chain.from_iterable(by_node))
    found = "no open card matches" if need.types or need.uuids else "no card is open"
    if rooms:
        by_time = _free(max(rooms, key=lambda room: room[:2]))
        by_memory = _free(max(rooms, key=lambda room: (room[1], room[0])))
        free = by_time if by_time == by_memory else f"{by_time}, or {by_memory}"
        found = f"the most that any one card has free is {free}"
        if any(share.total_core >= WHOLE for share in need.shares):
            empty = max(sum(room[0] == WHOLE for room in rooms) for rooms in by_node)
            found += f"; the most empty cards on one node is {empty}"
    closures = f"; unhealthy, cordoned or paused cards: {closed}" if closed else ""
    return f"the pod asks for {asked}; {found}{closures}"
