#include "daemon/monitor/run_stats.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/clock.h"
#include "daemon/monitor/prometheus.h"

static run_record *unlist(record_list *all, size_t index)
{
    run_record *taken = all->items[index];
    all->count--;
    for (size_t i = index; i < all->count; i++) {
        all->items[i] = all->items[i + 1];
    }
    return taken;
}

static void discard(run_record *old)
{
    free(old->label);
    free(old);
}

static bool has_twin(const record_list *all, const run_record *self)
{
    for (size_t i = 0; i < all->count; i++) {
        const run_record *other = all->items[i];
        if (other->rank == self->rank && other->twin == self->twin &&
            strcmp(other->label, self->label) == 0) {
            return true;
        }
    }
    return false;
}

static run_record *create(record_list *all, const char *key, const char *path, uint32_t rank)
{
    const size_t path_bytes = strlen(path) + 1;
    run_record *self = calloc(1, sizeof *self + path_bytes);
    if (self == NULL) {
        return NULL;
    }
    memcpy(self->path, path, path_bytes);
    snprintf(self->key, sizeof self->key, "%s", key);
    self->rank = rank;
    self->ending = RUN_STATS_CLOSED;
    self->last_accepted_step = self->last_staged_step = self->last_durable.step = -1;
    self->label = prometheus_escape(path);
    for (self->twin = 1; self->label != NULL && has_twin(all, self);) {
        self->twin++;
    }
    if (self->label == NULL ||
        !array_make_room((void *)&all->items, all->count, &all->capacity, sizeof(run_record *))) {
        discard(self);
        return NULL;
    }
    all->items[all->count++] = self;
    return self;
}

/* A key is the rank, a colon, and what names the directory. */
static bool is_in_directory(const run_record *self, const char *key, const char *path)
{
    return key[0] != '\0' && strcmp(strchrnul(self->key, ':'), strchrnul(key, ':')) == 0 &&
           strcmp(self->path, path) == 0;
}

run_record *run_stats_open(record_list *all, const char *key, const char *path, uint32_t rank,
                           uint32_t ranks)
{
    run_record *self = NULL;
    for (size_t i = all->count; i-- > 0;) {
        run_record *each = all->items[i];
        if (is_in_directory(each, key, path) && each->rank == rank) {
            self = each;
        } else if (is_in_directory(each, key, path) && each->rank >= ranks &&
                   each->ending != RUN_STATS_OPEN) {
            discard(unlist(all, i)); /* the job has shrunk, so nobody will carry it on */
        }
    }
    self = self != NULL ? self : create(all, key, path, rank);
    if (self == NULL) {
        return NULL;
    }
    self->opened_ms = clock_ms();
    if (!run_stats_is_exposed(self)) {
        self->unsaved_since_ms = self->opened_ms;
    }
    self->ending = RUN_STATS_OPEN;
    self->ranks = ranks;
    self->job++;
    return self;
}

/* Many short runs that went well must not push a failure out of sight. */
static void trim(record_list *all)
{
    size_t ended_count = 0;
    size_t oldest = 0;
    size_t oldest_fine = SIZE_MAX;
    for (size_t i = all->count; i-- > 0;) {
        const run_record *each = all->items[i];
        if (each->ending != RUN_STATS_OPEN) {
            ended_count++;
            oldest = i;
            oldest_fine =
                each->ending == RUN_STATS_DIED || run_stats_is_failing(each) ? oldest_fine : i;
        }
    }
    if (ended_count > RUN_STATS_MAX_ENDED) {
        discard(unlist(all, oldest_fine < all->count - 1 ? oldest_fine : oldest));
    }
}

void run_stats_end(record_list *all, run_record *self, run_stats_ending how)
{
    self->live = NULL;
    self->ending = how;
    self->ended_ms = clock_ms();
    size_t index = 0;
    while (all->items[index] != self) {
        index++;
    }
    unlist(all, index);
    all->items[all->count++] = self;
    trim(all);
}

void run_stats_expire(record_list *all)
{
    const uint64_t now_ms = clock_ms();
    for (size_t i = all->count; i-- > 0;) {
        const run_record *each = all->items[i];
        if (each->ending != RUN_STATS_OPEN && now_ms - each->ended_ms >= RUN_STATS_KEPT_MS) {
            discard(unlist(all, i));
        }
    }
}

void run_stats_free_all(record_list *all)
{
    for (size_t i = 0; i < all->count; i++) {
        discard(all->items[i]);
    }
    free((void *)all->items);
    *all = (record_list){0};
}

static bool is_before(run_stats_position one, run_stats_position other)
{
    return one.job != other.job ? one.job < other.job : one.sequence < other.sequence;
}

void run_stats_add_outcome(run_record *self, run_stats_position at,
                           const run_stats_outcome *outcome)
{
    self->history[self->outcome_count++ % RUN_STATS_HISTORY] = *outcome;
    if (outcome->code != CKPTD_OK) {
        self->failed_at = is_before(self->failed_at, at) ? at : self->failed_at;
        return;
    }
    self->durable_at = is_before(self->durable_at, at) ? at : self->durable_at;
    self->last_durable = *outcome;
    self->unsaved_since_ms = outcome->time_ms;
}

bool run_stats_is_failing(const run_record *self)
{
    return self->failed_at.job > 0 && !is_before(self->failed_at, self->durable_at);
}

bool run_stats_is_exposed(const run_record *self)
{
    return self->ending == RUN_STATS_OPEN || self->ending == RUN_STATS_DIED;
}

const char *run_stats_ending_name(run_stats_ending how)
{
    static const char *const names[] = {
        [RUN_STATS_CLOSED] = "closed", [RUN_STATS_DIED] = "died", [RUN_STATS_STOPPED] = "stopped"};
    return names[how];
}
