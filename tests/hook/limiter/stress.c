// usage: stress STEPS
// Every kind of call at once from several threads, linked directly. Prints the free bytes that are
// left and the number of refusals, and ends when its input does.
#include "calls.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

enum { THREADS = 4, MIB = 1 << 20 };
static int steps;
static atomic_int refusals;
static pthread_barrier_t ready;

static int got(int result) {
    refusals += result == CUDA_ERROR_OUT_OF_MEMORY;
    if (result && result != CUDA_ERROR_OUT_OF_MEMORY) fprintf(stderr, "got %d\n", result), exit(1);
    return !result;
}

static void launch(CUfunction kernel, unsigned grid, CUstream stream) {
    uint64_t nanoseconds = 3000 * (grid % 8);
    got(cuLaunchKernel(kernel, grid, 1, 1, 1, 1, 1, 0, stream, (void *[]){&nanoseconds}, NULL));
}

static void in_own_context(void) {
    CUcontext context;
    CUmodule module;
    CUfunction kernel;
    if (!got(cuCtxCreate_v2(&context, 0, 0))) return;
    if (got(cuModuleLoadData(&module, "")) && got(cuModuleGetFunction(&kernel, module, "spin")))
        launch(kernel, 7, NULL), launch(kernel, 7, NULL);
    got(cuMemAlloc_v2(&(CUdeviceptr){0}, 12345));
    MUST(cuCtxDestroy_v2(context));
}

static void through_a_graph(size_t size, CUstream stream) {
    CUgraph graph;
    CUgraphExec runnable;
    CUdeviceptr address;
    MUST(cuStreamBeginCapture_v2(stream, CU_STREAM_CAPTURE_MODE_RELAXED));
    MUST(cuMemAllocAsync(&address, size, stream));
    MUST(cuMemFreeAsync(address, stream));
    MUST(cuStreamEndCapture(stream, &graph));
    if (got(cuGraphInstantiateWithFlags(&runnable, graph, 0))) {
        for (int i = 0; i < 3; i++) got(cuGraphLaunch(runnable, stream));
        MUST(cuGraphExecDestroy(runnable));
    }
    MUST(cuGraphDestroy(graph));
}

static void fill_for_a_moment(CUfunction kernel, CUstream stream) {
    CUdeviceptr taken[12];
    int count = 0;
    for (size_t size = 2048ul * MIB; size >= 16 * MIB; size /= 2)
        count += got(cuMemAlloc_v2(&taken[count], size));
    launch(kernel, 1, stream);
    usleep(200);
    while (count--) MUST(cuMemFree_v2(taken[count]));
}

static void *work(void *number) {
    unsigned seed = (unsigned)(uintptr_t)number;
    CUfunction kernel = start("spin");
    CUstream stream;
    CUdeviceptr kept[16] = {0}, range, address;
    CUmemGenericAllocationHandle handle;
    CUmemoryPool pool;
    CUarray array;
    struct {
        CUmemAllocationProp start;
        char rest[16];
    } where = {{1, 0, {1, 0}}, {0}};
    MUST(cuStreamCreate(&stream, 1));
    MUST(cuMemAddressReserve(&range, 512 * MIB, 0, 0, 0));
    pthread_barrier_wait(&ready);
    for (int step = 0; step < steps; step++) {
        size_t size = 1 + rand_r(&seed) % (rand_r(&seed) % 2 ? MIB : 500 * MIB), left;
        size_t pages = (size / (2 * MIB) + 1) * 2 * MIB;
        CUdeviceptr *slot = &kept[rand_r(&seed) % 16];
        MUST(cuMemFree_v2(*slot));
        *slot = 0;
        switch (rand_r(&seed) % 12) {
            case 0:
                if (got(cuMemAllocManaged(&address, size, 1))) *slot = address;
                break;
            case 1:
                if (got(cuMemAllocAsync(&address, size, stream))) *slot = address;
                break;
            case 2:
                if (!got(cuMemCreate(&handle, pages, &where.start, 0))) break;
                MUST(cuMemMap(range, pages, 0, handle, 0));
                MUST(cuMemRelease(handle));
                MUST(cuMemUnmap(range, pages));
                break;
            case 3:
                if (got(cuArrayCreate_v2(&array,
                                         &(CUDA_ARRAY_DESCRIPTOR){4096, 1 + size / 16384, 1, 4})))
                    MUST(cuArrayDestroy(array));
                break;
            case 4:
                MUST(cuMemPoolCreate(&pool, &(CUmemPoolProps){.allocType = 1, .location = {1, 0}}));
                if (got(cuMemAllocFromPoolAsync(&address, size, pool, stream))) *slot = address;
                MUST(cuMemPoolDestroy(pool));
                break;
            case 5:
                through_a_graph(size, stream);
                break;
            case 6:
                in_own_context();
                break;
            case 7:
                MUST(cuMemGetInfo_v2(&left, &size));
                break;
            case 8:
                for (unsigned i = 0; i < 10; i++) launch(kernel, 1 + size % 50, stream);
                if (size % 4 == 0) MUST(cuStreamSynchronize(stream));
                break;
            case 9: // any charge that is too low shows when the container is full
                fill_for_a_moment(kernel, stream);
                break;
            default:
                if (got(cuMemAlloc_v2(&address, size))) *slot = address;
        }
    }
    for (int i = 0; i < 16; i++) MUST(cuMemFree_v2(kept[i]));
    return NULL;
}

int main(int argc, char **argv) {
    steps = atoi(argv[argc - 1]);
    size_t left, total;
    pthread_t threads[THREADS];
    start("spin");
    pthread_barrier_init(&ready, NULL, THREADS);
    for (uintptr_t i = 0; i < THREADS; i++)
        MUST(pthread_create(&threads[i], NULL, work, (void *)i));
    for (int i = 0; i < THREADS; i++) MUST(pthread_join(threads[i], NULL));
    if (!fork()) _exit(cuMemAlloc_v2(&(CUdeviceptr){0}, 1));
    wait(NULL);
    MUST(cuCtxSynchronize());
    MUST(cuDeviceGraphMemTrim(0));
    MUST(cuMemGetInfo_v2(&left, &total));
    printf("%zu %d\n", left, refusals);
    fflush(stdout);
    getchar();
}
