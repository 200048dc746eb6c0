"""What the agent writes on its Node: the inventory, and labels that describe the cards."""

import asyncio
import logging
import re
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from kube.api import Api, ApiError
from vcuda import names
from vcuda.cards import Card, Inventory
from vcuda.objects import Metadata, Node
from vcuda.units import MIB

log = logging.getLogger(__name__)

LABELS = [names.PREFIX + name for name in ("gpu-model", "gpu-count", "gpu-memory", "driver")]
_AT_ONCE = 20


def _label(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9.]+", "-", text)[:63].strip("-.")


def labels(cards: Sequence[Card], driver: str) -> dict[str, str]:
    """Memory is the smallest card's, in MiB, so that node affinity can compare it with Gt."""
    if not cards:
        return {}
    models = {card.model for card in cards}
    model = models.pop() if len(models) == 1 else "mixed"
    values = model, len(cards), min(card.memory for card in cards) // MIB, driver
    return {name: _label(str(value)) for name, value in zip(LABELS, values, strict=True)}


def changes(node: Metadata, inventory: Inventory, wanted: dict[str, str]) -> object | None:
    """The merge patch that brings the Node up to date, if it needs one."""
    annotations = {names.INVENTORY: inventory.encode()}
    stale = {name: wanted.get(name) for name in LABELS if node.labels.get(name) != wanted.get(name)}
    if not stale and annotations.items() <= node.annotations.items():
        return None
    return {"metadata": {"annotations": annotations, "labels": stale}}


class Publisher:
    """Keeps the Node at the agent's latest findings, with one patch under way at a time."""

    def __init__(self, api: Api, node: Callable[[], Node | None]) -> None:
        self._api = api
        self._node = node
        self._wanted: tuple[Inventory, dict[str, str]] | None = None
        self._due = asyncio.Event()
        self._turn = asyncio.Lock()
        self._stopping = False

    @property
    def paused(self) -> str:
        if self._stopping:
            return "its agent has been stopped"
        return self._wanted[0].paused if self._wanted else ""

    def want(self, inventory: Inventory, wanted: dict[str, str]) -> None:
        self._wanted = inventory, wanted
        self._due.set()

    async def serve(self) -> None:
        while True:
            await self._due.wait()
            self._due.clear()
            await self._write()

    async def pause_for_good(self) -> None:
        """Does not count on `serve`, which ends with the agent's other loops if one fails."""
        self._stopping = True
        await self._write()

    async def _write(self) -> None:
        async with self._turn:
            if not ((node := self._node()) and self._wanted):
                return
            inventory, wanted = self._wanted
            if patch := changes(node.metadata, replace(inventory, paused=self.paused), wanted):
                try:
                    await self._api.patch(f"/api/v1/nodes/{node.metadata.name}", patch)
                except ApiError as error:
                    log.warning("publishing the inventory: %s", error)


async def withdraw(api: Api) -> int:
    """Takes it all off every Node. An agent that still runs puts its own back."""
    erased = {"annotations": {names.INVENTORY: None}, "labels": dict.fromkeys(LABELS)}
    nodes = await api.list("/api/v1/nodes", Node)
    marked = [node.metadata.name for node in nodes if names.INVENTORY in node.metadata.annotations]
    for start in range(0, len(marked), _AT_ONCE):
        paths = (f"/api/v1/nodes/{name}" for name in marked[start : start + _AT_ONCE])
        await asyncio.gather(*(api.patch(path, {"metadata": erased}) for path in paths))
    return len(marked)
