#include "tests/crash/wrapper.h"

#include <assert.h>
#include <string.h>

/* This program's, in the same order as in shared->wrappers[own_side]. */
static struct {
    const char *name;
    void *address;
    atomic_bool has_fired;
} own[MAX_WRAPPERS];
static size_t own_count;

void wrapper_register(const char *name, void *address)
{
    assert(own_count < MAX_WRAPPERS && strlen(name) < sizeof shared->wrappers[0][0].name);
    own[own_count].name = name;
    own[own_count++].address = address;
}

void wrapper_publish_all(void)
{
    for (size_t i = 0; i < own_count; i++) {
        wrapper_record *entry = &shared->wrappers[own_side][i];
        memcpy(entry->name, own[i].name, strlen(own[i].name));
        if (own[i].has_fired) {
            entry->has_fired = true;
        }
    }
}

/* The compiler calls these two around each function of an instrumented file. */
void __cyg_profile_func_enter(void *function, void *caller);
void __cyg_profile_func_exit(void *function, void *caller);

void __cyg_profile_func_enter(void *function, void *caller)
{
    (void)caller;
    for (size_t i = 0; i < own_count; i++) {
        if (own[i].address == function && !own[i].has_fired) {
            own[i].has_fired = true;
            if (shared != NULL) {
                shared->wrappers[own_side][i].has_fired = true;
            }
        }
    }
}

void __cyg_profile_func_exit(void *function, void *caller)
{
    (void)function;
    (void)caller;
}

static bool has_fired_anywhere(const char *name)
{
    for (side where = SIDE_DAEMON; where < SIDE_COUNT; where++) {
        for (size_t i = 0; i < MAX_WRAPPERS; i++) {
            const wrapper_record *entry = &shared->wrappers[where][i];
            if (entry->has_fired && strcmp(entry->name, name) == 0) {
                return true;
            }
        }
    }
    return false;
}

bool wrapper_check_all_fired(void)
{
    EXPECT(shared->wrappers[SIDE_DAEMON][0].name[0] != '\0', "no daemon listed its wrappers");
    for (side where = SIDE_DAEMON; where < SIDE_COUNT; where++) {
        for (size_t i = 0; i < MAX_WRAPPERS; i++) {
            const char *name = shared->wrappers[where][i].name;
            EXPECT(name[0] == '\0' || has_fired_anywhere(name), "the wrapper of %s never fired",
                   name);
        }
    }
    return true;
}
