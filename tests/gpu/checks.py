"""Each check returns whether it passed, and the figures that say so."""

import importlib.util
import shutil
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from hook.agent import excess
from tests.gpu.machine import CAP, Absent, Failure

UNIT = 256 << 20
MS = 1_000_000


def mib(size):
    return f"{size >> 20} MiB"


def require(module, optional=False):
    if not importlib.util.find_spec(module):
        raise (Absent if optional else Failure)(f"{module} is not installed")


def cap(machine, workload, module=None, allocator=None, usable=0.75):
    """A framework loads code and workspaces that count, so less is left for its arrays."""
    if module:
        require(module, optional=module != "torch")
    idle = peak = machine.idle_memory()
    env = {"PYTORCH_CUDA_ALLOC_CONF": allocator} if allocator else {}
    program = machine.workload(workload, 100, env)
    pool = ThreadPoolExecutor(1)
    answer = pool.submit(program.answer)
    pool.shutdown(wait=False)
    while not answer.done():
        peak = max(peak, machine.used())
        time.sleep(0.005)
    peak, said = max(peak, machine.used()) - idle, answer.result()
    if "absent" in said:
        raise Absent(said["absent"])
    detail = f"{mib(said['held'])} allocated; the card held at most {mib(peak)} of {mib(CAP)}"
    if not said["refused"]:
        return False, f"{detail}; no out-of-memory error came {said['error']}"
    if said["total"] not in (CAP, None):
        return False, f"{detail}; the total is reported as {mib(said['total'])}"
    # Frameworks load code lazily, and only such memory may pass the cap.
    return said["held"] >= usable * CAP and peak <= CAP + (UNIT if module else 0), detail


def smi(machine):
    if not shutil.which("nvidia-smi"):
        raise Failure("nvidia-smi is not on the PATH")

    def output(*arguments):
        program = machine.start(["nvidia-smi", *arguments, "-i", machine.uuid], 100)
        text = program.process.stdout.read()
        if program.process.wait():
            raise Failure(f"nvidia-smi {' '.join(arguments)} failed: {text.strip()[:200]}")
        return text

    machine.workload("spinner").answer()
    figures = output("--query-gpu=memory.total,memory.used", "--format=csv,noheader,nounits")
    table, monitor = output(), output("pmon", "-c", "1")
    lists = {"the table": table, "pmon": monitor}
    seen = [name for name in lists if any(f" {pid} " in lists[name] for pid in machine.pids())]
    passed = (
        figures.strip() == f"{CAP >> 20}, 0" and f"{CAP >> 20}MiB" in table and "pid" in monitor
    )
    return passed, f"total, used: {figures.strip()}; a neighbour is in: {', '.join(seen) or 'none'}"


def spinner(machine, core=None):
    program = machine.workload("spinner", core)
    program.answer()
    return program


def ceiling(machine):
    program = spinner(machine, 30)
    shares = {}
    for span in (MS // 50, MS, 20 * MS):
        program.ask(f"run {span} {machine.seconds / 6}")
        shares[span] = program.ask(f"run {span} {machine.seconds}")["share"]
    # Between kernels as short as these, a real card idles for a part of their length.
    flat_out = spinner(machine).ask(f"run {MS // 50} {machine.seconds / 3}")["share"]
    shares[MS // 50] *= 100 / flat_out
    detail = ", ".join(f"{share:.1f}% at {span / MS:g} ms" for span, share in shares.items())
    return all(27 <= share <= 33 for share in shares.values()), f"a ceiling of 30 gives {detail}"


def trainers(machine, *cores):
    require("torch")
    programs = [machine.workload("torch_training", core) for core in cores]
    for program in programs:
        program.answer()
    return programs


def torch_ceiling(machine):
    limited, bare = trainers(machine, 30, None)
    parts = {}
    for mode in ("eager", "graph"):
        limited.ask(f"{mode} 1")
        rate = limited.ask(f"{mode} {machine.seconds}")["rate"]
        parts[mode] = 100 * rate / bare.ask(f"{mode} {machine.seconds / 3}")["rate"]
    detail = ", ".join(f"{part:.1f}% ({mode})" for mode, part in parts.items())
    return all(25 <= part <= 35 for part in parts.values()), f"of the unlimited steps: {detail}"


def slowdown(pair, request, figure):
    """The two take turns, and swap places, so that a drifting clock rate favours neither."""
    ratios = []
    for turn in range(17):
        rates = {
            program: program.ask(request)[figure] for program in pair[:: 1 if turn % 2 else -1]
        }
        ratios.append(rates[pair[0]] / rates[pair[1]])
    lost = 100 * (1 - statistics.median(ratios[1:]))
    return lost < 0.5, f"{lost:.2f}% slower under a ceiling of 100"


def launch_slowdown(machine):
    pair = spinner(machine, 100), spinner(machine)
    return slowdown(pair, f"run {MS // 10} {machine.seconds / 12}", "share")


def torch_slowdown(machine):
    return slowdown(trainers(machine, 100, None), f"eager {machine.seconds / 8}", "rate")


def contend(machine, requests, figure):
    """Each program's figure while the agent's sharing runs once a second, as on a node."""
    settling, measuring = round(machine.seconds / 2) + 2, round(machine.seconds) + 1
    for program, request in requests.items():
        program.tell(f"{request} {settling}\n{request} {measuring}")
    machine.shares()
    for _ in range(settling + measuring):
        time.sleep(1)
        machine.divide(requests)
    return [(program.answer(), program.answer())[1][figure] for program in requests]


def split(low, high):
    """Switching between processes takes some of the card's time, so the split is judged."""
    part = 100 * low / (low + high)
    detail = f"30 and 70 get {low:.1f}% and {high:.1f}%, a split of {part:.1f} to {100 - part:.1f}"
    return abs(part - 30) <= 3 and low + high >= 85, detail


def tenants(machine):
    return split(*contend(machine, {spinner(machine, c): f"run {MS}" for c in (30, 70)}, "share"))


def torch_tenants(machine):
    bare, *pair = trainers(machine, None, 30, 70)
    whole = bare.ask(f"eager {machine.seconds / 3}")["rate"]
    rates = contend(machine, dict.fromkeys(pair, "eager"), "rate")
    return split(*(100 * rate / whole for rate in rates))


def small_tenants(machine):
    """The card has room, so a boost that is too large would show."""
    requests = {spinner(machine, 30): f"run {span}" for span in (MS // 5, 10 * MS)}
    shares = contend(machine, requests, "share")
    detail = f"30 and 30 get {shares[0]:.1f}% at 0.2 ms and {shares[1]:.1f}% at 10 ms"
    return all(27 <= share <= 33 for share in shares), detail


def event_bias(machine):
    """The limiter takes events to include a rival's turns, and so at most to double."""
    timer, rival = spinner(machine), spinner(machine)
    alone = timer.ask(f"events {10 * MS}")["ratio"]
    rival.tell(f"run {10 * MS} 60")
    shared = timer.ask(f"events {10 * MS}")["ratio"]
    detail = f"events read {alone:.2f} times a kernel's length alone, {shared:.2f} beside a rival"
    return 0.95 <= alone <= 1.05 and 0.95 <= shared <= 2.3, detail


def attribution(machine):
    """The agent relies on the sum of NVML's figures, and on each as a bound from below."""
    programs = {}
    machine.idle_memory()
    for duty in 0.2, 0.5:
        before, program = machine.pids(), spinner(machine)
        programs[program] = duty, min(machine.pids() - before, default=None)
    for program, (duty, _) in programs.items():
        program.tell(f"run {MS} {2 * machine.seconds} {duty}")
    time.sleep(0.5)
    machine.shares()
    pairs = [(program.answer()["share"], pid) for program, (_, pid) in programs.items()]
    seen = machine.shares()
    total = sum(seen.get(pid, 0) for _, pid in pairs)
    passed = abs(total - sum(true for true, _ in pairs)) <= 8 and all(
        excess.least_time(seen.get(pid, 0), total) <= true + 15 for true, pid in pairs
    )
    detail = ", ".join(f"{seen.get(pid, 0):.0f}% for a true {true:.1f}%" for true, pid in pairs)
    return passed, f"NVML reports {detail}"


def address_swap(machine):
    said = machine.workload("lookups", 100).answer()
    detail = f"{said['asked']} entry points; not swapped: {', '.join(said['missed']) or 'none'}"
    return said["asked"] > 50 and not said["missed"], detail


def runtime_integrity(machine):
    require("torch")
    said = machine.workload("cuda_runtime", 100).answer()
    detail = f"CUDA runtime {said['version']} starts, and reports {mib(said['total'])}"
    return (said["total"], said["sum"]) == (CAP, 1000), detail


torch_cap = partial(cap, workload="torch_tensors", module="torch")

CHECKS = {
    "address-swap": address_swap,
    "runtime-integrity": runtime_integrity,
    "cap-driver": partial(cap, workload="driver_mixture", usable=0.85),
    "cap-torch": torch_cap,
    "cap-torch-expandable": partial(torch_cap, allocator="expandable_segments:True"),
    "cap-torch-async": partial(torch_cap, allocator="backend:cudaMallocAsync"),
    "cap-torch-graphs": partial(torch_cap, workload="torch_graph_tensors"),
    # By default JAX takes three quarters of the reported total, and no more.
    "cap-jax": partial(cap, workload="jax_arrays", module="jax", usable=0.65),
    "cap-cupy": partial(cap, workload="cupy_arrays", module="cupy"),
    "nvidia-smi": smi,
    "ceiling": ceiling,
    "ceiling-torch": torch_ceiling,
    "two-tenants": tenants,
    "two-tenants-torch": torch_tenants,
    "small-tenants": small_tenants,
    "slowdown": launch_slowdown,
    "slowdown-torch": torch_slowdown,
    "event-bias": event_bias,
    "nvml-attribution": attribution,
}
