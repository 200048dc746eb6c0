from cli.overview.rows import join, within
from cli.overview.text import lines
from vcuda import names
from vcuda.assignment import Assignment, Slot
from vcuda.cards import Card, Inventory
from vcuda.objects import Container, Metadata, Node, Pod, PodSpec
from vcuda.units import GIB
from vcuda.usage import Use


def node(name="n1", model="NVIDIA A10", inventory=None):
    inventory = inventory or Inventory(cards=(Card("A", 0, model, 20 * GIB),)).encode()
    return Node(Metadata(name, annotations={names.INVENTORY: inventory}))


def pod(name, namespace, core, gib, text=None):
    text = text or Assignment(containers={"app": (Slot("A", core, gib * GIB),)}).encode()
    meta = Metadata(name, namespace, annotations={names.ASSIGNMENT: text})
    return Pod(meta, PodSpec("n1", containers=(Container("app"),)))


PODS = [pod("one", "red", 30, 8), pod("two", "blue", 50, 4)]
USAGE = {"n1": [Use("red", "one", "app", "A", 60, 4 * GIB, 58.6, 200.0)]}


def test_bars_show_use_within_bookings():
    assert list(lines(join([node()], PODS, USAGE), 80))[:5] == [
        "NODE, CARD, CONTAINER       MEMORY                 TIME               MAX WAITED",
        "n1",
        " 0 A10 20Gi                 ██▒▒▒▒····   4.0/12    ██████▒▒··  59/80",
        "   blue/two/app             ▒▒········     ?/4     ▒▒▒▒▒·····   ?/50",
        "   red/one/app              ██▒▒······   4.0/8     ██████····  59/30   60     3m",
    ]


def test_a_namespace_keeps_its_containers_and_the_cards_whole_totals():
    [row] = within(join([node(), node("n2")], PODS, USAGE), "blue")
    assert [one.pod for one in row.cards[0].containers] == ["two"]
    assert (row.cards[0].time_booked, row.cards[0].memory_used) == (80, 4 * GIB)


def test_a_silent_agent_leaves_use_unknown_and_not_zero():
    [row] = join([node()], PODS, {"n1": "it is asleep"})
    assert (row.cards[0].memory_used, row.problems) == (None, ["use is unknown: it is asleep"])


def test_malformed_annotations_are_reported_and_hide_nothing_else():
    good, bad = join([node(), node("n2", inventory="{")], [*PODS, pod("x", "red", 1, 1, "[")], {})
    assert good.cards[0].time_booked == 80
    assert "pod red/x: the assignment annotation is malformed" in good.problems[0]
    assert "the inventory annotation is malformed" in bad.problems[0]


def test_long_names_stay_whole_and_control_characters_stay_text():
    name = "trainer-" + "x" * 40
    shown = list(lines(join([node(model="A\x1b[2J")], [pod(name, "red", 1, 1)], {}), 80))
    assert f"   red/{name}/app" in shown
    assert all(line.isprintable() and len(line) <= 80 for line in shown)


def test_a_paused_node_shows_its_cards_and_the_reason():
    paused = Inventory(cards=(Card("A", 0, "A10", 20 * GIB),), paused="its agent has been stopped")
    [row] = join([node(inventory=paused.encode())], PODS, USAGE)
    assert row.cards[0].time_booked == 80
    assert row.problems == ["it takes no new pods: its agent has been stopped"]
