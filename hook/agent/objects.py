"""The fields of Pods and Nodes that only the agent reads."""

from msgspec import field

from vcuda import objects
from vcuda.objects import View


class ContainerState(View, frozen=True):
    running: View | None = None
    terminated: View | None = None


class ContainerStatus(View, frozen=True):
    name: str
    url: str = field(name="containerID", default="")
    state: ContainerState = ContainerState()

    @property
    def id(self) -> str:
        """As it appears in the container's cgroup, once the kubelet has reported it."""
        return self.url.rpartition("/")[2]


class PodStatus(objects.PodStatus, frozen=True):
    start_time: str | None = None  # set once the kubelet has admitted or rejected the pod
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()


class Pod(objects.Pod, frozen=True):
    status: PodStatus = PodStatus()

    def status_of(self, name: str) -> ContainerStatus:
        statuses = self.status.init_container_statuses + self.status.container_statuses
        return next((status for status in statuses if status.name == name), ContainerStatus(name))


class NodeInfo(View, frozen=True):
    kernel_version: str = ""
    kubelet_version: str = ""
    container_runtime_version: str = ""


class NodeStatus(View, frozen=True):
    allocatable: dict[str, str] = field(default_factory=dict)
    node_info: NodeInfo = NodeInfo()


class Node(objects.Node, frozen=True):
    status: NodeStatus = NodeStatus()
