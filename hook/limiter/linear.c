// Plain, pitched and managed allocations, charged by the 2 MiB pages that they touch.
#include "limiter.h"

// Counts a user in or out of a page that allocations may share, and gives the bytes that this
// brings or frees. Kinds are kept apart: a page that the driver has just freed can come back as the
// other kind before its last user is counted out.
static int64_t share_page(const struct entry *user, uint64_t page, bool in) {
    uint64_t key = (2 * page + (user->kind == MANAGED)) * MOST_CARDS + user->card;
    struct entry gone, *found;
    if (!in) return table_take(SHARED_PAGE, key, &gone) && !gone.value ? PAGE : 0;
    if ((found = table_find(SHARED_PAGE, key))) {
        found->value++;
        return 0;
    }
    table_add((struct entry){.kind = SHARED_PAGE, .card = user->card, .key = key, .value = 1});
    return PAGE;
}

static int64_t pages(const struct entry *user, bool in) {
    uint64_t start = user->key, end = start + user->bytes;
    int64_t first = start / PAGE, last = (end - 1) / PAGE;
    bool head = start % PAGE, tail = end % PAGE && (first != last || !head);
    int64_t bytes = (last - first + 1 - head - tail) * PAGE;
    if (head) bytes += share_page(user, first, in);
    if (tail) bytes += share_page(user, last, in);
    if (user->kind == MANAGED) {
        ledger_unsure(user->card, in ? bytes : -bytes);
        managed_count(user->card, in ? bytes : -bytes);
    }
    return bytes;
}

int64_t linear_unpage(const struct entry *user) { return pages(user, false); }

// Only the driver knows whether a small allocation fits in a page that is already paid for. So
// small ones leave the last page free, as room to find out.
CUresult linear_reserve(struct call *call, size_t size) {
    CUresult result = card_of_thread(call);
    if (result || !size) return result;
    if (size >= PAGE) return ledger_reserve(call, round_up(size, PAGE));
    if (ledger_insist(call, 2 * PAGE)) return 0;
    call->tight = true;
    return ledger_try(call, PAGE) ? 0 : ledger_refuse(call, size);
}

// The entry is found first: once the driver has freed an address, it may be another thread's.
CUresult linear_freeing(struct call *call, CUdeviceptr address) {
    LOCKED(&table_lock);
    call->value = (uintptr_t)(table_detach(LINEAR, address) ?: table_detach(MANAGED, address));
    return ledger_begin(call);
}

static bool forget(const struct call *call, struct entry *out) {
    struct entry *entry = (struct entry *)call->value;
    if (!entry) return false;
    *out = *entry;
    free(entry);
    if (!call->result && out->kind == LINEAR && !((out->key | out->bytes) % PAGE)) return true;
    LOCKED(&table_lock);
    if (call->result)
        table_add(*out);
    else
        out->bytes = pages(out, false);
    return !call->result;
}

void linear_record(struct call *call, CUdeviceptr *out, size_t size, enum kind kind) {
    if (call->result || !size) return;
    struct entry entry = {NULL, kind, call->card, *out, size, 0, call->context};
    pthread_mutex_lock(&table_lock);
    int64_t bytes = pages(&entry, true), allowed = call->tight ? 0 : call->reserved;
    table_add(entry);
    ledger_keep(call, bytes);
    pthread_mutex_unlock(&table_lock);
    bool fits = bytes <= allowed || (!call->tight && ledger_room(call->card) >= 0);
    if (fits && (kind != MANAGED || !managed_spread())) return;
    linear_freeing(call, *out);
    call->result = REAL(cuMemFree_v2)(*out);
    linear_freed(call);
    *out = 0;
    ledger_refuse(call, size);
}

void linear_freed(struct call *call) {
    struct entry gone;
    if (!forget(call, &gone)) {
        pools_refresh();
        return;
    }
    ledger_count(gone.card, -gone.bytes);
    if (gone.kind == MANAGED) managed_spread();
}

// A plain allocation that is freed in stream order stays on the card for now.
void linear_freed_later(struct call *call) {
    struct entry gone;
    if (!forget(call, &gone)) return;
    ledger_convert(gone.card, gone.bytes);
    ledger_release(gone.card, gone.bytes);
}

CUresult refuse_relic(const char *name) {
    static atomic_bool said;
    if (!atomic_exchange(&said, true))
        say("%s is the 32-bit call of CUDA 3.1; use %s_v2", name, name);
    return CUDA_ERROR_NOT_SUPPORTED;
}
