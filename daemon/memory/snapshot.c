#include "daemon/memory/snapshot.h"

#include <assert.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/util/size.h"
#include "common/util/state_machine.h"

static const state_row rows[] = {
    [SNAPSHOT_HELD] = {"held", STATE_BIT(SNAPSHOT_CACHED) | STATE_BIT(SNAPSHOT_RELEASED)},
    [SNAPSHOT_CACHED] = {"cached", STATE_BIT(SNAPSHOT_HANDED_BACK) | STATE_BIT(SNAPSHOT_RELEASED)},
    [SNAPSHOT_HANDED_BACK] = {"handed back",
                              STATE_BIT(SNAPSHOT_CACHED) | STATE_BIT(SNAPSHOT_RELEASED)},
    [SNAPSHOT_RELEASED] = {"released", 0},
};
static const state_machine life = {"snapshot", rows, COUNT_OF(rows)};

static void close_and_free(pool_task *task, unsigned worker)
{
    (void)worker;
    snapshot *self = CONTAINER_OF(task, snapshot, closing);
    close(self->slot.fd);
    free(self);
}

snapshot *snapshot_create(const snapshot_slot *slot, pool *closer)
{
    assert(slot->fd >= 0);
    snapshot *self = malloc(sizeof *self);
    if (self == NULL) {
        close(slot->fd);
        return NULL;
    }
    *self = (snapshot){SNAPSHOT_HELD, *slot, closer, {.run = close_and_free}};
    return self;
}

void snapshot_move(snapshot *self, snapshot_state to)
{
    assert(to != SNAPSHOT_RELEASED);
    STATE_MOVE(&life, self->state, to);
}

void snapshot_release(snapshot **owned)
{
    snapshot *self = *owned;
    if (self == NULL) {
        return;
    }
    *owned = NULL;
    STATE_MOVE(&life, self->state, SNAPSHOT_RELEASED);
    pool_submit(self->closer, &self->closing);
}
