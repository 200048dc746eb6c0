"""Joins what the API server has booked with what the agents have measured."""

from collections.abc import Iterable, Mapping

from msgspec import Struct, field

from vcuda import names
from vcuda.assignment import Assignment
from vcuda.booking import booking
from vcuda.cards import Inventory
from vcuda.errors import VcudaError
from vcuda.objects import Node, Pod
from vcuda.usage import Use


class Row(Struct, rename="camel", kw_only=True):
    """Memory is in bytes and time in percent of a card. A figure not measured is None."""


class ContainerRow(Row):
    namespace: str
    pod: str
    container: str
    memory_booked: int
    time_booked: int
    memory_used: int | None = None
    time_used: float | None = None
    ceiling: int | None = None
    throttled_seconds: float | None = None


class CardRow(Row):
    uuid: str
    index: int
    model: str
    fault: str
    memory: int
    memory_used: int | None
    time_used: float | None
    memory_booked: int = 0
    time_booked: int = 0
    containers: list[ContainerRow] = field(default_factory=list)


class NodeRow(Row):
    name: str
    cards: list[CardRow] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def join(
    nodes: Iterable[Node], pods: Iterable[Pod], usage: Mapping[str, list[Use] | str]
) -> list[NodeRow]:
    """`usage` has, by node, the agent's report or why there is none."""
    rows = {
        node.metadata.name: _node(node, usage.get(node.metadata.name, []))
        for node in nodes
        if names.INVENTORY in node.metadata.annotations
    }
    cards = {(row.name, card.uuid): card for row in rows.values() for card in row.cards}
    uses = {
        (use.namespace, use.pod, use.container, use.uuid): use
        for report in usage.values()
        if not isinstance(report, str)
        for use in report
    }
    for pod in sorted(pods, key=lambda pod: (pod.metadata.namespace, pod.metadata.name)):
        meta, node = pod.metadata, pod.spec.node_name
        if node not in rows:
            continue
        try:
            assignment = Assignment.decode(meta.annotations[names.ASSIGNMENT])
        except VcudaError as error:
            rows[node].problems.append(f"pod {meta.namespace}/{meta.name}: {error}")
            continue
        for uuid, load in booking(pod.spec, assignment).items():
            if card := cards.get((node, uuid)):
                card.time_booked += load.core
                card.memory_booked += load.memory
        for name, slots in assignment.containers.items():
            for slot in slots:
                row = ContainerRow(meta.namespace, meta.name, name, slot.memory, slot.core)
                if use := uses.get((meta.namespace, meta.name, name, slot.uuid)):
                    row.memory_used, row.time_used = use.memory, use.core
                    row.ceiling, row.throttled_seconds = use.ceiling, use.throttled
                if card := cards.get((node, slot.uuid)):
                    card.containers.append(row)
                else:
                    rows[node].problems.append(
                        f"pod {meta.namespace}/{meta.name} has {slot.uuid}, which is not on offer"
                    )
    return [rows[name] for name in sorted(rows)]


def _node(node: Node, report: list[Use] | str) -> NodeRow:
    row = NodeRow(node.metadata.name)
    try:
        inventory = Inventory.decode(node.metadata.annotations[names.INVENTORY])
    except VcudaError as error:
        return NodeRow(row.name, problems=[str(error)])
    row.problems += [problem.cause for problem in inventory.problems]
    if inventory.paused:
        row.problems.append(f"it takes no new pods: {inventory.paused}")
    if isinstance(report, str):
        row.problems.append(f"use is unknown: {report}")
    for card in inventory.cards:
        memory = time = None
        if not isinstance(report, str):
            memory = sum(use.memory for use in report if use.uuid == card.uuid)
            time = sum(use.core for use in report if use.uuid == card.uuid)
        row.cards.append(
            CardRow(card.uuid, card.index, card.model, card.fault, card.memory, memory, time)
        )
    return row


def within(rows: list[NodeRow], namespace: str) -> list[NodeRow]:
    """Keeps one namespace's containers and their cards, whose totals still count everyone."""
    for row in rows:
        for card in row.cards:
            card.containers = [one for one in card.containers if one.namespace == namespace]
        row.cards = [card for card in row.cards if card.containers]
    return [row for row in rows if row.cards]
