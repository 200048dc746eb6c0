// What this process is charged on each card.
//
// The charge has two parts. `counted` is what the wrappers know exactly. `estimated` is the rest
// (contexts, modules, arrays), which settling corrects to NVML's figure for the process.
#include "limiter.h"

static struct account {
    _Atomic int64_t counted, estimated;
    _Atomic int64_t returned;           // all that has ever left `counted`
    _Atomic int64_t unsure;             // the part of `counted` that may not be on the card yet
    _Atomic int64_t card_used, arrived; // at the last settling; the part of `unsure` on the card
    atomic_bool unsettled;
    bool loaded; // code that no reservation covered is still to be measured
} accounts[MOST_CARDS];
// Held from a reading of NVML until it is applied, and to change `estimated`. Pools are read under
// it, so what they may change has a lock of its own.
static pthread_mutex_t settling = PTHREAD_MUTEX_INITIALIZER, doubting = PTHREAD_MUTEX_INITIALIZER;
static _Atomic uint64_t begun, ended; // calls that change memory
static _Atomic int64_t next_watch;
static atomic_bool owing; // some card may be unsettled

void ledger_count(int card, int64_t bytes) {
    if (!bytes) return;
    if (bytes < 0) accounts[card].returned -= bytes;
    accounts[card].counted += bytes;
    *container_held(card) += bytes;
}

// What goes may have been on the card. Until a settling says otherwise, it was.
void ledger_unsure(int card, int64_t bytes) {
    struct account *account = &accounts[card];
    LOCKED(&doubting);
    account->unsure += bytes;
    if (bytes >= 0 || !account->arrived) return;
    account->arrived = most(account->arrived + bytes, 0);
    account->card_used = -1;
}

void ledger_estimate(int card, int64_t bytes) {
    LOCKED(&settling);
    bytes = most(bytes, -accounts[card].estimated);
    accounts[card].estimated += bytes;
    *container_held(card) += bytes;
}

// Leaves counted memory for settling to decide, without a moment's change in the charge.
void ledger_convert(int card, int64_t bytes) {
    LOCKED(&settling);
    accounts[card].counted -= bytes;
    accounts[card].estimated += bytes;
}

void ledger_hand_over(struct call *call) {
    ledger_convert(call->card, call->reserved);
    call->reserved = 0;
    ledger_end(call);
}

int64_t ledger_estimated(int card) { return accounts[card].estimated; }
int64_t ledger_room(int card) { return grant.cards[card].memory - container_total(card); }

CUresult ledger_begin(struct call *call) {
    if (!call->begun) {
        call->begun = true;
        begun++;
    }
    return 0;
}

// Turns the call's reservation into a charge of `bytes`.
void ledger_keep(struct call *call, int64_t bytes) {
    if (call->card != NO_CARD) ledger_count(call->card, bytes - call->reserved);
    call->reserved = 0;
}

void ledger_end(struct call *call) {
    ledger_keep(call, 0);
    if (!call->begun) return;
    call->begun = false;
    if (++ended != begun || !owing || !atomic_exchange(&owing, false)) return;
    for (int card = 0; card < grant.count; card++)
        if (accounts[card].unsettled) ledger_settle(card, SURELY);
}

// Adding first and summing second means that two processes cannot both take the last byte.
bool ledger_try(struct call *call, int64_t bytes) {
    if (ledger_room(call->card) < bytes) return false;
    ledger_begin(call);
    ledger_count(call->card, call->reserved = bytes);
    if (ledger_room(call->card) >= 0) return true;
    ledger_end(call);
    return false;
}

// Before giving up, takes back what the dead held and what idle pools keep.
bool ledger_insist(struct call *call, int64_t bytes) {
    ledger_watch();
    if (ledger_try(call, bytes)) return true;
    if (bytes > grant.cards[call->card].memory) return false;
    container_reap();
    if (ledger_try(call, bytes)) return true;
    pools_trim(call->card);
    ledger_settle(call->card, IF_MOVED);
    return ledger_try(call, bytes);
}

CUresult ledger_refuse(struct call *call, int64_t bytes) {
    static atomic_bool said;
    ledger_end(call);
    usage->cards[call->card].refused++;
    if (!atomic_exchange(&said, true))
        say("refused %ld MiB of GPU memory with %ld of %ld MiB in use; use less, or ask for more",
            round_up(bytes, MIB) / MIB, container_total(call->card) / MIB,
            grant.cards[call->card].memory / MIB);
    return call->result = CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult ledger_reserve(struct call *call, int64_t bytes) {
    return ledger_insist(call, bytes) ? 0 : ledger_refuse(call, bytes);
}

static bool read_and_apply(int card, int how) {
    struct account *account = &accounts[card];
    account->unsettled = true; // said first, so that a call which spoils the reading sees it
    owing = true;
    uint64_t finished = ended;
    int64_t returned = account->returned, held = nvml_held(card);
    if (held < 0) return account->unsettled = false;
    pools_refresh();

    // While other threads allocate and free, the reading gives only a lower bound. The last of
    // them to finish settles again.
    LOCKED(&doubting);
    int64_t counted = account->counted;
    returned = account->returned - returned;
    int64_t low = held - counted - returned, estimated = account->estimated;
    bool calm = begun == finished && !returned;
    int64_t high = low + account->unsure, right = estimated;
    int64_t arrived = account->arrived;
    bool loaded = how & LOADED || account->loaded;
    if (calm) right = most(0, loaded ? high - arrived : least(right, high));
    right = most(right, low);
    if (calm) account->arrived = most(high - right, 0);
    account->loaded = !calm && (how == LOADED || account->loaded);
    account->estimated = right;
    *container_held(card) += right - estimated;
    account->unsettled = !calm;
    return true;
}

// Returns false if NVML cannot tell.
bool ledger_settle(int card, int how) {
    struct account *account = &accounts[card];
    LOCKED(&settling);
    int64_t card_used = nvml_card_used(card);
    pools_refresh();
    bool moved = atomic_exchange(&account->card_used, card_used) != card_used;
    if (!moved && !account->unsettled && !(how & SURELY)) return true;
    // A pool can shrink outside any call, and then no other thread will read again.
    while (read_and_apply(card, how))
        if (!account->unsettled || begun != ended || !owing) return true;
    return false;
}

// Memory of this estimated size is gone, or will go when its last user lets go.
void ledger_release(int card, int64_t estimate) {
    if (!ledger_settle(card, SURELY | LOADED)) ledger_estimate(card, -estimate);
}

void ledger_settle_all(int how) {
    for (int card = 0; card < MOST_CARDS; card++)
        if (accounts[card].estimated || accounts[card].counted) ledger_settle(card, how);
}

// Before a load. Where memory may or may not have arrived, only a difference shows what it takes.
void ledger_mark(void) {
    for (int card = 0; card < MOST_CARDS; card++)
        if (accounts[card].unsure) ledger_settle(card, IF_MOVED);
}

// Once a second, catches what the driver has taken or returned in calls that have no wrapper.
void ledger_watch(void) {
    int64_t time = read_clock(CLOCK_MONOTONIC_COARSE), due = next_watch;
    if (time >= due && atomic_compare_exchange_strong(&next_watch, &due, time + SECOND))
        ledger_settle_all(IF_MOVED);
}

// For calls that may load code but are too frequent to settle after: the next allocation will.
void ledger_doubt(void) { next_watch = 0; }

void ledger_forked(void) {
    settling = doubting = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    memset(accounts, 0, sizeof accounts);
    begun = ended = 0;
}

void report_memory(struct call *call, size_t *left, size_t *total) {
    if (call->result || (call->result = card_of_thread(call))) return;
    container_reap();
    ledger_settle(call->card, IF_MOVED);
    if (left) *left = most(ledger_room(call->card), 0);
    if (total) *total = grant.cards[call->card].memory;
}

void report_small(struct call *call, unsigned *left, unsigned *total) {
    size_t wide[2];
    report_memory(call, &wide[0], &wide[1]);
    if (!call->result && left) *left = least(wide[0], UINT32_MAX);
    if (!call->result && total) *total = least(wide[1], UINT32_MAX);
}

void report_total(struct call *call, size_t *total, CUdevice device) {
    if (!call->result && !card_of_device(call, device)) *total = grant.cards[call->card].memory;
}
