"""A CUDA program for the limiter's tests: it evaluates each line of input, and prints the result.

usage: program.py [dlsym | proc | proc_v2] [ptsz]
"""

import ctypes
import functools
import itertools
import json
import os
import random
import re
import struct
import sys
import threading
import time
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p

MIB, GIB = 1 << 20, 1 << 30
OUT_OF_MEMORY = 2
WAY, PER_THREAD = [*sys.argv[1:], "dlsym"][0], "ptsz" in sys.argv
VERSIONS = {"cuCtxCreate_v2": 3020, "cuCtxSynchronize": 2000, "cuCtxGetDevice": 2000}


class Failed(Exception):
    pass


class Driver:
    """Integers go as 64 bits, which suits narrower parameters too."""

    def __init__(self):
        self.library = ctypes.CDLL(os.environ.get("LIBCUDA", "libcuda.so.1"))

    def address(self, name):
        if WAY == "dlsym":
            twin = PER_THREAD and hasattr(self.library, f"{name}_ptsz")
            return ctypes.cast(self.library[f"{name}_ptsz" if twin else name], c_void_p).value
        found, flags = c_void_p(), c_uint64(2 if PER_THREAD else 1)
        # As the CUDA runtime does, it first asks the resolver for itself.
        self.library.cuGetProcAddress_v2(
            b"cuGetProcAddress", byref(found), 11030 if WAY == "proc" else 12000, flags, None
        )
        base = re.sub(r"_v\d$", "", name).encode()
        resolver = ctypes.CFUNCTYPE(c_int)(found.value)
        resolver(base, byref(found), VERSIONS.get(name, 12040), flags, None)
        return found.value

    def __getattr__(self, name):
        function = ctypes.CFUNCTYPE(c_int)(self.address(name))

        def call(*arguments):
            if result := function(*(c_uint64(a) if isinstance(a, int) else a for a in arguments)):
                raise Failed(result, name)

        setattr(self, name, call)
        return call


cu = Driver()
held = []  # how to free each allocation
card = 0


def make(name, *arguments):
    made = c_uint64()
    getattr(cu, name)(byref(made), *arguments)
    return made.value


def result(work, *arguments):
    try:
        work(*arguments)
    except Failed as failure:
        return failure.args[0]
    return 0


def start(device=0):
    global card
    card = device
    cu.cuInit(0)
    cu.cuCtxSetCurrent(make("cuDevicePrimaryCtxRetain", device))


def info():
    free, total = c_size_t(), c_size_t()
    cu.cuMemGetInfo_v2(byref(free), byref(total))
    return {"free": free.value, "total": total.value}


def sync():
    cu.cuStreamSynchronize(0)


def ptx(size=0):
    return b".global .b8 data[%d];" % size


def function(name=b"spin"):
    return make("cuModuleGetFunction", make("cuModuleLoadData", ptx()), name)


def record(layout, *values):
    return ctypes.create_string_buffer(struct.pack(layout, *values), 256)


def properties(where=1):
    return record("4i", 1, 1, where, card)


# Each way to allocate returns the way to free.


def plain(size):
    address = make("cuMemAlloc_v2", size)
    return lambda: cu.cuMemFree_v2(address)


def pitched(size):
    address = make("cuMemAllocPitch_v2", byref(c_size_t()), 1028, size // 1536, 4)
    return lambda: cu.cuMemFree_v2(address)


def managed(size):
    address = make("cuMemAllocManaged", size, 1)
    prefetch(address, size, card)
    return lambda: cu.cuMemFree_v2(address)


def prefetch(address, size, device):
    cu.cuMemPrefetchAsync_v2(address, size, device << 32 | 1, 0, 0)


def stream_ordered(size):
    address = make("cuMemAllocAsync", size, 0)
    return lambda: cu.cuMemFreeAsync(address, 0)


def new_pool(where=1):
    made = make("cuMemPoolCreate", properties(where))
    cu.cuMemPoolSetAttribute(made, 4, byref(c_uint64(2**64 - 1)))  # it keeps all that it frees
    return made


pools = {}


def pooled(size):
    pools[card] = pools.get(card) or new_pool()
    address = make("cuMemAllocFromPoolAsync", size, pools[card], 0)
    return lambda: cu.cuMemFreeAsync(address, 0)


def virtual(size, where=1):
    handle = make("cuMemCreate", size, properties(where), 0)
    return lambda: cu.cuMemRelease(handle)


def mapped(size, parts=2):
    """Handles that are released at once, and that one unmap frees."""
    start, handles, part = make("cuMemAddressReserve", size, 0, 0, 0), [], size // parts
    try:
        for _ in range(parts):
            handles.append(make("cuMemCreate", part, properties(), 0))
        for index, handle in enumerate(handles):
            cu.cuMemMap(start + index * part, part, 0, handle, 0)
    finally:
        for handle in handles:
            cu.cuMemRelease(handle)
    return lambda: cu.cuMemUnmap(start, size)


def retained(size):
    start = make("cuMemAddressReserve", size, 0, 0, 0)
    handle = make("cuMemCreate", size, properties(), 0)
    cu.cuMemMap(start, size, 0, handle, 0)
    cu.cuMemRelease(handle)
    again = make("cuMemRetainAllocationHandle", start + 4096)
    cu.cuMemUnmap(start, size)
    return lambda: cu.cuMemRelease(again)


def array(size):
    made = make("cuArrayCreate_v2", record("2Q2i", 4001, size // 64000, 0x20, 4))
    return lambda: cu.cuArrayDestroy(made)


def volume(size):
    made = make("cuArray3DCreate_v2", record("3Q3i", 1001, 1001, size // 10**6, 1, 1, 0))
    return lambda: cu.cuArrayDestroy(made)


def mipmapped(size):
    made = make("cuMipmappedArrayCreate", record("3Q3i", 4096, size // 22000, 0, 0x20, 1, 0), 8)
    return lambda: cu.cuMipmappedArrayDestroy(made)


def capture(work):
    stream, graph = make("cuStreamCreate", 1), c_uint64()
    cu.cuStreamBeginCapture_v2(stream, 0)
    made = work(stream)
    cu.cuStreamEndCapture(stream, byref(graph))
    return graph.value, made


def instantiate(graph):
    return make("cuGraphInstantiateWithFlags", graph, 0)


def captured(size):
    graph, address = capture(lambda stream: make("cuMemAllocAsync", size, stream))
    cu.cuGraphLaunch(instantiate(graph), 0)
    return lambda: cu.cuMemFreeAsync(address, 0)


def graph_node(size):
    graph, node = make("cuGraphCreate", 0), record("4i88xQ", 1, 0, 1, card, size)
    make("cuGraphAddMemAllocNode", graph, 0, 0, node)
    runnable = make("cuGraphInstantiateWithParams", graph, record("Q", 2))  # uploads it
    cu.cuGraphLaunch(runnable, 0)
    return lambda: cu.cuMemFree_v2(struct.unpack_from("Q", node, 112)[0])


def scratch_graph(size, times=1):
    """A graph that frees what it allocates."""

    def work(stream):
        for _ in range(times):
            cu.cuMemFreeAsync(make("cuMemAllocAsync", size, stream), stream)

    return instantiate(capture(work)[0])


def context(_):
    made = make("cuCtxCreate_v2", 0, card)
    make("cuCtxPopCurrent_v2")
    return lambda: cu.cuCtxDestroy_v2(made)


def module(size):
    made = make("cuModuleLoadData", ptx(size))
    return lambda: cu.cuModuleUnload(made)


def library_kernel(size):
    library = make("cuLibraryLoadData", ptx(size), 0, 0, 0, 0, 0, 0)
    launch(make("cuLibraryGetKernel", library, b"empty"), 0)
    return lambda: cu.cuLibraryUnload(library)


def take(way, size):
    return result(lambda: held.append(way(size)))


def fill(way, size=64 * MIB):
    """Returns how many it got."""
    before = len(held)
    while not (error := take(way, size)):
        pass
    assert error == OUT_OF_MEMORY, error
    return len(held) - before


def free(step=1):
    for undo in held[::step]:
        undo()
    del held[::step]
    sync()


def trim():
    sync()
    for pool in *pools.values(), make("cuDeviceGetDefaultMemPool", card):
        cu.cuMemPoolTrimTo(pool, 0)
    cu.cuDeviceGraphMemTrim(card)


def churn(steps, seed, ways, largest=200 * MIB):
    """Allocates and frees at random, and then frees all. Returns the number of refusals."""
    start(card)
    chance, live, refused = random.Random(seed), [], 0
    for _ in range(steps):
        if live and chance.random() < 0.45:
            live.pop(chance.randrange(len(live)))()
            continue
        way = chance.choice(ways)
        size = int(largest ** chance.random())
        if way not in (plain, managed, stream_ordered, pooled):
            size = -(-size // (4 * MIB)) * 4 * MIB
        try:
            live.append(way(size))
        except Failed as failure:
            assert failure.args[0] == OUT_OF_MEMORY, failure
            refused += 1
    for undo in live:
        undo()
    return refused


def together(*jobs):
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(len(jobs)) as threads:
        return list(threads.map(lambda job: job(), jobs))


def at_once(*jobs):
    """As `together`, but the threads have a context and start at the same moment."""
    from threading import Barrier

    ready = Barrier(len(jobs))
    together(*(lambda job=job: (start(card), ready.wait(), job()) for job in jobs))


def overtaken(free, job):
    """Does `job` in the middle of `free`. It needs slow_driver.c."""
    callback = ctypes.CFUNCTYPE(None)(job)
    hook = ctypes.c_void_p.in_dll(ctypes.CDLL("libcuda.so.1"), "after_free")
    hook.value = ctypes.cast(callback, ctypes.c_void_p).value
    free()


# Each way to launch takes a function, nanoseconds, a stream and a grid size.


@functools.cache
def arguments(nanoseconds):
    block = (c_uint64 * 2)(0, nanoseconds)
    block[0] = ctypes.addressof(block) + 8
    return block


def launch(kernel, nanoseconds, stream=0, grid=1):
    cu.cuLaunchKernel(kernel, grid, 1, 1, 32, 1, 1, 0, stream, arguments(nanoseconds), 0)


def cooperative(kernel, nanoseconds, stream=0, grid=1):
    cu.cuLaunchCooperativeKernel(kernel, grid, 1, 1, 32, 1, 1, 0, stream, arguments(nanoseconds))


def extended(kernel, nanoseconds, stream=0, grid=1):
    config = record("7IQ", grid, 1, 1, 32, 1, 1, 0, stream)
    cu.cuLaunchKernelEx(config, kernel, arguments(nanoseconds), 0)


def multi_device(kernel, nanoseconds, stream, grid=1):
    block = arguments(nanoseconds)
    one = record("Q7IQQ", kernel, grid, 1, 1, 32, 1, 1, 0, stream, ctypes.addressof(block))
    cu.cuLaunchCooperativeKernelMultiDevice(one, 1, 0)


def legacy(kernel, nanoseconds, stream=0, grid=1):
    cu.cuFuncSetBlockShape(kernel, 32, 1, 1)
    cu.cuParamSetv(kernel, 0, byref(c_uint64(nanoseconds)), 8)
    cu.cuParamSetSize(kernel, 8)
    cu.cuLaunchGridAsync(kernel, grid, 1, stream)


def memset(_, nanoseconds, stream=0, grid=1):
    """Its length is the card's business; this only asks for more or less."""
    graphs["buffer"] = graphs.get("buffer") or make("cuMemAlloc_v2", GIB)
    cu.cuMemsetD8Async(graphs["buffer"], 0, min(nanoseconds * 100, GIB), stream)


graphs = {}


def replay(kernel, nanoseconds, stream=0, grid=1):
    if nanoseconds not in graphs:
        graph, _ = capture(
            lambda into: [launch(kernel, nanoseconds // 10, into) for _ in range(10)]
        )
        graphs[nanoseconds] = instantiate(graph)
    cu.cuGraphLaunch(graphs[nanoseconds], stream)


burning = threading.Event()


def burn(*microseconds, way=launch, grids=(1,), streams=0, sync_every=0, device=None):
    """Launches one function with these lengths in turn, on a thread, until `rest`."""

    def work():
        start(card if device is None else device)
        kernel = function()
        queues = [make("cuStreamCreate", 1) for _ in range(streams)] or [0]
        turns = zip(*map(itertools.cycle, (microseconds, queues, grids)), strict=False)
        for count, (length, stream, grid) in enumerate(turns, 1):
            if not burning.is_set():
                return
            way(kernel, length * 1000, stream, grid)
            if sync_every and count % sync_every == 0:
                sync()

    burning.set()
    threading.Thread(target=work, daemon=True).start()


def rest():
    burning.clear()


def fork(seconds):
    """A child that sleeps, as a data loader's worker would."""
    if not (child := os.fork()):
        result(start)
        time.sleep(seconds)
        os._exit(0)
    return child


def nvml():
    library, device = ctypes.CDLL("libnvidia-ml.so.1"), c_void_p()
    library.nvmlInit_v2()
    library.nvmlDeviceGetHandleByIndex_v2(card, byref(device))
    first, second = record(""), record("I", 0x02000028)
    error = library.nvmlDeviceGetMemoryInfo(device, first)
    library.nvmlDeviceGetMemoryInfo_v2(device, second)
    count, listed = c_uint(10), record("")
    library.nvmlDeviceGetComputeRunningProcesses_v3(device, byref(count), listed)
    return error or {
        "v1": struct.unpack_from("3Q", first),
        "v2": struct.unpack_from("8x4Q", second),
        "processes": [struct.unpack_from("IQ", listed, 24 * i) for i in range(count.value)],
    }


for line in sys.stdin:
    print(json.dumps(eval(line), default=str), flush=True)
