"""What the tests of the node agent do to the local cluster, and ask of it."""

import json
import urllib.request
from contextlib import contextmanager

from deploy.local.images import DEMO
from deploy.local.simulator import CLIENT
from deploy.local.waiting import wait_until
from vcuda import names
from vcuda.cards import Inventory
from vcuda.errors import VcudaError

SMI = ["nvidia-smi", "--query-gpu=uuid,memory.total", "--format=csv,noheader,nounits"]
IDLE = ["sh", "-c", f"trap exit TERM; {' '.join(SMI)}; sleep infinity & wait"]


def client(*steps):
    return ["python3", "-c", CLIENT.read_text(), *steps]


def container(name="app", command=IDLE, core=10, memory=4, **fields):
    limits = {names.CORE: str(core), names.MEMORY: str(memory)}
    resources = {"limits": limits} if core else {}
    return {
        "name": name,
        "image": DEMO,
        "command": command,
        "resources": resources,
        "imagePullPolicy": "Never",
        **fields,
    }


def pod(name, *containers, card=None, ceiling=None, **spec):
    annotations = {names.GPU_UUID: card, names.CORE_LIMIT: ceiling and str(ceiling)}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "annotations": {k: v for k, v in annotations.items() if v}},
        "spec": {
            "containers": list(containers) or [container()],
            "automountServiceAccountToken": False,
            "terminationGracePeriodSeconds": 1,
            **spec,
        },
    }


def start(cluster, namespace, *pods):
    for one in pods:
        cluster.create(one, namespace)
    for one in pods:
        cluster.wait_for_phase(one["metadata"]["name"], "Running", namespace, timeout=240)


def parse_caps(text):
    """MiB by card, from nvidia-smi."""
    return {line.split(", ")[0]: int(line.split(", ")[1]) for line in text.splitlines()}


def first_caps(cluster, namespace, name, container=""):
    """What an IDLE container saw when it started."""
    return parse_caps(wait_until(lambda: cluster.logs(name, namespace, container), f"{name}'s log"))


def steps(cluster, namespace, name, *asked):
    """A new CUDA process in a running container."""

    def run():  # exec fails for a moment after a restart of the kubelet or the runtime
        try:
            return cluster.exec(name, "python3", "-", *asked, namespace=namespace, input=source)
        except VcudaError as error:
            raise AssertionError(error) from None

    source = CLIENT.read_text()
    return [json.loads(line) for line in wait_until(run, "exec", 60).stdout.splitlines()]


def assert_capped(cluster, namespace, name):
    """For a container with the default 1 GiB."""
    within, beyond = steps(cluster, namespace, name, "alloc=512Mi", "alloc=512Mi")
    assert (within["ok"], beyond["error"]) == (True, "CUDA_ERROR_OUT_OF_MEMORY")


def node(cluster):
    return cluster.get(f"/api/v1/nodes/{cluster.node}")


def inventory(cluster):
    return Inventory.decode(node(cluster)["metadata"]["annotations"][names.INVENTORY])


def wait_for_problem(cluster, check, saying):
    def found():
        problems = inventory(cluster).problems
        return next((p for p in problems if p.check == check and saying in p.cause), None)

    return wait_until(found, f"a {check} problem with {saying!r}")


def wait_until_well(cluster):
    def well():
        found = inventory(cluster)
        assert not found.problems
        assert not found.paused
        assert [card.fault for card in found.cards] == [""] * len(cluster.simulator.cards)
        return True

    wait_until(well, "the node to offer every card")
    cluster.wait_until_ready()


def agent(cluster):
    (found,) = cluster.pods(names.NAMESPACE, names.component_selector("agent"))
    return found


def ask_agent(cluster, path):
    """The body of the reply, whatever its status."""
    url = f"http://{agent(cluster)['status']['podIP']}:{names.AGENT_PORT}{path}"
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.HTTPHandler())
    with cluster.network(), opener.open(url, timeout=60) as reply:
        return reply.read().decode()


def reasons(cluster, name, namespace="default"):
    path = f"/api/v1/namespaces/{namespace}/events?fieldSelector=involvedObject.name={name}"
    return [event["reason"] for event in cluster.get(path)["items"]]


def leftovers(cluster):
    """Every grant, spec and usage file's mount on the node."""
    files = [*cluster.path("/var/lib/vcuda/grants").iterdir(), *cluster.path("/run/cdi").iterdir()]
    mounts = (cluster.path("/").parent / "mountinfo").read_text().splitlines()
    return [file.name for file in files] + [line for line in mounts if "/vcuda/grants/" in line]


@contextmanager
def containerd_with(cluster, old, new):
    config = cluster.folder / "containerd.toml"
    before = config.read_text()
    assert old in before
    config.write_text(before.replace(old, new))
    try:
        cluster.restart("containerd")
        yield
    finally:
        config.write_text(before)
        cluster.restart("containerd")
