"""What happens to nodes: bursts, restarts, upgrades, rivals, drains and reboots."""

import signal
import sys
import time

import pytest

from deploy.local.waiting import wait_until
from hook.agent.plugin import SOCKETS
from hook.agent.sockets import answers
from tests.cluster import nodes
from tests.cluster.nodes import container, pod
from vcuda import names
from vcuda.assignment import Assignment

# A plugin that registers gpu-manager's socket and resource, and hands out nothing real.
GPU_MANAGER = """
import concurrent.futures, grpc, threading
from hook.agent.messages import decode, encode

def devices(*_):
    yield encode("Devices", devices=[{"id": f"core-{n}", "health": "Healthy"} for n in range(77)])
    threading.Event().wait()

def allocate(request, _):
    return encode("AllocateResponse", containers=[{}])

unary, folder = grpc.unary_unary_rpc_method_handler, "unix:/var/lib/kubelet/device-plugins"
methods = {
    "GetDevicePluginOptions": unary(lambda *_: b""),
    "ListAndWatch": grpc.unary_stream_rpc_method_handler(devices),
    "Allocate": unary(allocate),
}
handler = grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", methods)
server = grpc.server(concurrent.futures.ThreadPoolExecutor(4), [handler])
server.add_insecure_port(f"{folder}/vcore.sock")
server.start()
fields = {"version": "v1beta1", "endpoint": "vcore.sock", "resource_name": "tencent.com/vcuda-core"}
kubelet = grpc.insecure_channel(f"{folder}/kubelet.sock", [("grpc.default_authority", "localhost")])
kubelet.unary_unary("/v1beta1.Registration/Register")(encode("Registration", **fields))
server.wait_for_termination()
"""


def test_sixty_pods_at_once_each_get_their_own_grant_and_leave_nothing(cluster):
    def shaped(n):
        """Init containers pass their IDs on, so the same IDs then stand for two grants."""
        app = container(core=1 + n % 3, memory=1 + n % 2)
        if n % 20 == 0:
            first = container("first", nodes.SMI, core=1 + n % 3, memory=3)
            return pod(f"p{n}", app, initContainers=[first])
        if n % 20 == 1:
            return pod(f"p{n}", app, container("second", core=2, memory=3))
        return pod(f"p{n}", app)

    with cluster.namespace() as namespace:
        nodes.start(cluster, namespace, *map(shaped, range(60)))
        checked = 0
        for found in cluster.pods(namespace):
            name = found["metadata"]["name"]
            assignment = Assignment.decode(found["metadata"]["annotations"][names.ASSIGNMENT])
            for inner, (slot,) in assignment.containers.items():
                cap = 256 * (1 + int(name[1:]) % 2 if inner == "app" else 3)
                assert nodes.first_caps(cluster, namespace, name, inner) == {slot.uuid: cap}
                checked += 1
        assert checked == 66
        assert len(list(cluster.path("/run/cdi").iterdir())) == 66
    wait_until(lambda: not nodes.leftovers(cluster), "the grants to go")


@pytest.fixture(scope="module")
def survivor(cluster):
    """Checks that a pod from before the event still runs, in the same container, within its cap."""

    def status():
        found = cluster.pod("old", namespace)["status"]
        (app,) = found["containerStatuses"]
        return found["phase"], app["containerID"], list(app["state"])

    def check():
        nodes.assert_capped(cluster, namespace, "old")
        assert status() == first

    with cluster.namespace() as namespace:
        nodes.start(cluster, namespace, pod("old", card=cluster.simulator.cards[0].uuid))
        first = status()
        check.namespace = namespace
        yield check


def restart_agent(cluster, meanwhile=lambda: None):
    old = nodes.agent(cluster)["metadata"]
    cluster.delete(f"/api/v1/namespaces/{names.NAMESPACE}/pods/{old['name']}", grace=None)
    meanwhile()

    def replaced():
        found = cluster.pods(names.NAMESPACE, names.component_selector("agent"))
        return (
            len(found) == 1
            and found[0]["metadata"]["uid"] != old["uid"]
            and found[0]["status"].get("podIP")
        )

    wait_until(replaced, "a new agent")


def readiness(cluster):
    try:
        return nodes.ask_agent(cluster, "/readyz")
    except OSError as error:
        return str(error)


def test_pods_that_come_while_the_agent_is_replaced_wait_for_the_new_one(cluster, namespace):
    """The Node goes on offering the resources for a while after the kubelet has lost them."""
    socket = cluster.path("/var/lib/kubelet/device-plugins") / SOCKETS[names.CORE]

    def create():
        cluster.create(pod("as-it-stops"), namespace)
        while answers(socket):  # the agent's grace period bounds this
            time.sleep(0.01)
        cluster.create(pod("once-it-is-gone"), namespace)

    assert answers(socket)
    restart_agent(cluster, create)
    for name in "as-it-stops", "once-it-is-gone":
        cluster.wait_for_phase(name, "Running", namespace)
        assert list(nodes.first_caps(cluster, namespace, name).values()) == [1024]
    nodes.wait_until_well(cluster)


def test_a_restart_of_the_kubelet_spares_running_pods_and_new_ones(cluster, survivor, namespace):
    cluster.stop("kubelet", signal.SIGKILL)
    try:
        wait_until(lambda: "not registered" in readiness(cluster), "the agent to notice")
        wait_until(lambda: nodes.inventory(cluster).paused, "the node to pause")
        cluster.create(pod("new"), namespace)
        wait_until(lambda: "paused cards: 2" in str(cluster.events("new", namespace)), "a refusal")
    finally:
        cluster.start("kubelet")
    wait_until(lambda: readiness(cluster) == "ok", "the plugin to register")
    cluster.wait_for_phase("new", "Running", namespace)
    survivor()
    nodes.wait_until_well(cluster)


def test_an_agent_that_starts_before_an_upgraded_driver_says_so_and_recovers(
    cluster, survivor, namespace
):
    def libraries(name, namespace):
        return cluster.exec(name, "ls", f"{names.DRIVER_PATH}/lib64", namespace=namespace).stdout

    simulator, old, new = cluster.simulator, cluster.simulator.version, "580.95.05"
    try:
        simulator.uninstall()
        cluster.run(["rm", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"])
        restart_agent(cluster)
        problem = nodes.wait_for_problem(cluster, "driver", "driver")
        wait_until(lambda: problem.cause in readiness(cluster), "the reason")
        assert nodes.inventory(cluster).cards == ()

        simulator.install(new)
        nodes.wait_until_well(cluster)
        assert cluster.path("/dev/nvidia-uvm").is_char_device()
        nodes.start(cluster, namespace, pod("new"))
        nodes.assert_capped(cluster, namespace, "new")
        fresh, kept = libraries("new", namespace), libraries("old", survivor.namespace)
        assert (new in fresh, old in fresh, new in kept, old in kept) == (True, False, False, True)
    finally:
        simulator.install(old)
        wait_until(lambda: nodes.inventory(cluster).driver == old, "the old driver")
    survivor()


def test_containerd_with_cdi_off_is_reported_and_starts_no_gpu_pod(cluster, survivor, namespace):
    marker = ["sh", "-c", "ls /dev/nvidia*; trap exit USR1 TERM; sleep infinity & wait"]
    nodes.start(cluster, namespace, pod("again", container(command=marker)))
    with nodes.containerd_with(cluster, "enable_cdi = true", "enable_cdi = false"):
        assert "enable_cdi = true" in nodes.wait_for_problem(cluster, "cdi", "turned off").fix
        assert nodes.inventory(cluster).cards == ()
        cluster.exec("again", "sh", "-c", "kill -USR1 1", namespace=namespace, check=False)
        wait_until(
            lambda: any("CDI turned off" in text for text in cluster.events("again", namespace)),
            "the restart to be refused",
        )
    nodes.wait_until_well(cluster)
    survivor()


def test_a_node_moves_over_from_gpu_manager_when_its_plugin_and_its_pods_are_gone(
    cluster, survivor, namespace
):
    def offered():
        return nodes.node(cluster)["status"]["allocatable"][names.CORE]

    cluster.spawn("gpu-manager", [sys.executable, "-c", GPU_MANAGER])
    try:
        nodes.wait_for_problem(cluster, "plugin", "gpu-manager")
        assert nodes.inventory(cluster).cards == ()
        wait_until(lambda: offered() == "77", "gpu-manager's own count")
        # Bound as gpu-manager's scheduler would, with no assignment.
        cluster.create(pod("theirs", container(memory=0)), namespace)
        target = {"apiVersion": "v1", "kind": "Node", "name": cluster.node}
        binding = {"metadata": {"name": "theirs"}, "target": target}
        cluster.request("POST", f"/api/v1/namespaces/{namespace}/pods/theirs/binding", binding)
        cluster.wait_for_phase("theirs", "Running", namespace)
    finally:
        cluster.stop("gpu-manager", signal.SIGKILL)
    wait_until(lambda: len(nodes.inventory(cluster).problems) == 1, "the plugin's end")
    nodes.wait_for_problem(cluster, "plugin", f"{namespace}/theirs")
    cluster.create(pod("ours"), namespace)
    wait_until(lambda: "FailedScheduling" in nodes.reasons(cluster, "ours", namespace), "a refusal")

    cluster.delete(f"/api/v1/namespaces/{namespace}/pods/theirs", grace=1)
    cluster.wait_for_phase("ours", "Running", namespace)
    assert list(nodes.first_caps(cluster, namespace, "ours").values()) == [1024]
    survivor()


def test_a_deployment_drains_with_no_flag_and_runs_again_limited_after_a_reboot(cluster, namespace):
    def running(other_than):
        def found():
            return [
                one["metadata"]["name"]
                for one in cluster.pods(namespace)
                for status in one["status"].get("containerStatuses", [])
                if "running" in status["state"] and status["containerID"] not in other_than
                if one["status"]["phase"] == "Running" and not other_than.add(status["containerID"])
            ]

        return wait_until(found, "the Deployment's pod", 240)[0]

    # It takes a whole card, so it fits only if the pod before it holds nothing.
    template = pod("d", container(core=100), card=cluster.simulator.cards[1].uuid)
    template["metadata"]["labels"] = {"app": namespace}
    spec = {
        "selector": {"matchLabels": {"app": namespace}},
        "template": {key: template[key] for key in ("metadata", "spec")},
    }
    cluster.create(
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "d"}, "spec": spec},
        namespace,
    )
    seen = set()
    running(seen)
    try:
        # The selector only spares vcuda's own pods, which have no other node to go to.
        cluster.kubectl("drain", cluster.node, f"--pod-selector=app={namespace}")
    finally:
        cluster.kubectl("uncordon", cluster.node)
    running(seen)
    cluster.reboot()
    nodes.assert_capped(cluster, namespace, running(seen))
    nodes.wait_until_well(cluster)
