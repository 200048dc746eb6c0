"""Which of a node's cards take new pods."""

import re
from collections.abc import Sequence

from vcuda import names
from vcuda.cards import Card, Inventory
from vcuda.errors import VcudaError, quoted
from webhook.placement.needs import is_uuid


def cordoned(text: str, cards: Sequence[Card]) -> tuple[set[str], list[str]]:
    """The UUIDs that a cordon annotation names, and its entries that name no card."""
    uuids: set[str] = set()
    unknown = []
    for entry in dict.fromkeys(re.findall(r"[^\s,;]+", text)):
        named = {
            card.uuid
            for card in cards
            if entry.lower() in ("all", str(card.index)) or is_uuid(entry, card.uuid)
        }
        uuids |= named
        if not named:
            unknown.append(entry)
    return uuids, unknown


def read_cards(inventory: str, cordon: str) -> tuple[tuple[Card, ...], set[str], str]:
    """A node's cards, the UUIDs of those that are closed, and what is wrong with the texts."""
    try:
        published = Inventory.decode(inventory or "{}")
        cards = published.cards
        if len({card.uuid for card in cards}) < len(cards):
            raise VcudaError("the inventory annotation lists a card twice")
    except VcudaError as error:
        return (), set(), f"{error}; the node takes no GPU pods until its agent writes it again"
    closed, unknown = cordoned(cordon, cards)
    closed.update(card.uuid for card in cards if published.paused or card.fault or not card.memory)
    if cards and unknown:
        fix = 'list UUIDs or indexes as `nvidia-smi -L` shows them, or write "all"'
        return cards, closed, f"{names.CORDON} has {quoted(unknown[0])}, which is no card; {fix}"
    return cards, closed, ""
