import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.webhook.placement.builders import cards, ledger_of, node, pod, share, view
from vcuda import names
from vcuda.cards import Card, Inventory
from vcuda.errors import VcudaError
from vcuda.request import Share
from webhook.placement.needs import allows, read_need
from webhook.placement.nodes import cordoned, read_cards

UUID = "GPU-3f2a9c10-0000-1111-2222-333344445555"
PAIR = Card(UUID, 0, "Tesla T4", 1 << 34), Card("GPU-0abcdef1", 1, "Tesla T4", 1 << 34)


@pytest.mark.parametrize(
    ("types", "model", "expected"),
    [
        ("1080Ti", "GeForce GTX 1080 Ti", True),
        ("a10", "NVIDIA A10", True),
        ("A10", "NVIDIA A100-SXM4-80GB", False),
        ("A100", "NVIDIA A100 80GB PCIe", True),
        ("a100 sxm4", "NVIDIA A100-SXM4-80GB", True),
        ("L4", "NVIDIA L40S", False),
        ("080", "GeForce GTX 1080", False),
        ("T4,V100", "Tesla V100-PCIE-16GB", True),
        ("!T4", "Tesla T4", False),
        ("!T4", "NVIDIA T400", True),
        ("A100,!40GB", "NVIDIA A100-SXM4-40GB", False),
        (".*", "Tesla T4", False),
    ],
)
def test_types_ignore_case_spaces_and_dashes_but_not_a_further_digit(types, model, expected):
    assert allows(tuple(types.split(",")), (), Card(UUID, 0, model, 1)) == expected


@pytest.mark.parametrize("text", [UUID, UUID.upper(), UUID[4:], "GPU-3f2a", "3f2a9c10"])
def test_a_uuid_may_be_shortened_whether_it_selects_or_excludes(text):
    assert [allows((), (text,), card) for card in PAIR] == [True, False]
    assert [allows((), (f"!{text}",), card) for card in PAIR] == [False, True]


@pytest.mark.parametrize(
    ("text", "indexes", "unknown"),
    [
        ("", [], []),
        ("0", [0], []),
        (f" {UUID.lower()},\r\n1; ", [0, 1], []),
        ("ALL", [0, 1], []),
        ("1,2,GPU-", [1], ["2", "GPU-"]),
    ],
)
def test_a_cordon_names_cards_by_uuid_or_index(text, indexes, unknown):
    assert cordoned(text, PAIR) == ({PAIR[at].uuid for at in indexes}, unknown)


def test_a_paused_node_keeps_its_cards_and_closes_them_all():
    paused = Inventory(cards=PAIR, paused="its agent has been stopped").encode()
    assert read_cards(paused, "") == (PAIR, {card.uuid for card in PAIR}, "")


def test_an_inventory_that_repeats_a_card_offers_nothing():
    offered, _, problem = read_cards(Inventory(cards=PAIR[:1] * 2).encode(), "")
    assert (offered, "twice" in problem) == ((), True)


@given(st.text() | st.just(Inventory(cards=PAIR).encode()), st.text())
def test_any_text_on_a_node_gives_cards_or_a_one_line_problem(inventory, cordon):
    offered, closed, problem = read_cards(inventory, cordon)
    assert closed <= {card.uuid for card in offered}
    assert problem.isprintable()


def test_a_request_must_be_there_and_match_the_resources():
    item = pod("p", share(30, 4))
    item["spec"]["containers"][0]["resources"]["limits"][names.CORE] = "1"
    with pytest.raises(VcudaError, match=r'container "app0": .* differs from its resources'):
        read_need(view(item), "binpack")
    item["metadata"]["annotations"].clear()
    with pytest.raises(VcudaError, match=r"has vcuda resources but no .* create the pod again"):
        read_need(view(item), "binpack")


@pytest.mark.parametrize(
    ("item", "text"),
    [
        (
            pod("p", share(95, 7.5, cards=2)),
            "95% of the time and 3840Mi on each of 2 cards; "
            "the most that any one card has free is 90% with 1Gi, or 40% with 15Gi",
        ),
        (pod("p", share(200)), "2 whole cards; the most that"),
        (pod("p", share(100, 8)), "the most empty cards on one node is 0"),
        (pod("p", Share(50, 50, memory_percent=75)), "50% of the time and 75% of the memory"),
        (pod("p", *[share(50, 1)] * 9), "on one card, and more for 5 other containers;"),
        (
            pod("p", share(5), request={"types": ("H100\n",)}),
            f'({names.GPU_TYPE} is "H100\\n"); no open card matches',
        ),
    ],
)
def test_a_refusal_says_what_was_asked_and_what_is_free(item, text):
    ledger = ledger_of(node("a", cards("a", 16, 16)))
    ledger.reserve(view(pod("one", share(10, 15))), "a")
    ledger.reserve(view(pod("two", share(60, 1), request={"uuids": ("GPU-a-1",)})), "a")
    with pytest.raises(VcudaError) as refusal:
        ledger.reserve(view(item), "a")
    assert text in str(refusal.value)
