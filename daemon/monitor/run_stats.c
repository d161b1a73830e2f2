#include "daemon/monitor/run_stats.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/clock.h"
#include "daemon/monitor/prometheus.h"

static run_stats *unlist(run_stats_list *all, size_t index)
{
    run_stats *taken = all->items[index];
    all->count--;
    for (size_t i = index; i < all->count; i++) {
        all->items[i] = all->items[i + 1];
    }
    return taken;
}

static void discard(run_stats *old)
{
    free(old->label);
    free(old);
}

static bool has_twin(const run_stats_list *all, const run_stats *self)
{
    for (size_t i = 0; i < all->count; i++) {
        const run_stats *other = all->items[i];
        if (other->rank == self->rank && other->twin == self->twin &&
            strcmp(other->label, self->label) == 0) {
            return true;
        }
    }
    return false;
}

static run_stats *create(run_stats_list *all, const char *key, const char *path, uint32_t rank)
{
    const size_t path_bytes = strlen(path) + 1;
    run_stats *self = calloc(1, sizeof *self + path_bytes);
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
        !array_make_room((void *)&all->items, all->count, &all->capacity, sizeof(run_stats *))) {
        discard(self);
        return NULL;
    }
    all->items[all->count++] = self;
    return self;
}

/* A key is the rank, a colon, and what names the directory. */
static bool is_in_directory(const run_stats *self, const char *key, const char *path)
{
    return key[0] != '\0' && strcmp(strchrnul(self->key, ':'), strchrnul(key, ':')) == 0 &&
           strcmp(self->path, path) == 0;
}

run_stats *run_stats_open(run_stats_list *all, const char *key, const char *path, uint32_t rank,
                          uint32_t ranks)
{
    run_stats *self = NULL;
    for (size_t i = all->count; i-- > 0;) {
        run_stats *each = all->items[i];
        if (is_in_directory(each, key, path) && each->rank == rank) {
            self = each;
        } else if (is_in_directory(each, key, path) && each->rank >= ranks &&
                   each->ending != RUN_STATS_OPEN) {
            discard(unlist(all, i)); /* the job has shrunk, so nobody will carry it on */
        }
    }
    if (self == NULL) {
        self = create(all, key, path, rank);
    }
    if (self == NULL) {
        return NULL;
    }
    self->opened_ms = clock_ms();
    if (!run_stats_is_exposed(self)) {
        self->unsaved_since_ms = self->opened_ms;
    }
    self->ending = RUN_STATS_OPEN;
    self->ranks = ranks;
    self->generation++;
    return self;
}

/* Many short runs that went well must not push a failure out of sight. */
static void trim(run_stats_list *all)
{
    size_t ended_count = 0;
    size_t oldest = 0;
    size_t oldest_fine = SIZE_MAX;
    for (size_t i = all->count; i-- > 0;) {
        const run_stats *each = all->items[i];
        if (each->ending != RUN_STATS_OPEN) {
            ended_count++;
            oldest = i;
            if (each->ending != RUN_STATS_DIED && !run_stats_is_failing(each)) {
                oldest_fine = i;
            }
        }
    }
    if (ended_count > RUN_STATS_MAX_ENDED) {
        discard(unlist(all, oldest_fine < all->count - 1 ? oldest_fine : oldest));
    }
}

void run_stats_end(run_stats_list *all, run_stats *self, run_stats_ending how)
{
    assert(self->ending == RUN_STATS_OPEN && how != RUN_STATS_OPEN);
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

void run_stats_expire(run_stats_list *all)
{
    const uint64_t now_ms = clock_ms();
    for (size_t i = all->count; i-- > 0;) {
        const run_stats *each = all->items[i];
        if (each->ending != RUN_STATS_OPEN && now_ms - each->ended_ms >= RUN_STATS_KEPT_MS) {
            discard(unlist(all, i));
        }
    }
}

void run_stats_free_all(run_stats_list *all)
{
    for (size_t i = 0; i < all->count; i++) {
        discard(all->items[i]);
    }
    free((void *)all->items);
    *all = (run_stats_list){0};
}

static bool is_before(run_stats_position one, run_stats_position other)
{
    if (one.generation != other.generation) {
        return one.generation < other.generation;
    }
    return one.sequence < other.sequence;
}

void run_stats_add_outcome(run_stats *self, run_stats_position at, const run_stats_outcome *outcome)
{
    self->history[self->outcome_count++ % RUN_STATS_HISTORY] = *outcome;
    if (outcome->code != CKPTD_OK) {
        if (is_before(self->failed_at, at)) {
            self->failed_at = at;
        }
        return;
    }
    if (is_before(self->durable_at, at)) {
        self->durable_at = at;
    }
    self->last_durable = *outcome;
    self->unsaved_since_ms = outcome->time_ms;
}

bool run_stats_is_failing(const run_stats *self)
{
    return self->failed_at.generation > 0 && !is_before(self->failed_at, self->durable_at);
}

bool run_stats_is_exposed(const run_stats *self)
{
    return self->ending == RUN_STATS_OPEN || self->ending == RUN_STATS_DIED;
}

const char *run_stats_ending_name(run_stats_ending how)
{
    static const char *const names[] = {
        [RUN_STATS_CLOSED] = "closed", [RUN_STATS_DIED] = "died", [RUN_STATS_STOPPED] = "stopped"};
    return names[how];
}
