"""The doctor on states that pass too quickly to be caught in a cluster."""

from cli.diagnosis.nodes import problems
from cli.diagnosis.views import Node
from vcuda import names
from vcuda.cards import Card, Inventory, Problem
from vcuda.objects import Metadata
from vcuda.units import GIB


def causes(**fields):
    inventory = Inventory(cards=(Card("A", 0, "A10", 20 * GIB),), **fields)
    node = Node(Metadata("n1", annotations={names.INVENTORY: inventory.encode()}))
    return [finding.cause for finding in problems(node)]


def test_a_pause_is_not_taken_for_a_cordon_or_a_broken_kubelet():
    assert causes() == ["n1 has 1 card, but its kubelet offers core 0"]
    assert causes(paused="it is late") == ["n1 takes no new GPU pods: it is late"]


def test_a_pause_that_a_problem_explains_is_not_repeated():
    assert causes(paused="it is late", problems=(Problem("kubelet", "down", "mend"),)) == [
        "n1: down"
    ]
