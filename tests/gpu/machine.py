"""The card as NVML shows it from outside the limiter, and programs run with and without limits."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from ctypes import CDLL, Structure, byref, c_uint, c_uint64, c_void_p, create_string_buffer
from dataclasses import dataclass
from pathlib import Path

from hook.agent import sharing
from hook.limiter import folder

ROOT = Path(__file__).parents[2]
CAP = 4 << 30
_NOT_FOUND = 6


class Failure(Exception):
    pass


class Absent(Exception):
    """An optional framework is not installed."""


@dataclass(frozen=True)
class Grant:
    """What hook.limiter.folder needs of vcuda.grant.Grant, which takes msgspec to import."""

    uuid: str
    core: int

    @property
    def cards(self):
        return [self]

    def encode(self):
        return f"vcuda-grant 1\nceiling {self.core}\ncard {self.uuid} {self.core} {CAP}\n"


class _Process(Structure):
    _fields_ = (("pid", c_uint), ("memory", c_uint64), ("instances", c_uint * 2))


class _Sample(Structure):
    _fields_ = (("pid", c_uint), ("stamp", c_uint64), ("sm", c_uint), ("others", c_uint * 3))


class Program:
    """A program that answers in lines of JSON."""

    def __init__(self, command, env, home, grant):
        self.home, self.grant = home, grant
        self.errors = home / "errors"
        with self.errors.open("w") as errors:
            self.process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                bufsize=1,
            )

    def tell(self, line):
        print(line, file=self.process.stdin)

    def answer(self):
        for line in self.process.stdout:
            if line.startswith("{"):
                return json.loads(line)
        last = self.errors.read_text().strip().splitlines()[-3:]
        raise Failure(f"the program ended with status {self.process.wait()}: {' | '.join(last)}")

    def ask(self, line):
        self.tell(line)
        return self.answer()


class Machine:
    def __init__(self, scratch, index, seconds):
        self.scratch, self.seconds, self.programs = scratch, seconds, []
        self.card, self._seen = c_void_p(), 0
        self._shares, self._then = {}, 0
        try:
            self.nvml = CDLL("libnvidia-ml.so.1")
            self._call("Init_v2")
            self._call("DeviceGetHandleByIndex_v2", index, byref(self.card))
        except (OSError, Failure) as error:
            raise Failure(
                f"this machine has no NVIDIA card {index} ({error}); run it on one that has"
            ) from None
        self.uuid = self._text("DeviceGetUUID", self.card)
        model = self._text("DeviceGetName", self.card)
        self.description = f"{model}, driver {self._text('SystemGetDriverVersion')}"
        if self._memory()[1] < 2 * CAP:
            raise Failure(f"{model} has under 8 GiB free; free it, or pick another with --gpu")
        self.library = _compiled(scratch / folder.LIBRARY.name)

    def start(self, command, core=None, env=()):
        """With `core`, the program is held to that ceiling and to CAP."""
        home = Path(tempfile.mkdtemp(dir=self.scratch))
        env = {**os.environ, "CUDA_VISIBLE_DEVICES": self.uuid, **dict(env)}
        grant = core and Grant(self.uuid, core)
        if grant:
            folder.create(home, grant, self.library)
            env["LD_PRELOAD"] = str(home / folder.LIBRARY.name)
        self.programs.append(Program(command, env, home, grant))
        return self.programs[-1]

    def workload(self, name, core=None, env=()):
        return self.start([sys.executable, "-m", "tests.gpu.workloads", name], core, env)

    def divide(self, programs):
        """One round of the agent's sharing."""
        found, now = {}, time.monotonic()
        for program in programs:
            usage = folder.read_usage(program.home, program.grant)[self.uuid]
            found[program] = sharing.Tenant(program.grant.core, program.grant.core, usage)
        total = sum(self.shares().values())
        self._shares, self._then = sharing.share(found, self._shares, now - self._then, total), now
        for program, share in self._shares.items():
            folder.write_rates(program.home, {self.uuid: share.rate})

    def close(self):
        pass

    def stop_all(self):
        self._shares = {}
        while self.programs:
            with self.programs.pop().process as process:
                process.kill()

    def used(self):
        return self._memory()[2]

    def idle_memory(self):
        """The driver takes a moment to free what an ended program held."""
        before = None
        while before != (before := self.used()):
            time.sleep(self.seconds / 20)
        return before

    def pids(self):
        count, processes = c_uint(1024), (_Process * 1024)()
        self._call("DeviceGetComputeRunningProcesses_v2", self.card, byref(count), processes)
        return {process.pid for process in processes[: count.value]}

    def shares(self):
        """Each host PID's mean percent of the card since the last call."""
        count, samples = c_uint(4096), (_Sample * 4096)()
        arguments = self.card, samples, byref(count), c_uint64(self._seen)
        if self._call("DeviceGetProcessUtilization", *arguments, allow=_NOT_FOUND):
            return {}
        self._seen = max(sample.stamp for sample in samples)
        return {sample.pid: sample.sm for sample in samples[: count.value]}

    def _memory(self):
        figures = (c_uint64 * 3)()
        self._call("DeviceGetMemoryInfo", self.card, figures)
        return figures

    def _text(self, name, *arguments):
        text = create_string_buffer(96)
        self._call(name, *arguments, text, len(text))
        return text.value.decode()

    def _call(self, name, *arguments, allow=0):
        if (result := self.nvml[f"nvml{name}"](*arguments)) not in (0, allow):
            raise Failure(f"nvml{name} returned error {result}")
        return result


def _compiled(output):
    """The library that `make native` built, or failing that one from the machine's compiler."""
    sources = folder.LIBRARY.parent
    inputs = [path for path in sources.iterdir() if path.suffix in (".c", ".h", ".def", ".map")]
    newest = max(path.stat().st_mtime_ns for path in inputs)
    zig = [sys.executable, "-m", "ziglang", "cc"] if importlib.util.find_spec("ziglang") else None
    compiler = next(([name] for name in ("cc", "gcc", "clang") if shutil.which(name)), zig)
    if folder.LIBRARY.exists() and (folder.LIBRARY.stat().st_mtime_ns >= newest or not compiler):
        return folder.LIBRARY
    if not compiler:
        raise Failure("there is no C compiler; run `make native` elsewhere and copy the checkout")
    flags = ["-std=gnu11", "-O2", "-D_GNU_SOURCE", "-shared", "-fPIC", "-fvisibility=hidden"]
    flags += [f"-Wl,--version-script={sources / 'exports.map'}"]
    command = [*compiler, *flags, *sources.glob("*.c"), "-ldl", "-lpthread", "-o", output]
    if subprocess.run(command).returncode:
        raise Failure("the limiter did not compile; see the messages above")
    return output
