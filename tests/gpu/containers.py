"""The same programs in containers, set up by the agent's own code, its CDI spec and the OCI hook.

This stands in for the kubelet and containerd. The image is this machine's root under an overlay,
and every mount lies in a namespace of this process.
"""

import json
import os
import secrets
import subprocess
import sys
import time
from pathlib import Path

from deploy.local import linux
from hook.agent.grants import Grants, Holder, keep_in_memory
from hook.agent.hardware import Hardware
from hook.agent.meter import Meter
from hook.agent.places import Places
from tests.gpu.machine import CAP, ROOT, Failure, Machine, Program
from vcuda.assignment import Slot
from vcuda.grant import Grant
from vcuda.names import DRIVER_PATH
from vcuda.objects import Metadata


class Containers(Machine):
    def __init__(self, scratch, index, seconds, runtime, driver_root, host=Path("/"), mounts=()):
        super().__init__(scratch, index, seconds)
        self._runtime = [runtime, f"--root={scratch}/own/runtime"]
        self._mounts = list(mounts)
        linux.unshare(linux.NEW_MOUNTS)
        linux.mount("", "/", flags=linux.PRIVATE | linux.RECURSIVE)
        self._own = own = scratch / "own"
        own.mkdir()
        linux.mount("tmpfs", own, "tmpfs", options="mode=755")
        self._places = Places(own / "host", own, own / "cdi", own / "state", driver_root)
        for folder in self._places.host, self._places.cdi, self._places.state:
            folder.mkdir()
        linux.mount(host, self._places.host, flags=linux.BIND | linux.RECURSIVE)
        linux.mount("tmpfs", self._places.host / "dev", "tmpfs")  # the agent makes nodes there
        keep_in_memory(self._places)
        self._hardware, self._grants = Hardware(self._places), Grants(self._places)
        self._meter = Meter(self._grants.folder)
        reading = self._hardware.read(time.monotonic())
        if faults := [p.cause for p in reading.problems] + [
            c.fault for c in reading.cards if c.fault
        ]:
            self.close()
            raise Failure(f"the agent finds that {faults[0]}")
        self._setup = reading.setup
        self.description += f", in containers of {Path(runtime).name}"

    def start(self, command, core=None, env=()):
        token, name = secrets.token_hex(16), secrets.token_hex(32)
        grant = Grant((Slot(self.uuid, core or 100, CAP),), core or 100, limited=bool(core))
        holder = Holder(Metadata(name), "app", grant, {}, container_id=name)
        self._grants.give(token, holder, self._setup.stage, self._setup.nodes([self.uuid]), True)
        spec = json.loads((self._places.cdi / f"vcuda-{token}.json").read_text())
        bundle = self._own / name
        for part in "rootfs", "upper", "work", "volume":
            (bundle / part).mkdir(parents=True)
        layers = f"lowerdir=/,upperdir={bundle}/upper,workdir={bundle}/work"
        linux.mount("overlay", bundle / "rootfs", "overlay", options=layers)
        config = self._config(bundle, command, dict(env), spec["devices"][0]["containerEdits"])
        (bundle / "config.json").write_text(json.dumps(config))
        run = [*self._runtime, "run", f"--bundle={bundle}", name]
        self.programs.append(Program(run, os.environ, self._grants.folder(token), grant))
        return self.programs[-1]

    def _config(self, bundle, command, env, edits):
        """No variable leads to the driver or the limiter: the hook has to."""
        env = {"PATH": os.defpath, "HOME": "/tmp", **env}
        code = {str(ROOT), sys.prefix, sys.base_prefix} - {"/usr"}  # may be mounts of their own
        binds = {**{path: path for path in sorted(code)}, DRIVER_PATH: str(bundle / "volume")}
        kernel = {"/proc": "proc", "/sys": "sysfs", "/dev": "tmpfs", "/dev/shm": "tmpfs"}
        (hook,), nodes = edits["hooks"], edits["deviceNodes"]
        allowed = [
            {
                "allow": True,
                "access": "rwm",
                **{key: node[key] for key in ("type", "major", "minor")},
            }
            for node in nodes
        ]
        return {
            "ociVersion": "1.1.0",
            "root": {"path": "rootfs"},
            "process": {
                "args": command,
                "cwd": str(ROOT),
                "env": [f"{name}={value}" for name, value in env.items()],
                "user": {"uid": 0, "gid": 0},
                "noNewPrivileges": True,
            },
            "mounts": [
                *({"destination": to, "type": kind, "source": kind} for to, kind in kernel.items()),
                *(
                    {"destination": to, "source": source, "options": ["rbind", "ro"]}
                    for to, source in binds.items()
                ),
                *self._mounts,
            ],
            "hooks": {hook.pop("hookName"): [hook]},
            "linux": {
                "namespaces": [{"type": kind} for kind in ("mount", "pid", "ipc", "network")],
                "devices": nodes,
                "resources": {"devices": [{"allow": False, "access": "rwm"}, *allowed]},
            },
        }

    def divide(self, _programs):
        now = time.monotonic()
        samples = dict(self._hardware.read(now).samples)
        self._meter.round(self._grants.holders, samples, now)

    def stop_all(self):
        for token, holder in list(self._grants.holders.items()):
            subprocess.run([*self._runtime, "delete", "--force", holder.container_id])
            self._grants.remove(token)
        super().stop_all()

    def close(self):
        self._hardware.unload()
        linux.unmount(self._own)
