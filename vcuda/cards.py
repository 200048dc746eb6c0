"""A node's cards, as its agent publishes them on the Node object."""

from enum import IntEnum
from typing import Annotated

from msgspec import Meta, Struct

from vcuda.record import Record
from vcuda.units import MOST_CARDS

Uuid = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9-]{1,80}\Z")]
Bytes = Annotated[int, Meta(ge=0, le=1 << 50)]


class Link(IntEnum):
    """The best path between two cards."""

    NONE = 0
    NUMA = 1
    SWITCH = 2
    NVLINK = 3


class Card(Struct, frozen=True, omit_defaults=True):
    uuid: Uuid
    index: int  # as nvidia-smi numbers it on the host
    model: str
    memory: Bytes  # what containers can book, a whole number of units
    fault: str = ""  # why the card takes no new pods
    links: tuple[Link, ...] = ()  # to each card of the inventory, in its order


class Problem(Struct, frozen=True):
    """Something that the agent found wrong with its node."""

    check: str  # kernel, driver, cdi, kubelet, plugin or runtime
    cause: str
    fix: str


class Inventory(Record, frozen=True):
    cards: Annotated[tuple[Card, ...], Meta(max_length=MOST_CARDS)] = ()  # those on offer
    driver: str = ""
    problems: tuple[Problem, ...] = ()
    paused: str = (
        ""  # why the kubelet would fail a pod that was bound now, though the cards are well
    )
