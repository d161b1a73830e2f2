#include "common/repo/scratch.h"

#include <stdio.h>
#include <string.h>

#include "common/fs/lockfile.h"
#include "common/util/clock.h"
#include "common/util/forkguard.h"
#include "common/util/token.h"

#define WORK_PREFIX ".ckptd-work-"
#define PIN_PREFIX ".ckptd-pin-"
#define HIDDEN_PREFIX ".ckptd-gone-"
#define NAME_LOCK ".live"

/* With no lock to go by, what is older than the first was left behind. The second is for a lock
 * that was taken on another host, or in another container, and may not show here. */
enum { ABANDONED_AFTER_S = 3600, ABANDONED_ELSEWHERE_AFTER_S = 24 * 3600 };

static short_name fresh_name(const char *prefix)
{
    short_name name;
    snprintf(name.text, sizeof name.text, "%s%s", prefix, token_make().text);
    return name;
}

static bool is_of_kind(const char *name, const char *prefix)
{
    token ignored;
    return strncmp(name, prefix, strlen(prefix)) == 0 &&
           token_parse(name + strlen(prefix), &ignored);
}

ckptd_code scratch_begin(const folder *parent, scratch *made, ckptd_error *error)
{
    *made = (scratch){parent, fresh_name(WORK_PREFIX), FOLDER_CLOSED, -1};
    lock_owner owner;
    TRY(folder_make_in(parent, made->name.text, &made->opened, NULL, error));
    return lockfile_take(&made->opened, NAME_LOCK, &made->lock_fd, &owner, error);
}

void scratch_end(scratch *made)
{
    ckptd_error ignored;
    forkguard_close(&made->lock_fd); /* NFS would keep an open file under another name */
    folder_close(&made->opened);
    folder_remove(made->parent, made->name.text, &ignored);
}

short_name scratch_pin_name(void)
{
    return fresh_name(PIN_PREFIX);
}

ckptd_code scratch_hide(const folder *parent, const char *name, short_name *hidden,
                        ckptd_error *error)
{
    *hidden = fresh_name(HIDDEN_PREFIX);
    return folder_rename(parent, name, hidden->text, error);
}

ckptd_code scratch_discard(const folder *parent, const char *name, short_name *hidden,
                           ckptd_error *error)
{
    const ckptd_code code = scratch_hide(parent, name, hidden, error);
    if (code != CKPTD_OK) {
        *hidden = (short_name){""};
    }
    if (code == CKPTD_ERR_NO_SPACE || code == CKPTD_ERR_UNSUPPORTED) {
        return folder_remove(parent, name, error);
    }
    return code;
}

static bool is_older(const folder *parent, const char *name, time_t age_s)
{
    struct stat status;
    ckptd_error ignored;
    return folder_stat(parent, name, &status, &ignored) == CKPTD_OK &&
           status.st_mtim.tv_sec + age_s < (time_t)(clock_wall_ms() / 1000);
}

/* A lock is signed only once it is taken. Until then it would seem free, and the probe itself could
 * keep its owner from taking it. */
static bool is_abandoned(const folder *parent, const char *name)
{
    if (!is_of_kind(name, WORK_PREFIX)) {
        return is_of_kind(name, PIN_PREFIX) && is_older(parent, name, ABANDONED_AFTER_S);
    }
    const inner_path lock = name_in(name, NAME_LOCK);
    struct stat status;
    ckptd_error ignored;
    const bool is_signed =
        folder_stat(parent, lock.text, &status, &ignored) == CKPTD_OK && status.st_size > 0;
    lock_state state = LOCK_HELD;
    lock_owner owner;
    if ((!is_signed && !is_older(parent, name, ABANDONED_AFTER_S)) ||
        lockfile_probe(parent, lock.text, &state, &owner, &ignored) != CKPTD_OK) {
        return false;
    }
    if (state == LOCK_UNSURE) {
        return is_older(parent, name, ABANDONED_ELSEWHERE_AFTER_S);
    }
    return state != LOCK_HELD;
}

/* It is renamed first, so that no other process can bring a part of it back into sight. */
static ckptd_code delete_child(const folder *parent, const char *name, ckptd_error *error)
{
    short_name own;
    const ckptd_code code = scratch_discard(parent, name, &own, error);
    if (own.text[0] == '\0') {
        return code == CKPTD_ERR_NOT_FOUND ? CKPTD_OK : code;
    }
    TRY(folder_sync(parent, error));
    return folder_remove(parent, own.text, error);
}

ckptd_code scratch_sweep(const folder *parent, ckptd_error *error)
{
    folder_items children;
    TRY(folder_list(parent, &children, error));
    ckptd_code result = CKPTD_OK;
    for (size_t i = 0; i < children.count; i++) {
        const char *name = children.items[i].name;
        const bool is_hidden = is_of_kind(name, HIDDEN_PREFIX);
        ckptd_error failure;
        if ((is_hidden || is_abandoned(parent, name)) &&
            delete_child(parent, name, &failure) != CKPTD_OK && is_hidden) {
            *error = failure;
            result = error_code(error);
        }
    }
    folder_items_free(&children);
    return result;
}
