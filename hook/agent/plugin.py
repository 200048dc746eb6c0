"""The device plugin: counts the two resources for the kubelet, and names a CDI device for each
container. It decides nothing; `prestart` does, once the kubelet has recorded whose the name is."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import grpc

from hook.agent.checkpoint import CDI_KIND
from hook.agent.messages import decode, encode
from hook.agent.sockets import answers, unix_channel
from vcuda import names
from vcuda.errors import VcudaError

log = logging.getLogger(__name__)

SOCKETS = {names.CORE: "vcuda-core.sock", names.MEMORY: "vcuda-memory.sock"}
KUBELET_SOCKET = "kubelet.sock"
# A restarted kubelet fails some pods unless the plugin is back before it admits them again.
_EAGER = 0.02
_CALM = 1.0
_SETTLE = 0.5  # for a node status from before the registration, with no devices, to land


class Offer(NamedTuple):
    """IDs are bare numbers that belong to no card, so one card's fault fails no admission."""

    core: int = 0
    memory: int = 0
    healthy: bool = False

    def devices(self, resource: str) -> bytes:
        health = "Healthy" if self.healthy else "Unhealthy"
        count = self.core if resource == names.CORE else self.memory
        return encode("Devices", devices=[{"id": str(n), "health": health} for n in range(count)])


class Plugin:
    def __init__(
        self,
        folder: Path,
        allocated: asyncio.Event,
        prestart: Callable[[list[str]], Awaitable[None]],
    ) -> None:
        self._folder = folder
        self._allocated = allocated
        self._prestart = prestart
        self._offer: Offer | None = None
        self._changed = asyncio.Event()
        self._dropped = asyncio.Event()
        self._listened: dict[str, float] = {}  # since when, by resource
        self.refusal = ""  # why the last registration failed

    @property
    def registered(self) -> bool:
        return len(self._listened) == len(SOCKETS)

    @property
    def settled(self) -> bool:
        return self.registered and time.monotonic() > max(self._listened.values()) + _SETTLE

    def offer(self, offer: Offer | None) -> None:
        """None keeps silent, for a node where gpu-manager serves the same two resources.

        The kubelet would take our list for gpu-manager's, and our hanging up for its end too.
        """
        if offer != self._offer:
            if self._offer is None:
                self._dropped.set()
            self._offer = offer
            self._changed.set()
            self._changed = asyncio.Event()

    def _handler(self, resource: str, dropped: asyncio.Event) -> Any:
        core = resource == names.CORE

        async def options(*_: object) -> bytes:
            return encode("Options", pre_start_required=core)

        async def list_and_watch(*_: object) -> AsyncIterator[bytes]:
            self._listened[resource] = time.monotonic()
            try:
                while True:
                    changed = self._changed
                    if self._offer is not None:
                        yield self._offer.devices(resource)
                    await changed.wait()
            finally:
                dropped.set()

        async def allocate(request: bytes, _: object) -> bytes:
            replies = [
                {"cdi_devices": [{"name": f"{CDI_KIND}={secrets.token_hex(16)}"}] if core else []}
                for _ in decode("AllocateRequest", request).containers
            ]
            self._allocated.set()
            return encode("AllocateResponse", containers=replies)

        async def prestart(request: bytes, context: Any) -> bytes:
            try:
                await self._prestart(decode("Ids", request).ids)
            except (VcudaError, OSError) as error:
                log.warning("a container may not start: %s", error)
                await context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"vcuda: {error}")
            return b""

        unary = grpc.unary_unary_rpc_method_handler
        methods = {
            "GetDevicePluginOptions": unary(options),
            "ListAndWatch": grpc.unary_stream_rpc_method_handler(list_and_watch),
            "Allocate": unary(allocate),
            "PreStartContainer": unary(prestart),
        }
        return grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", methods)

    async def _register(self, resource: str) -> None:
        request = encode(
            "Registration",
            version="v1beta1",
            endpoint=SOCKETS[resource],
            resource_name=resource,
            options={"pre_start_required": resource == names.CORE},
        )
        async with unix_channel(self._folder / KUBELET_SOCKET) as channel:
            await channel.unary_unary("/v1beta1.Registration/Register")(request, timeout=10)

    async def _serve_once(self) -> None:
        """Serves one kubelet, until it hangs up or removes the sockets."""
        self._dropped = dropped = asyncio.Event()
        sockets = [self._folder / name for name in SOCKETS.values()]
        servers = []
        try:
            for resource, path in zip(SOCKETS, sockets, strict=True):
                server = grpc.aio.server(handlers=[self._handler(resource, dropped)])
                server.add_insecure_port(f"unix:{path}")
                await server.start()
                servers.append(server)
            await asyncio.gather(*map(self._register, SOCKETS))
            self.refusal = ""
            log.info("registered with the kubelet")
            while not dropped.is_set() and all(map(Path.exists, sockets)):
                with suppress(TimeoutError):
                    async with asyncio.timeout(_CALM):  # wait_for can swallow a cancellation
                        await dropped.wait()
        finally:
            for server in servers:
                await server.stop(None)
            self._listened.clear()

    async def serve(self) -> None:
        while True:
            await asyncio.sleep(_EAGER)
            if self._offer is None:
                continue
            if not answers(self._folder / KUBELET_SOCKET):
                self.refusal = f"nothing listens on {self._folder / KUBELET_SOCKET}"
                continue
            try:
                await self._serve_once()
            except (grpc.RpcError, RuntimeError) as error:  # the second is a failure to listen
                self.refusal = error.details() if isinstance(error, grpc.RpcError) else str(error)
                log.warning("registering with the kubelet: %s", self.refusal)
                await asyncio.sleep(_CALM)
