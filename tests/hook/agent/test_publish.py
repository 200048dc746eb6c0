import asyncio

from hook.agent.publish import Publisher
from vcuda import names
from vcuda.cards import Card, Inventory
from vcuda.objects import Metadata, Node

OPEN = Inventory(cards=(Card("A", 0, "A10", 1 << 30),))


class SlowApi:
    """The first patch waits until it is released."""

    def __init__(self):
        self.asked, self.released, self.landed = asyncio.Event(), asyncio.Event(), asyncio.Queue()

    async def patch(self, _, patch):
        if not self.asked.is_set():
            self.asked.set()
            await self.released.wait()
        self.landed.put_nowait(Inventory.decode(patch["metadata"]["annotations"][names.INVENTORY]))


async def test_neither_a_slow_patch_nor_a_later_survey_opens_a_node_that_is_paused_for_good():
    api = SlowApi()
    publisher = Publisher(api, lambda: Node(Metadata("n1")))
    serving = asyncio.create_task(publisher.serve())
    publisher.want(OPEN, {})
    await api.asked.wait()
    pausing = asyncio.create_task(publisher.pause_for_good())
    await asyncio.sleep(0)
    api.released.set()
    await pausing
    publisher.want(OPEN, {})
    landed = [await api.landed.get() for _ in range(3)]
    serving.cancel()
    assert [(one.cards, bool(one.paused)) for one in landed] == [
        (OPEN.cards, paused) for paused in (False, True, True)
    ]
