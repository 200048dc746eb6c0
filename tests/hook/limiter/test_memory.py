"""The cap, judged by what the simulated card holds at its peak."""

import os
import signal
import time

import pytest

from deploy.local.simulator import Card, Simulator
from tests.hook.limiter.rig import CAP, FILLS, OUT_OF_MEMORY, eventually, slow_driver
from vcuda.units import GIB, MIB, UNIT

CONTEXT = Card().context


def card(sim, index=0):
    return sim.truth().cards[index]


def assert_full(sim, index=0, cap=CAP):
    truth = card(sim, index)
    assert 0.85 * cap <= truth.used <= truth.peak <= cap


def assert_counted(container, process):
    truth = container.sim.truth().memory(container.pids)
    assert container.usage().memory == truth
    assert process("info()") == {"total": CAP, "free": CAP - truth}


@pytest.mark.parametrize("way", FILLS.values(), ids=FILLS)
def test_each_way_fills_the_cap_and_gives_it_all_back(sim, contain, way):
    container = contain()
    process = container.start()
    first = process(f"fill({way})")
    assert_full(sim)
    assert container.usage().refused == 1
    assert_counted(container, process)
    process("free()")
    assert process(f"fill({way})") >= first - 1
    assert_full(sim)
    process("free(), trim()")
    assert card(sim).used <= CONTEXT + 2 * MIB
    assert_counted(container, process)


@pytest.mark.parametrize("stream", ["legacy", "ptsz"])
@pytest.mark.parametrize("lookup", ["dlsym", "proc", "proc_v2"])
def test_the_cap_holds_however_the_calls_are_found(sim, contain, lookup, stream):
    process = contain().start(lookup, stream)
    for way in "plain", "stream_ordered", "pooled", "mapped", "array", "captured", "context":
        process(f"fill({way})")
        assert_full(sim)
        process("free(), trim()")


@pytest.mark.parametrize("idle", ["pooled", "captured"])
@pytest.mark.parametrize("then", ["plain", "virtual", "stream_ordered", "graph_node"])
def test_idle_pools_give_way_to_other_allocations(sim, contain, idle, then):
    process = contain().start()
    process(f"fill({idle}), free()")
    assert card(sim).used > 0.85 * CAP
    assert process(f"fill({then})") * 64 * MIB > 0.85 * CAP
    assert_full(sim)


@pytest.mark.parametrize("way", ["plain, MIB // 2", "pooled, MIB"])
def test_holes_in_a_full_container_are_used_again(sim, contain, way):
    process = contain(memory=GIB // 2).start()
    count = process(f"fill({way})")
    process("free(2)")
    assert process(f"fill({way})") >= count // 2
    assert_full(sim, cap=GIB // 2)


def test_a_graph_that_needs_most_of_the_cap_can_be_replayed(sim, contain):
    process = contain().start()
    process("graphs.update(a=scratch_graph(3 * GIB, times=3), b=scratch_graph(2 * GIB))")
    process("[cu.cuGraphLaunch(graphs[name], 0) for name in 'aaababb']")
    assert process("result(cu.cuGraphLaunch, scratch_graph(4 * GIB), 0)") == OUT_OF_MEMORY
    assert process("result(cu.cuGraphUpload, scratch_graph(4 * GIB), 0)") == OUT_OF_MEMORY
    assert 3 * GIB < card(sim).peak <= CAP


def test_the_count_does_not_drift_over_100_000_allocations(sim, contain):
    container = contain()
    process = container.start()
    assert process("churn(190_000, 1, [plain, stream_ordered, pooled], 50 * MIB)") > 0
    process("trim()")
    assert card(sim).peak <= CAP
    assert container.usage().memory == card(sim).used == CONTEXT


def test_threads_of_several_processes_share_one_cap(sim, contain):
    container = contain()
    processes = [container.start() for _ in range(3)]
    ways = "[plain, managed, stream_ordered, virtual, mapped, array]"
    for process in processes:
        process.send(f"together(*(lambda n=n: churn(800, n, {ways}, GIB) for n in range(4)))")
    assert all(sum(process.answer()) > 0 for process in processes)
    assert 0.85 * CAP < card(sim).peak <= CAP
    for process in processes:
        process("trim(), info()")
    assert container.usage().memory == card(sim).used == 3 * CONTEXT


@pytest.mark.parametrize(("old", "new"), [("managed", "plain"), ("plain", "managed")])
def test_a_page_that_comes_back_as_another_kind_during_a_free_leaves_no_charge(
    sim, contain, old, new
):
    container = contain()
    process = container.start(env=slow_driver(sim))
    process(f"overtaken({old}(1000), lambda: held.append({new}(1000)))")
    process("held.pop()()")
    process("array(4 * MIB)()")  # it is measured, so any doubt that is left becomes a charge
    assert_counted(container, process)


def test_a_free_of_an_unknown_pointer_gets_the_drivers_answer(contain):
    container = contain()
    frees = "[result(cu.cuMemFree_v2, p) for p in (0, 4096)], result(cu.cuMemRelease, 64)"
    assert container.start()(frees) == container.start(env={"LD_PRELOAD": ""})(frees)
    assert container.usage().memory == CONTEXT


@pytest.mark.parametrize("way", ["plain", "pitched", "managed", "stream_ordered", "array"])
def test_an_absurd_size_is_refused(sim, contain, way):
    container = contain()
    assert container.start()(f"take({way}, 2**64 - 1)") == OUT_OF_MEMORY
    assert container.usage().memory == card(sim).used


def test_virtual_memory_needs_no_context_and_host_memory_is_free(sim, contain):
    container = contain(cards=(0, 1))
    process = container.spawn()
    process("cu.cuInit(0), globals().update(card=1)")
    assert process("fill(virtual)") == CAP // (64 * MIB)
    assert (card(sim, 0).used, card(sim, 1).used) == (0, CAP)
    process("start(0), virtual(8 * GIB, where=3)")
    process("make('cuMemAllocFromPoolAsync', 8 * GIB, new_pool(where=3), 0)")
    assert container.usage().memory == CONTEXT


def test_exported_memory_is_charged_while_it_stays_on_the_card(sim, contain):
    container = contain()
    process = container.start()
    handle = process("make('cuMemCreate', 2 * GIB, properties(), 0)")
    descriptor = process(f"make('cuMemExportToShareableHandle', {handle}, 1, 0)")
    again = process(f"make('cuMemImportFromShareableHandle', {descriptor}, 1)")
    process(f"cu.cuMemRelease({handle}), fill(plain)")
    assert_full(sim)
    process(f"cu.cuMemRelease({again}), os.close({descriptor}), fill(plain)")
    assert_full(sim)


def test_a_destroyed_pool_is_charged_until_its_last_allocation_goes(sim, contain):
    process = contain().start()
    process("take(pooled, 2 * GIB), cu.cuMemPoolDestroy(pools.pop(0)), fill(plain)")
    assert_full(sim)
    process("free()")
    assert process("take(plain, 3 * GIB)") == 0


@pytest.mark.parametrize("way", ["module", "library_kernel"])
def test_code_passes_the_cap_by_one_unit_at_most(sim, contain, way):
    container = contain()
    process = container.start()
    assert process(f"take({way}, GIB), fill(plain)")[0] == 0
    assert_full(sim)
    assert process(f"fill({way}, 50 * MIB)") >= 2
    assert CAP < card(sim).peak <= CAP + UNIT
    process("free()")
    assert_counted(container, process)


def test_a_module_that_does_not_fit_is_unloaded(sim, contain):
    container = contain()
    process = container.start()
    assert process("take(module, 5 * GIB)") == OUT_OF_MEMORY
    assert container.usage().memory == card(sim).used == CONTEXT


def test_a_process_that_a_first_launch_takes_far_past_the_cap_runs_no_more(contain):
    process = contain().start()
    kernel = process("function()")
    process(f"launch({kernel}, 0), fill(plain), take(library_kernel, GIB)")
    assert process(f"result(launch, {kernel}, 0)") == OUT_OF_MEMORY
    process("free()")
    assert process(f"result(launch, {kernel}, 0)") == 0


def test_managed_memory_that_has_not_arrived_hides_no_module(sim, contain):
    process = contain().start()
    process("make('cuMemAllocManaged', 2 * GIB, 1), take(module, GIB), fill(plain)")
    process("launch(function(), 0), sync()")
    assert 0.85 * CAP <= card(sim).peak <= CAP + 2 * MIB


@pytest.mark.parametrize(("limit", "fits", "too_much"), [(2, GIB, 5 * GIB), (0, 16384, 500_000)])
def test_heaps_and_stacks_are_paid_for_in_advance(sim, contain, limit, fits, too_much):
    container = contain()
    process = container.start()
    kernel = process("function()")
    assert process(f"result(cu.cuCtxSetLimit, {limit}, {too_much})") == OUT_OF_MEMORY
    process(f"cu.cuCtxSetLimit({limit}, {fits}), fill(plain), launch({kernel}, 0), sync()")
    assert_full(sim)
    process("cu.cuDevicePrimaryCtxReset_v2(0)")
    assert container.usage().memory == card(sim).used == 0


@pytest.mark.parametrize(
    "end",
    ["cu.cuDevicePrimaryCtxRelease_v2(0)", "cu.cuDevicePrimaryCtxReset(0)"],
    ids=["release", "reset"],
)
def test_a_context_takes_its_memory_with_it(sim, contain, end):
    container = contain()
    process = container.start()
    allocate = (
        "[take(way, 100 * MIB + 1) for way in (plain, managed, array)], launch(function(), 9)"
    )
    process(allocate)
    created = process("make('cuCtxCreate_v2', 0, 0)")
    process(allocate)
    process(end)
    assert container.usage().memory == card(sim).used > CONTEXT + 250 * MIB
    process(f"cu.cuCtxDestroy_v2({created})")
    assert container.usage().memory == card(sim).used == 0
    process("start(), launch(function(), 9), fill(plain)")
    assert_full(sim)


def test_a_green_context_is_charged_as_the_primary_one(sim, contain):
    container = contain()
    process = container.spawn()
    process("cu.cuInit(0), graphs.update(r=ctypes.create_string_buffer(1024))")
    process("cu.cuDeviceGetDevResource(0, graphs['r'], 1)")
    green = process(
        "make('cuGreenCtxCreate', make('cuDevResourceGenerateDesc', graphs['r'], 1), 0, 1)"
    )
    process(f"cu.cuCtxSetCurrent(make('cuCtxFromGreenCtx', {green})), fill(plain)")
    assert_full(sim)
    process(f"cu.cuGreenCtxDestroy({green})")
    assert container.usage().memory == card(sim).used


def test_a_context_made_by_a_call_with_no_hook_is_charged_too(sim, contain):
    container = contain()
    process = container.spawn()
    process("graphs.update(find=ctypes.CDLL('libdl.so.2').dlsym), cu.cuInit(0)")
    process("setattr(graphs['find'], 'restype', c_void_p)")
    bare = process("graphs['find'](c_void_p(cu.library._handle), b'cuCtxCreate_v2')")
    process(f"ctypes.CFUNCTYPE(c_int)({bare})(byref(c_void_p()), 0, 0), fill(plain)")
    assert_full(sim)
    assert_counted(container, process)


def test_a_process_cannot_start_in_a_full_container(sim, contain):
    container = contain()
    first, second = container.start(), container.spawn()
    first("fill(plain)")
    assert second("result(start)") == OUT_OF_MEMORY
    assert_full(sim)
    first("free()")
    assert second("result(start)") == 0
    assert_counted(container, first)


def test_a_context_larger_than_the_cap_is_refused(sim, contain):
    process = contain(memory=UNIT).spawn()
    assert process("result(start), result(start)") == [OUT_OF_MEMORY] * 2
    assert card(sim).used == 0
    assert "256 MiB" in process.messages()[0]


def test_processes_that_start_together_get_every_context_that_fits(sim, contain):
    container = contain()
    processes = [container.spawn() for _ in range(20)]
    for process in processes:
        process("cu.cuInit(0)")
    for process in processes:
        process.send("result(start)")
    started = [process.answer() for process in processes].count(0)
    assert started >= CAP // CONTEXT - 1
    assert card(sim).peak <= CAP
    assert container.usage().memory == card(sim).used == started * CONTEXT


def test_each_card_has_its_own_cap(sim, contain):
    process = contain(cards=(1, 0)).start()
    process("fill(plain)")
    assert card(sim, 0).used == 0
    process("start(1), fill(stream_ordered)")
    assert_full(sim, 0)
    assert_full(sim, 1)


def test_managed_memory_cannot_carry_one_cards_cap_to_another(sim, contain):
    process = contain(cards=(0, 1)).start()
    address = process("make('cuMemAllocManaged', 3 * GIB, 1)")
    process(f"start(1), fill(plain), prefetch({address}, 3 * GIB, 1)")
    assert_full(sim, 1)
    process(f"cu.cuMemFree_v2({address}), fill(plain)")
    assert_full(sim, 1)


def test_a_card_outside_the_grant_cannot_be_used(sim, contain):
    process = contain().spawn(env={"CUDA_VISIBLE_DEVICES": "0,1"})
    assert process("result(start, 1), take(virtual, GIB)") == [101, 101]
    assert card(sim, 1).peak == 0


def test_a_killed_process_gives_its_memory_back_at_once(sim, contain):
    container = contain()
    survivor = container.start()
    for delay in range(10):
        victim = container.start()
        victim("take(plain, GIB)")
        victim.send("churn(10**9, 0, [plain, stream_ordered, virtual])")
        time.sleep(delay / 500)
        victim.kill()
        assert container.usage().memory == CONTEXT
        assert survivor("take(plain, 3 * GIB + GIB // 2), free()")[0] == 0
    assert card(sim).peak <= CAP


def test_a_forked_child_neither_frees_nor_keeps_its_parents_charge(sim, contain):
    container = contain()
    parent = container.start()
    parent("take(plain, 2 * GIB), os.waitpid(fork(0), 0)")
    assert_counted(container, parent)
    child = parent("fork(600)")
    try:
        parent.kill()
        assert eventually(lambda: container.usage().memory == 0)
    finally:
        os.kill(child, signal.SIGKILL)


def test_exec_starts_afresh_under_the_same_cap(sim, contain):
    container = contain()
    process = container.start()
    process("take(plain, 2 * GIB)")
    process.send("os.execv(sys.executable, sys.orig_argv)")
    assert eventually(lambda: container.usage().memory == 0)
    process("start(), fill(plain)")
    assert_full(sim)


def test_closing_descriptors_does_not_shed_the_charge(contain):
    container = contain()
    process = container.start()
    process("take(plain, GIB)")
    folder = f"/proc/{process.pid}/fd"
    for name in os.listdir(folder):
        if os.readlink(f"{folder}/{name}").endswith("/usage"):
            process(f"os.close({name})")
    assert container.usage().memory == GIB + CONTEXT


def test_cuda_and_nvml_show_the_container_and_not_its_neighbour(contain):
    container, neighbour = contain(), contain(memory=12 * GIB)
    first, second = container.start(), container.start()
    first("take(plain, GIB)")
    neighbour.start()("fill(plain)")
    used = GIB + 2 * CONTEXT
    assert second("info()") == {"total": CAP, "free": CAP - used}
    assert second("make('cuDeviceTotalMem_v2', 0)") == CAP
    seen = container.spawn()("nvml()")
    assert seen["v1"] == [CAP, CAP - used, used]
    assert seen["v2"] == [CAP, 0, CAP - used, used]
    assert dict(seen["processes"]) == {first.pid: GIB + CONTEXT, second.pid: CONTEXT}
    assert second(f"take(plain, {CAP - used})") == 0


@pytest.mark.parametrize("version", ["470.256.02", "535.183.01"])
def test_an_older_driver_is_capped_too(tmp_path, contain, version):
    sim = Simulator.create(tmp_path / "old", version=version)
    container = contain(sim)
    process = container.start()
    process("launch(function(), 1000), fill(stream_ordered), free(), fill(plain)")
    assert_full(sim)
    assert_counted(container, process)


def test_a_driver_with_only_the_basic_calls_is_capped_too(tmp_path, contain):
    lacking = [
        *("cuStreamGetCtx", "cuStreamIsCapturing", "cuThreadExchangeStreamCaptureMode"),
        *("cuDevicePrimaryCtxGetState", "cuEventCreate", "cuGetProcAddress", "cuMemCreate"),
        *(f"nvmlDeviceGetComputeRunningProcesses{form}" for form in ("", "_v2", "_v3")),
    ]
    sim = Simulator.create(tmp_path / "small", lacking=lacking)
    process = contain(sim).start()
    process("launch(function(), 1000), fill(array), free(), fill(plain)")
    assert_full(sim)
    assert process("hasattr(cu.library, 'cuMemCreate')") is False
    assert "contexts are estimated" in process.messages()[0]
