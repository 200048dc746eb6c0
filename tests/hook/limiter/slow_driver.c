// Stands in front of the simulated driver. Starting CUDA and making a context each take 100 ms, as
// on a real card, and do not end before $TOGETHER processes are at the same point.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static void *behind(const char *name) {
    // The limiter's dlsym would lead back to this library.
    void *(*find)(void *, const char *) = dlsym(dlopen("libdl.so.2", RTLD_LAZY), "dlsym");
    return find(dlopen(BEHIND, RTLD_LAZY), name);
}

static void *slowly(const char *name) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("LD_LIBRARY_PATH"), name);
    int arrivals = open(path, O_WRONLY | O_CREAT | O_APPEND, 0600);
    if (write(arrivals, "", 1) != 1) abort();
    do usleep(100000);
    while (lseek(arrivals, 0, SEEK_END) < atoi(getenv("TOGETHER") ?: "0"));
    close(arrivals);
    return behind(name);
}

int cuInit(unsigned flags) { return ((int (*)(unsigned))slowly(__func__))(flags); }

int cuDevicePrimaryCtxRetain(void *out, int device) {
    return ((int (*)(void *, int))slowly(__func__))(out, device);
}

// Runs once, where another thread could: after the next free, before the limiter hears of it.
void (*after_free)(void);

int cuMemFree_v2(unsigned long long address) {
    int result = ((int (*)(unsigned long long))behind(__func__))(address);
    void (*then)(void) = after_free;
    after_free = NULL;
    if (then) then();
    return result;
}
