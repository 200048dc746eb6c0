"""The agent's loops, and what they pass to each other."""

import asyncio
import fcntl
import itertools
import logging
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from hook.agent import checks, publish
from hook.agent.grants import keep_in_memory
from hook.agent.hardware import Hardware, Reading, problem
from hook.agent.keeper import Keeper
from hook.agent.meter import Meter
from hook.agent.metrics import Snapshot, serve_metrics
from hook.agent.objects import Node, Pod
from hook.agent.places import Places
from hook.agent.plugin import Offer, Plugin
from hook.agent.runtime import Runtime, ask_containerd, read_crio
from hook.agent.warden import Warden
from hook.staging.stage import take_refusal
from kube.api import Api, connect
from kube.service import listening, status_app
from kube.watch import Mirror, watch
from vcuda import names
from vcuda.cards import Inventory, Problem
from vcuda.errors import VcudaError
from vcuda.units import UNIT, WHOLE

log = logging.getLogger(__name__)

_ROUND = 1.0
_RUNTIME_EVERY = 3.0
_STUCK = 60.0  # for the driver to answer; the first reading also copies its files
_UNREGISTERED = 15.0  # a kubelet that is away for less is only restarting
_IN_FLIGHT = 5.0  # for the extender to hear of a pause, and for its last bindings to arrive
_PARTING = 20.0  # of the 30 seconds that the kubelet allows


class Agent:
    def __init__(self, api: Api, name: str, places: Places, tasks: asyncio.TaskGroup) -> None:
        self._name = name
        self._places = places
        self._pods: Mirror[Pod] = Mirror()
        self._nodes: Mirror[Node] = Mirror()
        self._keeper = Keeper(places, self._pods)
        self._plugin = Plugin(places.plugins, self._keeper.allocated, self._keeper.prestart)
        self._meter = Meter(self._keeper.grants.folder)
        self._warden = Warden(api, tasks)
        self._runtime: Runtime | None = None
        self._registered = time.monotonic()
        self._publisher = publish.Publisher(api, lambda: self._node)
        self.snapshot = Snapshot(name)

        pods = watch(api, "/api/v1/pods", Pod, {"fieldSelector": f"spec.nodeName={name}"})
        nodes = watch(api, "/api/v1/nodes", Node, {"fieldSelector": f"metadata.name={name}"})
        for loop in (
            self._pods.follow(pods, self._keeper.follow),
            self._nodes.follow(nodes),
            self._plugin.serve(),
            self._keeper.anticipate(),
            self._rounds(),
            self._publisher.serve(),
            self._follow_runtime(),
        ):
            tasks.create_task(loop)

    @property
    def _node(self) -> Node | None:
        return next(iter(self._nodes.items.values()), None)

    def not_ready(self) -> str | None:
        if not self._node:
            return f"node {self._name} has not been read from the API server; check --node"
        if not self._keeper.closed and not self._plugin.registered:
            return f"not registered with the kubelet: {self._plugin.refusal or 'waiting for it'}"
        return self._keeper.closed or self._publisher.paused or None

    async def leave(self) -> None:
        """Stops new bindings, and stays for the pods that are bound already.

        The kubelet fails every new GPU pod from the moment the plugin hangs up, but tells the
        scheduler only with its next node status, up to 10 seconds later.
        """
        with suppress(TimeoutError):
            async with asyncio.timeout(_PARTING):
                await self._publisher.pause_for_good()
                log.info("stopping once the kubelet has admitted the pods on their way here")
                arrived = time.monotonic() + _IN_FLIGHT
                while self._plugin.registered and (time.monotonic() < arrived or self._awaited()):
                    await asyncio.sleep(0.1)

    def _awaited(self) -> bool:
        return any(
            names.ASSIGNMENT in pod.metadata.annotations and not pod.status.start_time
            for pod in self._pods.items.values()
        )

    async def _follow_runtime(self) -> None:
        """The last answer stands while containerd restarts."""
        await self._nodes.synced.wait()
        while True:
            node = self._node
            if node and node.status.node_info.container_runtime_version.startswith("cri-o"):
                self._runtime = read_crio(self._places)
            else:
                self._runtime = await ask_containerd(self._places) or self._runtime or Runtime()
            await asyncio.sleep(_RUNTIME_EVERY)

    async def _rounds(self) -> None:
        hardware, thread = Hardware(self._places), ThreadPoolExecutor(1)
        await self._pods.synced.wait()
        while True:
            started = time.monotonic()
            answer = asyncio.get_running_loop().run_in_executor(thread, hardware.read, started)
            try:
                async with asyncio.timeout(_STUCK):
                    reading = await answer
            except TimeoutError:
                fix = "look for NVRM in dmesg, and reboot the node"
                reading = Reading((Problem("driver", "the driver does not answer", fix),))
            if self._node and self._runtime:
                self._survey(self._node, self._runtime, reading)
            await self._measure(reading)
            await asyncio.sleep(started + _ROUND - time.monotonic())

    def _survey(self, node: Node, runtime: Runtime, reading: Reading) -> None:
        """Decides what the node offers. Some problems close it; the others are only reported."""
        closing = [*checks.versions(node.status.node_info), *checks.cdi(runtime, self._places.cdi)]
        plugins = checks.other_plugins(self._places)
        try:
            entries = self._keeper.checkpoint.entries()
        except (VcudaError, OSError) as error:
            entries = []
            closing.append(problem("kubelet", error))
        closing += checks.rivals(node, plugins, self._pods.items.values(), entries)
        if not reading.cards:
            closing += reading.problems

        cards = reading.cards
        self._keeper.setup = reading.setup
        self._keeper.cards = {card.uuid: card for card in cards}
        self._keeper.closed = f"{closing[0].cause}; {closing[0].fix}" if closing else None
        offer = Offer(WHOLE * len(cards), sum(card.memory for card in cards) // UNIT, not closing)
        self._plugin.offer(None if checks.GPU_MANAGER in plugins else offer)

        problems = [*closing, *reading.problems, *checks.default_runtime(runtime)]
        if self._plugin.registered or checks.GPU_MANAGER in plugins:
            self._registered = time.monotonic()
        elif time.monotonic() - self._registered > _UNREGISTERED:
            cause = f"the agent cannot register with the kubelet: {self._plugin.refusal}"
            fix = (
                "if the kubelet is up, upgrade the chart with `--set agent.kubeletDir=` "
                "and its root folder"
            )
            problems.append(Problem("kubelet", cause, fix))
        paused = "" if self._plugin.settled else "its agent is not registered with the kubelet"
        inventory = Inventory(
            () if closing else cards, reading.driver, tuple(dict.fromkeys(problems)), paused
        )
        self._publisher.want(inventory, publish.labels(cards, reading.driver))
        self._warden.node(node.metadata, cards, inventory.problems)

    async def _measure(self, reading: Reading) -> None:
        grants, samples = self._keeper.grants, dict(reading.samples)
        self._keeper.tidy()
        now = time.monotonic()
        rows = await asyncio.to_thread(self._meter.round, dict(grants.holders), samples, now)
        self._warden.containers(rows, samples, now)
        stopped = set()
        for token, holder in grants.holders.items():
            pod = self._pods.items.get(holder.pod.uid)
            state = pod.status_of(holder.container).state if pod else None
            if state and state.running is None:
                if refusal := take_refusal(grants.folder(token)):  # crun drops a hook's own output
                    self._warden.say(holder, "GpuHookFailed", f"did not start: {refusal}", now)
                if state.terminated is not None:
                    stopped.add(token)
        shown = [row for row in rows if row.token not in stopped]
        self.snapshot = Snapshot(self._name, reading.cards, samples, shown)


async def _claim(places: Places) -> None:
    """One agent at a time: a force-deleted one may still be running. The lock ends with it."""
    places.state.mkdir(parents=True, exist_ok=True)
    lock = os.open(places.state / "agent.lock", os.O_RDWR | os.O_CREAT, 0o600)
    for attempt in itertools.count():
        with suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        if not attempt:
            log.warning("waiting for the other agent that uses %s to stop", places.state)
        await asyncio.sleep(0.2)
    keep_in_memory(places)


async def serve(name: str, places: Places, listen: str, kubeconfig: str | None) -> None:
    async with connect(kubeconfig) as api, asyncio.TaskGroup() as tasks:
        try:
            await _claim(places)
        except OSError as error:
            raise VcudaError(
                f"cannot use {places.state}: {error.strerror}; run as root, or set --state-dir"
            ) from None
        agent = Agent(api, name, places, tasks)
        app = status_app(agent.not_ready)
        serve_metrics(app, lambda: agent.snapshot)
        async with listening(app, listen):
            try:
                await asyncio.Event().wait()
            finally:
                await agent.leave()
