"""The C under the address, undefined-behaviour and thread sanitizers, and under bad timing."""

import random
import re
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deploy.local.simulator import Simulator
from tests.hook.limiter.rig import CAP, HERE, SOURCE, gcc, linked
from vcuda.assignment import Slot
from vcuda.grant import Grant
from vcuda.units import MIB

MEMORY = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")
THREADS = ("-fsanitize=thread",)
# The simulator keeps its objects to the end.
OPTIONS = {"ASAN_OPTIONS": "detect_leaks=0", "TSAN_OPTIONS": "halt_on_error=1"}
CODE = 32 * MIB  # the modules of stress.c, which may pass the cap


def built(folder, *flags):
    script = f"-Wl,--version-script={SOURCE / 'exports.map'}"
    flags = "-shared", "-fPIC", "-fvisibility=hidden", script, *flags
    return gcc(folder / "libvcuda.so", *flags, *SOURCE.glob("*.c"), "-ldl")


@pytest.fixture(scope="module", params=[MEMORY, THREADS], ids=["address, undefined", "thread"])
def sanitized(request, tmp_path_factory):
    flags = *request.param, "-O1", "-g1", "-foptimize-sibling-calls"
    return built(tmp_path_factory.mktemp("sanitized"), *flags), request.param


def stress(tmp_path, container, flags, steps=1500):
    """Returns the refusals, and by how much the last charge exceeds what the card holds."""
    program = gcc(tmp_path / "stress", HERE / "stress.c", *flags, *linked(container.sim))
    # The thread sanitizer needs its address space as it expects it.
    command = ["setarch", "--addr-no-randomize", program, str(steps)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, env=container.env | OPTIONS, text=True, **pipes) as process:
        said, held = process.stdout.readline(), container.sim.truth().cards[0].used
        errors = process.communicate()[1]
    assert process.returncode == 0, errors
    left, refusals = map(int, said.split())
    return refusals, CAP - left - held


def test_every_path_at_once_is_clean_and_stays_within_the_cap(tmp_path, sim, contain, sanitized):
    library, flags = sanitized
    refusals, drift = stress(tmp_path, contain(core=50, cards=(0, 1), library=library), flags)
    assert refusals > 100
    assert drift == 0
    assert 0.85 * CAP < sim.truth().cards[0].peak <= CAP + CODE


@pytest.fixture(scope="module")
def jittery(tmp_path_factory):
    untouched = "-finstrument-functions-exclude-file-list=lookup.c,order.c,limiter.h"
    flags = "-finstrument-functions", untouched, HERE / "jitter.c"
    return built(tmp_path_factory.mktemp("jittery"), *flags)


@pytest.mark.parametrize("other", ["array", "plain", "virtual"])
def test_threads_that_free_at_once_leave_no_charge_on_an_idle_process(contain, jittery, other):
    """An idle process never corrects its charge, which would keep the memory from its siblings."""
    container = contain(library=jittery)
    process = container.start()
    alone, charges = container.usage().memory, set()
    for _ in range(300):
        process(f"at_once(array(64 * MIB), {other}(64 * MIB), array(64 * MIB))")
        charges.add(container.usage().memory)
    assert charges == {alone}


def test_the_cap_holds_wherever_threads_are_paused(tmp_path, contain, jittery):
    sims = [Simulator.create(tmp_path / f"driver-{number}") for number in range(16)]
    containers = [contain(sim, core=50, cards=(0, 1), library=jittery) for sim in sims]
    with ThreadPoolExecutor(8) as pool:
        runs = list(pool.map(lambda one: stress(one.sim.root, one, ()), containers))
    assert {drift for _, drift in runs} == {0}
    assert 0.85 * CAP < max(sim.truth().cards[0].peak for sim in sims) <= CAP + CODE


def test_a_usage_file_full_of_noise_crashes_nothing(tmp_path, contain, sanitized):
    library, flags = sanitized
    container = contain(core=50, library=library)
    with open(container.path / "usage", "r+b") as usage:
        size = usage.seek(0, 2)
        usage.seek(8)
        usage.write(random.Random(0).randbytes(size - 8))
    stress(tmp_path, container, flags, steps=100)  # which asserts a clean exit


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    sources = HERE / "reader.c", SOURCE / "grant.c"
    program = gcc(tmp_path_factory.mktemp("reader") / "reader", *MEMORY, *sources)
    with subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as reader:

        def ask(text):
            reader.stdin.write(struct.pack("I", len(text)) + text)
            reader.stdin.flush()
            share, boost, *grant = reader.stdout.readline().decode().split()
            return (int(share), int(boost)), grant

        yield ask


slots = st.builds(
    Slot,
    st.text("GPU-0aZ9", min_size=1, max_size=80),
    st.integers(1, 100),
    st.integers(0, 1 << 50),
)
grants = st.builds(Grant, st.lists(slots, min_size=1, max_size=64).map(tuple), st.integers(1, 100))
NUMBER = rb"[0-9]{1,18}"
CARD = rb"card ([A-Za-z0-9-]{1,80}) (%b) (%b)\n" % (NUMBER, NUMBER)


@st.composite
def damaged(draw, texts):
    text = draw(texts).encode()
    start = draw(st.integers(0, len(text)))
    patch = draw(st.binary(max_size=4) | st.text("0919 -\nx", max_size=90).map(str.encode))
    return text[:start] + patch.replace(b"\0", b"") + text[start + draw(st.integers(0, 9)) :]


@given(grants)
def test_c_reads_every_grant_that_python_writes(read, grant):
    cards = [word for slot in grant.cards for word in (slot.uuid, str(slot.memory))]
    assert read(grant.encode().encode())[1] == [str(grant.ceiling), *cards]


@settings(max_examples=500)
@given(damaged(grants.map(Grant.encode)))
def test_a_damaged_grant_is_accepted_only_if_it_is_still_a_grant(read, text):
    whole = re.fullmatch(rb"vcuda-grant 1\nceiling (%b)\n(?:%b){1,64}" % (NUMBER, CARD), text)
    valid = whole and 1 <= int(whole[1]) <= 100
    for _, core, memory in re.findall(CARD, text):
        valid = valid and 1 <= int(core) <= 100 and int(memory) <= 1 << 50
    assert bool(read(text)[1]) == bool(valid)


def test_a_grant_of_too_many_cards_is_refused(read):
    assert read(Grant((Slot("a", 1, 1),) * 65, 1).encode().encode())[1] == []


RATES = "vcuda-rates 1\nexpires {}\ncard GPU-1 1 1\ncard GPU-0 300 1500\n"


@pytest.mark.parametrize(
    ("expires", "rate"), [(2000, (300, 1500)), (999, (1000, 1000)), (10**15, (1000, 1000))]
)
def test_only_current_rates_count(read, expires, rate):
    assert read(RATES.format(expires).encode())[0] == rate


@settings(max_examples=300)
@given(damaged(st.just(RATES.format(2000))))
def test_damaged_rates_never_stop_a_container(read, text):
    share, boost = read(text)[0]
    assert 1 <= share <= 1000
    assert 1 <= boost <= 100_000
