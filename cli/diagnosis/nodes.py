"""Checks of the nodes: their labels, their agents, what the agents found, and capacity."""

from collections.abc import Iterator

from cli.diagnosis.finding import Finding, failed, noted, passed
from cli.diagnosis.services import reinstall, why_no_pod, why_not_ready
from cli.diagnosis.survey import Survey
from cli.diagnosis.views import Node, Pod
from vcuda import names
from vcuda.cards import Inventory
from vcuda.errors import VcudaError
from vcuda.units import WHOLE, format_size, parse_quantity
from webhook.placement.nodes import read_cards

_AGENT = "vcuda-agent"
# As NVIDIA's operator and Node Feature Discovery label a node that has NVIDIA hardware.
_HAS_GPU = ("nvidia.com/gpu.present", "feature.node.kubernetes.io/pci-10de.present")
_HEALTHY = {
    "kernel": "Linux 5.10 or later",
    "driver": "",
    "cdi": "the runtime takes CDI devices",
    "kubelet": "the agent is registered",
    "plugin": "no other GPU plugin",
    "runtime": "NVIDIA's runtime is not the default",
}
_ORDER = ("labels", "agents", *_HEALTHY, "capacity")


def _count(number: int, thing: str) -> str:
    return f"{number} {thing}{'s' * (number != 1)}"


def inventory_of(node: Node) -> Inventory | None:
    try:
        return Inventory.decode(node.metadata.annotations.get(names.INVENTORY, ""))
    except VcudaError:
        return None


def problems(node: Node) -> Iterator[Finding]:
    """What the node's agent has reported, and whether the node offers what it found."""
    name, annotations = node.metadata.name, node.metadata.annotations
    if not (inventory := inventory_of(node)):
        return
    for problem in inventory.problems:
        yield failed(problem.check, f"{name}: {problem.cause}", problem.fix)
    cordon = annotations.get(names.CORDON, "")
    cards, closed, malformed = read_cards(annotations[names.INVENTORY], cordon)
    uncordon = f"kubectl annotate node {name} {names.CORDON}-"
    if malformed:
        yield failed("capacity", f"{name}: {malformed}", uncordon)
    for card in cards:
        if card.fault:
            cause = f"{name}: card {card.index} takes no new pods: {card.fault}"
            yield failed("capacity", cause, f"on {name}: nvidia-smi -q -i {card.uuid}")
        elif card.uuid in closed and not inventory.paused:
            yield noted("capacity", f"{name}: card {card.index} is cordoned", uncordon)
    if node.spec.unschedulable:
        yield noted("capacity", f"{name} is cordoned", f"kubectl uncordon {name}")
    healthy = sum(not card.fault for card in cards)
    offered = parse_quantity(node.status.allocatable.get(names.CORE, "0"))
    if inventory.problems:
        return
    if inventory.paused:
        cause = f"{name} takes no new GPU pods: {inventory.paused}"
        yield failed("capacity", cause, "wait for a new agent to start, then: vcuda doctor")
    elif offered < healthy * WHOLE:
        cause = f"{name} has {_count(healthy, 'card')}, but its kubelet offers core {offered}"
        yield failed("capacity", cause, f"on {name}: systemctl restart kubelet")


def _agent(seen: Survey, node: Node, pod: Pod | None) -> Finding | None:
    name = node.metadata.name
    if not node.status.ready:
        cause = f"{name} is not Ready: {node.status.condition('Ready').message}"
        return failed("agents", cause, f"on {name}: systemctl status kubelet")
    if not pod:
        why = why_no_pod(seen, _AGENT)
        fix = f"kubectl -n {seen.namespace} describe daemonset {_AGENT}"
        if "PodSecurity" in why:
            label = "pod-security.kubernetes.io/enforce=privileged"
            fix = f"kubectl label --overwrite namespace {seen.namespace} {label}"
        return failed("agents", f"{name} has no agent{why}", fix)
    inventory = inventory_of(node)
    runs = any(not (c.state.waiting or c.state.terminated) for c in pod.status.container_statuses)
    if not pod.status.ready and not (runs and inventory and inventory.problems):
        cause, fix = why_not_ready(seen, pod)
        return failed("agents", f"the agent on {name}: {cause}", fix)
    if not inventory:
        cause = f"the agent on {name} has published no readable list of cards"
        return failed("agents", cause, f"kubectl -n {seen.namespace} logs {pod.metadata.name}")
    return None


def check_nodes(seen: Survey) -> list[Finding]:
    if _AGENT not in seen.workloads:
        return [failed("agents", f"there is no DaemonSet {_AGENT}", reinstall(seen))]
    selector = seen.workloads[_AGENT].spec.template.spec.node_selector
    labels = " ".join(f"{key}={value}" for key, value in selector.items())
    agents = {pod.spec.node_name: pod for pod in seen.pods_of("agent")}
    found, joined, served = [], 0, []
    for node in seen.nodes:
        meta = node.metadata
        if selector.items() <= meta.labels.items():
            joined += 1
            if broken := _agent(seen, node, agents.get(meta.name)):
                found.append(broken)
            else:
                served.append(node)
                found += problems(node)
        elif names.INVENTORY in meta.annotations or any(key in meta.labels for key in _HAS_GPU):
            join = f"kubectl label --overwrite node {meta.name} {labels}"
            found.append(noted("labels", f"{meta.name} has a GPU but not the label", join))
    if not joined:
        cause = f"no node has the label {labels}, so no agent runs"
        return [failed("labels", cause, f"kubectl label --overwrite node NODE {labels}"), *found]
    healthy = {"labels": f"{_count(joined, 'node')} with {labels}"}
    if inventories := [inventory for node in served if (inventory := inventory_of(node))]:
        cards = [card for one in inventories for card in one.cards]
        memory = format_size(sum(card.memory for card in cards))
        healthy |= _HEALTHY | {
            "agents": f"{len(served)} running",
            "driver": ", ".join(sorted({one.driver for one in inventories})),
            "capacity": f"{_count(len(cards), 'card')}, {memory}",
        }
        if not cards:
            # An agent that is stopped early has not come to its later checks.
            healthy = {check: healthy[check] for check in ("labels", "agents")}
            found.append(failed("capacity", "no node offers a card", "mend the failures above"))
    failing = {finding.check for finding in found if finding.result == "FAIL"}
    found = [passed(check, what) for check, what in healthy.items() if check not in failing] + found
    rank = {check: place for place, check in enumerate(_ORDER)}
    return sorted(found, key=lambda finding: rank.get(finding.check, len(rank)))
