"""The quick parts of `make test-gpu`, on the simulator."""

import os
import subprocess
import sys

from tests.simulator.rig import ROOT


def checks(sim, *arguments):
    # With -S, no installed package can be imported.
    command = [sys.executable, "-S", "-m", "tests.gpu", "--seconds=0.2", *arguments]
    env = sim.env() | {"PATH": f"{sim.smi.parent}:{os.environ['PATH']}"}
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)


def test_the_checks_need_only_python_and_a_missing_pytorch_fails(sim):
    done = checks(sim, "address-swap", "cap-driver", "nvidia-smi", "cap-jax", "cap-torch")
    verdicts = [line.split()[0] for line in done.stdout.splitlines()[1:]]
    assert verdicts == ["ok", "ok", "ok", "absent", "FAILED"], done.stdout + done.stderr
    assert (done.returncode, done.stderr) == (1, "test-gpu: failed: cap-torch\n")


def test_with_no_card_it_says_so_and_fails(sim):
    sim.unload()
    done = checks(sim)
    assert done.returncode == 1
    assert done.stderr.startswith("test-gpu: this machine has no NVIDIA card 0")


IN_CONTAINERS = """
import sys
from contextlib import closing
from pathlib import Path
from deploy.local.programs import program
from deploy.local.simulator import Simulator
from tests.gpu.checks import CHECKS
from tests.gpu.containers import Containers

sim, scratch = Simulator(sys.argv[1]), Path(sys.argv[2])
(sim.root / "dev").mkdir(exist_ok=True)
with closing(Containers(scratch, 0, 0.2, program("runc"), "", sim.root, [sim.mount()])) as machine:
    for name in sys.argv[3:]:
        try:
            print(*CHECKS[name](machine))
        finally:
            machine.stop_all()
"""


def test_the_checks_also_run_in_containers(sim, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("containers")
    command = [sys.executable, "-c", IN_CONTAINERS, sim.state, scratch, "cap-driver", "nvidia-smi"]
    env = sim.env() | {"PATH": f"{sim.smi.parent}:{os.environ['PATH']}"}
    done = subprocess.run(command, cwd=ROOT, env=os.environ | env, capture_output=True, text=True)
    verdicts = [line.split()[0] for line in done.stdout.splitlines()]
    assert verdicts == ["True", "True"], done.stdout + done.stderr
