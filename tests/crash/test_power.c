/* Modelled power loss, and the proof that it notices a missing sync. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "common/util/size.h"
#include "tests/crash/checker.h"
#include "tests/crash/lone_checker.h"
#include "tests/crash/model.h"
#include "tests/crash/sandbox.h"
#include "tests/crash/syncs.h"
#include "tests/crash/tests.h"
#include "tests/crash/workload.h"

enum { USUAL_SEEDS = 2, FULL_SEEDS = 16, MAX_SEEN = 1 << 16, AFTERMATH_EVENTS = 55 };

enum { LIVES_EACH = 1 + WRECK_COUNT };

/* Training, and then a recovery from each wreck of it. Then the same with names. */
static history lives[2 * LIVES_EACH];

/* Of the workload at hand. */
static bool (*check)(void) = checker_run_on_sandbox;

static struct {
    uint64_t hashes[MAX_SEEN];
    size_t count;
    uint64_t total;
} seen;

static uint64_t count_promises(const record *promised, uint32_t count)
{
    uint64_t made = 0;
    for (size_t step = 0; step < MAX_STEPS; step++) {
        const promise *each = &promised->steps[step];
        made += each->durable != 0 && each->durable <= count + 1;
        made += each->removed != 0 && each->removed <= count + 1;
    }
    return made;
}

/* The same disk is checked again only when more has been promised of it. */
static bool is_new(const history *past, uint32_t count, unsigned chosen)
{
    const uint64_t hash =
        model_crash(&past->log, count, chosen) + count_promises(&past->promised, count);
    for (size_t i = 0; i < seen.count; i++) {
        if (seen.hashes[i] == hash) {
            return false;
        }
    }
    seen.hashes[seen.count] = hash;
    seen.count = (seen.count + 1) % MAX_SEEN;
    return true;
}

static bool check_crash(const history *past, uint32_t count, unsigned chosen)
{
    if (!is_new(past, count, chosen)) {
        return true;
    }
    seen.total++;
    if (history_crash(past, count, chosen) && check()) {
        return true;
    }
    const size_t used = strlen(shared->complaint);
    snprintf(shared->complaint + used, sizeof shared->complaint - used,
             " (power lost after event %u of %u, fate %u)", count, past->log.count, chosen);
    return false;
}

static bool check_prefix(const history *past, uint32_t count)
{
    for (unsigned chosen = 0; chosen < FATE_RANDOM; chosen++) {
        PASS(check_crash(past, count, chosen));
    }
    const unsigned seeds = asked.full ? FULL_SEEDS : USUAL_SEEDS;
    for (unsigned i = 0; i < seeds; i++) {
        PASS(check_crash(past, count, FATE_RANDOM + (unsigned)(asked.seed % 1000) * seeds + i));
    }
    return true;
}

static bool has_links(const history *past)
{
    unsigned count = 0;
    for (uint32_t i = 0; i < past->log.count; i++) {
        count += past->log.events[i].kind == EVENT_SHARE;
    }
    EXPECT(count > 0, "the workload linked no pack");
    return true;
}

static bool record_with_wrecks(history *made, bool (*life)(void))
{
    PASS(sandbox_reset() && history_record(made, life));
    for (wreck moment = 0; moment < WRECK_COUNT; moment++) {
        PASS(history_wreck(made, moment) && history_record(&made[1 + moment], workload_resume));
    }
    return true;
}

static bool record_lives(void)
{
    return record_with_wrecks(lives, workload_train) && has_links(lives) &&
           record_with_wrecks(&lives[LIVES_EACH], workload_train_named) &&
           has_links(&lives[LIVES_EACH]);
}

static bool check_lives(const char *name, size_t life_count, unsigned usual_stride)
{
    const unsigned stride = effort_stride(usual_stride);
    uint32_t prefixes = 0;
    seen.count = seen.total = 0;
    for (const history *past = lives; past < lives + life_count; past++) {
        for (uint32_t count = past->first + (uint32_t)((asked.seed - 1) % stride);
             count <= past->log.count; count += stride) {
            PASS(check_prefix(past, count));
            prefixes++;
        }
    }
    printf("power loss%s: %u prefixes, %" PRIu64 " distinct disks\n", name, prefixes, seen.total);
    return true;
}

bool test_power_loss(void)
{
    return record_lives() && check_lives("", COUNT_OF(lives), 1);
}

bool test_power_loss_of_ranks(void)
{
    return history_record(lives, workload_train_ranks) && has_links(lives) &&
           check_lives(" with two ranks", 1, 1);
}

/* Power is lost just after each acknowledgement that followed the failure. */
static bool check_acknowledgements(const history *past, uint64_t *disks)
{
    for (size_t step = 0; step < MAX_STEPS; step++) {
        const uint32_t durable = past->promised.steps[step].durable;
        if (durable != 0 && (asked.full || durable + AFTERMATH_EVENTS > past->log.count)) {
            PASS(history_crash(past, durable - 1, FATE_DROP_ALL) && check());
            ++*disks;
        }
    }
    return true;
}

static bool lose_each_sync(side where, const char *name, bool (*life)(void))
{
    static const fault lost = {"", CALL_SYNC, EFFECT_FAIL, EIO, false, 0};
    static history past;
    uint64_t cases = 0;
    uint64_t disks = 0;
    for (uint64_t at = 1;; at += where == SIDE_CLIENT ? 1 : effort_stride(1), cases++) {
        PASS(sandbox_reset());
        sandbox_arm(where, &lost, at);
        if (!history_record(&past, life) || !check() || !check_acknowledgements(&past, &disks)) {
            printf("at sync %" PRIu64 " of the %s\n", at, name);
            return false;
        }
        if (shared->hits == 0) {
            break;
        }
    }
    printf("lost sync in the %s: %" PRIu64 " cases, then %" PRIu64 " losses of power\n", name,
           cases, disks);
    EXPECT(cases > 0, "the %s never synced", name);
    return true;
}

bool test_lost_syncs(void)
{
    return lose_each_sync(SIDE_CLIENT, "client", workload_train) &&
           lose_each_sync(SIDE_DAEMON, "daemon", workload_train);
}

static event_kind kind_of_node(const trace *log, int node)
{
    for (uint32_t i = 0; i < log->count; i++) {
        if (log->events[i].node == node && log->events[i].kind <= EVENT_LINK) {
            return log->events[i].kind;
        }
    }
    return EVENT_FOLDER; /* the top */
}

/* The checker must object if the daemon had synced no file, or no folder. */
static bool misses_syncs(const history *past, event_kind kind)
{
    static history mutant;
    mutant = *past;
    for (uint32_t i = 0; i < past->log.count; i++) {
        event *call = &mutant.log.events[i];
        if (call->kind == EVENT_SYNC && call->by == SIDE_DAEMON &&
            kind_of_node(&past->log, call->node) == kind) {
            call->node = MAX_NODES - 1;
        }
    }
    const bool survives = history_crash(&mutant, past->log.count, FATE_DROP_ALL) && check();
    shared->complaint[0] = '\0';
    EXPECT(!survives, "no test needs the syncs of %s", kind == EVENT_FILE ? "files" : "folders");
    return true;
}

bool test_power_loss_of_lone_files(void)
{
    check = lone_checker_run;
    return history_record(lives, workload_write_files) && check_lives(" with lone files", 1, 1) &&
           misses_syncs(lives, EVENT_FILE) && misses_syncs(lives, EVENT_FOLDER) &&
           lose_each_sync(SIDE_DAEMON, "daemon", workload_write_files);
}

bool test_power_loss_of_captures(void)
{
    PASS(record_with_wrecks(lives, workload_capture) &&
         check_lives(" with captures", LIVES_EACH, 2));
    PASS(misses_syncs(lives, EVENT_FILE) && misses_syncs(lives, EVENT_FOLDER));
    PASS(sandbox_reset() && history_record(lives, workload_capture_ranks) &&
         check_lives(" with two ranks' captures", 1, 5));
    return lose_each_sync(SIDE_DAEMON, "daemon", workload_capture);
}

/* True if the checker is content with every disk soon after a sync of that kind was left out. */
static bool survives_without(const history *past, sync_kind kind, unsigned *omitted)
{
    static history mutant;
    mutant = *past;
    uint32_t until = 0;
    for (uint32_t i = 0; i < past->log.count; i++) {
        if (past->log.events[i].kind == EVENT_SYNC && syncs_classify(&past->log, i) == kind) {
            mutant.log.events[i].node = MAX_NODES - 1; /* which is nothing */
            until = asked.full ? MAX_EVENTS : i + AFTERMATH_EVENTS;
            ++*omitted;
        }
        if (i < until && i >= past->first) {
            PASS(asked.full ? check_prefix(&mutant, i + 1)
                            : check_crash(&mutant, i + 1, FATE_DROP_ALL) &&
                                  check_crash(&mutant, i + 1, FATE_KEEP_LAST));
        }
    }
    return true;
}

static bool is_missed(sync_kind kind, unsigned *omitted)
{
    seen.count = 0;
    for (size_t i = 0; i < COUNT_OF(lives); i++) {
        const bool is_recovery = i % LIVES_EACH != 0;
        if (is_recovery == (kind == SYNC_RUN_IN_RECOVERY) &&
            !survives_without(&lives[i], kind, omitted)) {
            return true;
        }
    }
    return false;
}

bool test_without_syncs(void)
{
    PASS(record_lives());
    for (sync_kind kind = 0; kind < SYNC_KIND_COUNT; kind++) {
        const sync_role *role = syncs_role(kind);
        if (role->is_spare && !asked.full) {
            continue;
        }
        unsigned omitted = 0;
        const bool missed = is_missed(kind, &omitted);
        printf("without the sync of %s: %s\n", role->name,
               missed ? shared->complaint : "nothing breaks");
        shared->complaint[0] = '\0';
        EXPECT(omitted > 0, "the workload has no sync of %s", role->name);
        EXPECT(missed || role->is_spare, "no test needs the sync of %s", role->name);
    }
    return true;
}
