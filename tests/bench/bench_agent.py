"""The agent in the local cluster: what it adds to a start, its cost, and how soon it acts."""

import json
import os
import signal
import statistics
import time

from deploy.local.cluster import cluster as local_cluster
from deploy.local.simulator import Card
from deploy.local.waiting import wait_until
from tests.bench.report import Figure
from tests.cluster import nodes
from tests.cluster.nodes import client, container, pod
from vcuda import names

SLEEP = ["sh", "-c", "trap exit TERM; sleep infinity & wait"]
WORK = client("alloc=1Mi", "kernel=20ms", "burn")


def burst(cluster, count, core):
    """Seconds from the first creation until the API server shows every pod Running."""
    with cluster.namespace() as namespace:
        pending = f"/api/v1/namespaces/{namespace}/pods?fieldSelector=status.phase!=Running&limit=1"
        started = time.monotonic()
        for number in range(count):
            app = container(command=SLEEP, core=core, memory=1)
            cluster.create(pod(f"p{number}", app, automountServiceAccountToken=True), namespace)
        wait_until(lambda: not cluster.get(pending)["items"], "the pods", 240)
        return time.monotonic() - started


def agent_process(cluster):
    """Its folder in the node's /proc."""
    for folder in cluster.path("/proc").glob("[0-9]*"):
        try:
            if b"\0agent\0--node=" in (folder / "cmdline").read_bytes():
                return folder
        except OSError:
            continue
    raise AssertionError("no agent is running")


def cost(cluster, seconds):
    """Percent of a core, with a scrape every ten seconds, and resident MiB."""
    folder = agent_process(cluster)

    def ticks():
        return sum(map(int, (folder / "stat").read_text().rpartition(")")[2].split()[11:13]))

    before, started = ticks(), time.monotonic()
    for _ in range(seconds // 10):
        nodes.ask_agent(cluster, "/metrics")
        time.sleep(10)
    percent = 100 * (ticks() - before) / os.sysconf("SC_CLK_TCK") / (time.monotonic() - started)
    return percent, int((folder / "statm").read_text().split()[1]) * os.sysconf(
        "SC_PAGESIZE"
    ) / 2**20


def fill(cluster, namespace, first, last):
    """Pods of five containers, each of which holds memory and launches kernels."""
    five = [container(f"c{n}", WORK, core=1, memory=2) for n in range(5)]
    nodes.start(cluster, namespace, *(pod(f"p{n}", *five) for n in range(first // 5, last // 5)))

    def working():
        return (
            sum(use["memory"] > 0 for use in json.loads(nodes.ask_agent(cluster, "/usage"))) == last
        )

    wait_until(working, "the containers to work", 240)


def ceiling_edit(cluster, namespace, ceiling):
    """Seconds from the edit until the driver sees a quarter of a second near the new ceiling."""
    edit = {"metadata": {"annotations": {names.CORE_LIMIT: str(ceiling)}}}
    started = time.monotonic()
    cluster.patch(f"/api/v1/namespaces/{namespace}/pods/edited", edit)
    while time.monotonic() < started + 20:
        before = cluster.simulator.truth()
        time.sleep(0.25)
        if abs(cluster.simulator.truth().share(before) - ceiling) < 15:
            break
    return time.monotonic() - started


def plugin_return(cluster):
    """Seconds from the new kubelet's socket until the agent lifts its pause."""
    socket = cluster.path("/var/lib/kubelet/device-plugins/kubelet.sock")
    cluster.stop("kubelet", signal.SIGKILL)
    socket.unlink()
    wait_until(lambda: nodes.ask_agent(cluster, "/readyz") != "ok", "the agent to notice")
    cluster.start("kubelet")
    wait_until(lambda: nodes.ask_agent(cluster, "/readyz") == "ok", "the plugin")
    return time.time() - socket.stat().st_ctime


def measure(quick):
    count, containers = (10, 20) if quick else (60, 100)
    with local_cluster(gpus=[Card(memory=80 << 30)] * 2) as cluster:
        for core in 0, 1:
            burst(cluster, 2, core)  # the first pod unpacks the image
        times = {0: [], 1: []}
        for core in (0, 1) if quick else (0, 1, 1, 0):
            times[core].append(burst(cluster, count, core))
        plain, gpu = map(statistics.mean, times.values())
        yield Figure(f"{count} GPU pods until Running", gpu, "s", plain, "plain pods", at_most=1.2)

        with cluster.namespace() as namespace:
            burning = container(command=client("kernel=2ms", "burn"))
            nodes.start(
                cluster, namespace, pod("edited", burning, card=cluster.simulator.cards[0].uuid)
            )
            wait_until(lambda: cluster.logs("edited", namespace), "work")
            slowest = max(ceiling_edit(cluster, namespace, value) for value in (90, 20) * 2)
        yield Figure("ceiling edit until the card shows it, slowest of 4", slowest, "s", at_most=2)

        with cluster.namespace() as namespace:
            fill(cluster, namespace, 0, 10)
            few, _ = cost(cluster, 10)
            fill(cluster, namespace, 10, containers)
            many, resident = cost(cluster, 10 if quick else 20)
        name = f"with {containers} working containers"
        yield Figure(f"agent's CPU {name}", many, "% of a core", at_most=3)
        yield Figure(f"agent's CPU {name}, growth", many, "%", few, "10 containers", at_most=10)
        yield Figure(f"agent's resident memory {name}", resident, "MiB", at_most=150)
        yield Figure("node open after a kubelet restart", plugin_return(cluster), "s", at_most=5)
