"""Checks the limiter on a real card, in under 8 minutes: python3 -m tests.gpu [CHECK...].

It needs PyTorch and an idle card, but no network, no root, no namespaces and no other package.
Only --runtime, which runs the programs in containers, needs root and vcuda's own dependencies.
"""

import argparse
import signal
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

from tests.gpu.checks import CHECKS
from tests.gpu.machine import Absent, Failure, Machine

DEADLINE = 460  # seconds


def out_of_time(*_):
    raise Failure("out of time")


def main():
    parser = argparse.ArgumentParser(prog="python3 -m tests.gpu", description=__doc__)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=", ".join(CHECKS))
    parser.add_argument("--gpu", type=int, default=0, help="the card's index in nvidia-smi")
    parser.add_argument("--seconds", type=float, default=6, help="the length of a measurement")
    parser.add_argument("--runtime", help="the path of runc or crun")
    parser.add_argument("--driver-root", default="", help="as for the agent, with --runtime")
    options = parser.parse_args()
    if unknown := set(options.checks) - CHECKS.keys():
        parser.error(f"no check is called {min(unknown)!r}; there are: {', '.join(CHECKS)}")
    signal.signal(signal.SIGALRM, out_of_time)
    end, failed = time.monotonic() + DEADLINE, []
    with tempfile.TemporaryDirectory(prefix="vcuda-gpu-") as scratch, ExitStack() as stack:
        try:
            machine = stack.enter_context(closing(chosen(Path(scratch), options)))
        except Failure as error:
            return f"test-gpu: {error}"
        print(machine.description, flush=True)
        for name in options.checks or CHECKS:
            verdict, detail = attempt(CHECKS[name], machine, end - time.monotonic())
            print(f"{verdict:6} {name:22} {detail}", flush=True)
            failed += [name] * (verdict == "FAILED")
    return f"test-gpu: failed: {', '.join(failed)}" if failed else None


def chosen(scratch, options):
    if not options.runtime:
        return Machine(scratch, options.gpu, options.seconds)
    from tests.gpu.containers import Containers

    return Containers(scratch, options.gpu, options.seconds, options.runtime, options.driver_root)


def attempt(check, machine, seconds_left):
    if seconds_left < 1:
        return "FAILED", "the run is out of time"
    signal.alarm(min(int(seconds_left), 120))
    try:
        passed, detail = check(machine)
        return "ok" if passed else "FAILED", detail
    except Absent as error:
        return "absent", error
    except Failure as error:
        return "FAILED", error
    finally:
        signal.alarm(0)
        machine.stop_all()


sys.exit(main())
