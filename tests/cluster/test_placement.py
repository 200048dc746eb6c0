"""Placement with a real API server and kube-scheduler, under the chart's account and settings."""

import asyncio
import json
import signal
import ssl
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import reduce

import pytest
from msgspec.structs import replace

from deploy.local import identities
from deploy.local.waiting import wait_until
from tests.webhook.placement import rig
from tests.webhook.placement.builders import GROUP, Audit, assigned, cards, share
from vcuda import names
from vcuda.cards import Inventory
from webhook.placement import lease
from webhook.placement.views import PREFERRED

LOW, MIDDLE, HIGH = ({"priorityClassName": f"placement-{name}"} for name in ("low", "mid", "high"))
PRIORITIES = "/apis/scheduling.k8s.io/v1/priorityclasses"


@pytest.fixture(scope="module")
def tls(tmp_path_factory, control_plane):
    folder = tmp_path_factory.mktemp("tls")
    identities.issue(folder, "ca")
    identities.issue(folder, "tls", hosts=["vcuda-scheduler.vcuda-system.svc"])
    identities.issue(folder, "client")
    return folder


@pytest.fixture(scope="module")
def replicas(control_plane, tls):
    for value, spec in enumerate((LOW, MIDDLE, HIGH), 1):
        metadata = {"name": spec["priorityClassName"], "labels": {GROUP: "placement"}}
        control_plane.request("POST", PRIORITIES, {"metadata": metadata, "value": value})
    flags = "--tls-listen={tls}", f"--tls-dir={tls}"
    with (
        rig.installed(control_plane),
        rig.running(*(rig.Replica(control_plane, *flags, lease_seconds=8) for _ in "ab")) as both,
    ):
        yield both
    control_plane.delete(f"{PRIORITIES}?labelSelector={GROUP}=placement")


@pytest.fixture
def scene(control_plane, replicas):
    with rig.scene(control_plane) as made:
        yield made


def known(scene, replicas, *pods):
    """Waits until the extender has seen pods that the test bound itself."""
    leader = rig.leader(replicas)
    for item in pods:
        probe = {"Pod": item, "NodeNames": []}
        wait_until(lambda probe=probe: leader.call("predicates", probe).get("Error"), "the ledger")


def fill(scene, replicas, *pods):
    """Each pod is (name, node, card, core, fields)."""
    made = [scene.add_running(n, node, at, share(core, 1), **f) for n, node, at, core, f in pods]
    known(scene, replicas, *made)


def test_a_burst_fills_one_node_exactly(scene):
    audit = Audit([scene.add_node("a", *[16] * 4)])
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: scene.add(f"pod{n}", share(10, 1.5)), range(40)))
    for number in range(40):
        audit.see(scene.bound(f"pod{number}"))
    assert audit.faults == []
    assert [audit.booked[scene.card("a", at), "core"] for at in range(4)] == [100] * 4


def test_a_pod_that_fits_no_single_card_says_why_and_starts_when_a_neighbour_ends(scene, replicas):
    scene.add_node("a", 16, 16)
    fill(scene, replicas, ("one", "a", 0, 60, {}), ("two", "a", 1, 70, {}))
    scene.add("late", share(50, 4))
    told = (
        "the pod asks for 50 percent of the time and 4Gi on one card; "
        "the most that any one card has free is 40 percent with 15Gi"
    )
    scene.refused("late", told)
    wait_until(lambda: told in str(scene.plane.events("late", scene.namespace)), "the event")
    scene.plane.patch(f"{scene.path}/two/status", {"status": {"phase": "Succeeded"}})
    assert assigned(scene.bound("late")) == {"app0": [scene.card("a", 1)]}


def test_a_pod_is_told_the_most_free_when_totals_are_full_too(scene, replicas):
    scene.add_node("a", 16)
    fill(scene, replicas, ("one", "a", 0, 80, {}))
    scene.add("late", share(50))
    told = (
        "the pod asks for 50% of the time and 50% of the memory on one card; "
        "the most that any one card has free is 20% with 15Gi"
    )
    wait_until(lambda: told in scene.plane.events("late", scene.namespace), "the event")


def test_a_cordoned_card_takes_pods_again_when_the_cordon_is_lifted(scene):
    scene.add_node("a", 16, annotations={names.CORDON: "0"})
    scene.add("late", share(50))
    scene.refused("late", "unhealthy, cordoned or paused cards: 1")
    scene.annotate("a", names.CORDON, None)
    assert scene.node_of("late") == "a"


def test_a_card_that_recovers_takes_the_pod_that_waited(scene):
    (card,) = cards(scene.full("a"), 16)
    broken = Inventory(cards=(replace(card, fault="Xid 79"),)).encode()
    scene.add_node("a", 16, annotations={names.INVENTORY: broken})
    scene.add("late", share(50))
    scene.refused("late", "no card is open")
    scene.annotate("a", names.INVENTORY, Inventory(cards=(card,)).encode())
    assert scene.node_of("late") == "a"


def test_init_containers_and_sidecars_count_as_kubernetes_counts_them(scene):
    scene.add_node("a", 16)
    scene.add("first", share(30, 1), init=[share(60, 1)], sidecars=[share(10, 1)])
    scene.bound("first")
    scene.add("fits", share(30, 1))
    scene.bound("fits")
    scene.add("over", share(1, 1))
    scene.refused("over", f"Insufficient {names.CORE}")


def test_the_policy_picks_the_node_unless_the_pod_has_rules_of_its_own(scene, replicas):
    scene.add_node("used", 16, 16)
    scene.add_node("empty", 16, 16, labels={"nice": "yes"})
    scene.add_node("tainted", 16, taints=[{"key": "keep", "effect": "NoSchedule"}])
    scene.add_node("avoided", 16, taints=[{"key": "keep", "effect": "PreferNoSchedule"}])
    fill(
        scene,
        replicas,
        ("old", "used", 0, 20, {"labels": {"app": "x"}}),
        ("tight", "tainted", 0, 90, {}),
        ("snug", "avoided", 0, 90, {}),
    )
    nice = {"matchExpressions": [{"key": "nice", "operator": "Exists"}]}
    preferred = {PREFERRED: [{"weight": 1, "preference": nice}]}
    apart = {
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "DoNotSchedule",
        "labelSelector": {"matchLabels": {"app": "x"}},
    }
    for name, fields, expected in [
        ("packed", {}, "used"),
        ("spread", {"request": {"policy": "spread"}}, "empty"),
        ("prefers", {"affinity": {"nodeAffinity": preferred}}, "empty"),
        ("apart", {"topologySpreadConstraints": [apart], "labels": {"app": "x"}}, "empty"),
    ]:
        scene.add(name, share(10, 1), **fields)
        assert (name, scene.node_of(name)) == (name, expected)
        scene.remove(name)


def test_a_neighbour_s_own_preference_keeps_the_pod_away(scene, replicas):
    scene.add_node("used", 16)
    scene.add_node("empty", 16)
    term = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"a": "b"}}}
    rule = {PREFERRED: [{"weight": 1, "podAffinityTerm": term}]}
    fill(scene, replicas, ("shy", "used", 0, 20, {"affinity": {"podAntiAffinity": rule}}))
    scene.add("quiet", share(10, 1))
    assert scene.node_of("quiet") == "used"
    scene.add("loud", share(10, 1), labels={"a": "b"})
    assert scene.node_of("loud") == "empty"


def test_the_only_matching_card_is_found_among_more_nodes_than_a_sample(scene):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: scene.add_node(f"n{n}", 16), range(250)))
    scene.add_node("rare", 24, model="NVIDIA A10")
    for number in range(6):
        scene.add(f"pod{number}", share(10), request={"types": ("a10",)})
        assert scene.node_of(f"pod{number}") == "rare"
    for number in range(1, 6):
        events = scene.plane.events(f"pod{number}", scene.namespace)
        assert not any("nodes are available" in event for event in events)


def test_malformed_annotations_are_reported_and_stop_nothing_else(scene):
    scene.add_node("bad", 16, annotations={names.INVENTORY: "{"})
    scene.add_node("good", 16, annotations={names.CORDON: "seven"})
    forged = scene.pod("forged", share(10), nodeName=scene.full("good"))
    forged["metadata"]["annotations"][names.ASSIGNMENT] = '{"containers": 7}'
    garbled = scene.pod("garbled", share(10))
    garbled["metadata"]["annotations"][names.REQUEST] = "[" * 100_000
    deep = scene.pod("deep", share(10))
    owned = reduce(lambda inner, _: {"f:a": inner}, range(1500), {})
    entry = {"operation": "Update", "apiVersion": "v1", "fieldsType": "FieldsV1"}
    deep["metadata"]["managedFields"] = [{**entry, "manager": "deep", "fieldsV1": owned}]
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(5000)
    try:
        scene.plane.create(deep, scene.namespace)
        scene.bound("deep")
    finally:
        scene.remove("deep")
        sys.setrecursionlimit(limit)
    for item in (forged, garbled):
        scene.plane.create(item, scene.namespace)
    scene.add("fine", share(10))
    assert scene.node_of("fine") == "good"
    scene.refused("garbled", "the request annotation is malformed")
    for name, namespace, text in [
        (scene.full("bad"), "default", "the inventory annotation is malformed"),
        (scene.full("good"), "default", 'has "seven", which is no card'),
        ("forged", scene.namespace, "the assignment annotation is malformed"),
    ]:
        wait_until(lambda a=name, b=namespace, c=text: c in str(scene.plane.events(a, b)), text)


def test_victims_come_from_one_card_and_their_room_is_held(scene, replicas):
    """By totals the two lowest pods would go, one from each card, and the pod still not fit."""
    scene.add_node("a", 16, 16)
    fill(
        scene,
        replicas,
        ("low0", "a", 0, 30, LOW),
        ("high0", "a", 0, 70, HIGH),
        ("low1", "a", 1, 30, LOW),
        ("mid1", "a", 1, 30, MIDDLE),
        ("high1", "a", 1, 40, HIGH),
    )
    scene.add("urgent", share(60, 1), **HIGH)
    wait_until(lambda: scene.leaving() == {"low1", "mid1"}, "the victims to be evicted")
    # Now the totals have room for both pods, and only the hold keeps the card.
    scene.remove("low0")
    scene.remove("low1")
    scene.add("thief", share(30, 1), request={"uuids": (scene.card("a", 1),)}, **LOW)
    scene.refused("thief")
    scene.remove("mid1")
    assert assigned(scene.bound("urgent")) == {"app0": [scene.card("a", 1)]}
    assert scene.leaving() == set()
    assert "nodeName" not in scene.get("thief")["spec"]


def test_nothing_is_evicted_when_no_card_could_be_cleared(scene, replicas):
    scene.add_node("a", 16, 16)
    pods = [
        (f"{n}{at}", "a", at, 50, f) for at in (0, 1) for n, f in (("low", LOW), ("high", HIGH))
    ]
    fill(scene, replicas, *pods)
    scene.add("urgent", share(60, 1), **HIGH)
    scene.refused("urgent", "no candidate node for preemption")
    assert scene.leaving() == set()


def test_preemption_spares_a_budget_and_frees_the_processors_too(scene, replicas):
    scene.add_node("a", 16, 16, cpu="4")
    fill(
        scene,
        replicas,
        ("guarded", "a", 0, 100, {"labels": {"app": "db"}, **LOW}),
        ("open", "a", 1, 100, MIDDLE),
    )
    scene.add("hog", cpu="3500m", nodeName=scene.full("a"), **LOW)
    scene.add("small", cpu="250m", nodeName=scene.full("a"), **LOW)
    budget = {"minAvailable": 1, "selector": {"matchLabels": {"app": "db"}}}
    item = {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "db"}}
    scene.plane.create({**item, "spec": budget}, scene.namespace)
    scene.add("urgent", share(50, 1), cpu="2", **HIGH)
    wait_until(lambda: scene.leaving() == {"open", "hog"}, "the victims to be evicted")
    scene.remove("open")
    scene.remove("hog")
    assert assigned(scene.bound("urgent")) == {"app0": [scene.card("a", 1)]}
    assert scene.leaving() == set()


def test_another_scheduler_binds_through_a_standby_with_mutual_tls(scene, replicas, tls):
    standby = next(replica for replica in replicas if replica is not rig.leader(replicas))
    url = f"https://{standby.host}:{standby.tls_port}/scheduler"
    config = json.loads(json.dumps(standby.config))
    config["leaderElection"] = {"leaderElect": False}
    config["profiles"] = [{"schedulerName": "other"}]
    config["extenders"][0] |= {
        "urlPrefix": url,
        "nodeCacheCapable": False,
        "enableHTTPS": True,
        "tlsConfig": {
            "serverName": "vcuda-scheduler.vcuda-system.svc",
            "caFile": f"{tls}/ca.crt",
            "certFile": f"{tls}/client.crt",
            "keyFile": f"{tls}/client.key",
        },
    }
    scene.plane.spawn("other", rig.scheduler_command(scene.plane, "other", config))
    try:
        scene.add_node("a", 16)
        scene.add_node("b", 16)
        fill(scene, replicas, ("low", "a", 0, 80, LOW), ("high", "b", 0, 80, HIGH))
        scene.add("small", share(20, 1), schedulerName="other", **HIGH)
        assert len(assigned(scene.bound("small"))["app0"]) == 1
        scene.add("urgent", share(60, 1), schedulerName="other", **HIGH)
        wait_until(lambda: scene.leaving() == {"low"}, "the victim to be evicted")
    finally:
        scene.plane.stop("other", signal.SIGKILL)
    anonymous = ssl.create_default_context(cafile=tls / "ca.crt")
    anonymous.check_hostname = False
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=anonymous)
    with pytest.raises(OSError) as refusal:
        urllib.request.build_opener(*handlers).open(f"{url}/bind", b"{}")
    assert not isinstance(refusal.value, urllib.request.HTTPError)


def test_both_replicas_are_ready_and_the_leader_counts_its_bindings(scene, replicas):
    scene.add_node("a", 16)
    leader = rig.leader(replicas)

    def count():
        line = 'vcuda_binding_duration_seconds_count{result="bound"} '
        return float(leader.status("/metrics").partition(line)[2].split()[0])

    before = count()
    scene.add("pod", share(10))
    wait_until(lambda: count() == before + 1, "the binding to be counted")
    assert [replica.status("/readyz") for replica in replicas] == ["ok", "ok"]
    assert sum(replica.leads() for replica in replicas) == 1


def test_the_extender_follows_when_only_its_kube_scheduler_hands_over(scene, replicas):
    scene.add_node("a", 16)
    old = rig.leader(replicas)
    scene.plane.stop(old.scheduler)
    scene.add("pod", share(10))
    scene.bound("pod")
    new = rig.leader(replicas)
    holder = scene.plane.get(f"{rig.LEASES}/{lease.NAME}")["spec"]["holderIdentity"]
    assert (new is not old, old.leads(), holder) == (True, False, f"{new.name}_{new.port}")
    old.start()


def test_no_card_is_ever_overbooked_while_leaders_are_killed(scene, replicas):
    audit, withdrawn = asyncio.run(rig.random_kills(scene, replicas, pods=150, nodes=8, kills=2))
    assert audit.faults == []
    assert audit.bindings >= 150 - withdrawn
