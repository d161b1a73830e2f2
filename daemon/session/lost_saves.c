#include "daemon/session/lost_saves.h"

#include <stdio.h>
#include <string.h>

void lost_saves_keep(lost_saves *all, const char *key, const ckptd_error *failure)
{
    snprintf(all->items[all->next].key, MESSAGE_RUN_KEY_BYTES, "%s", key);
    all->items[all->next].failure = *failure;
    all->next = (all->next + 1) % LOST_SAVES_KEPT;
}

void lost_saves_take(lost_saves *all, const char *key, ckptd_error *failure)
{
    failure->code = CKPTD_OK;
    for (unsigned age = 0; key[0] != '\0' && age < LOST_SAVES_KEPT; age++) {
        const unsigned at = (all->next + age) % LOST_SAVES_KEPT;
        if (strcmp(all->items[at].key, key) == 0) {
            all->items[at].key[0] = '\0';
            *failure = all->items[at].failure;
            error_format_prefix(failure, "a save of the last job was lost after its trainer died");
        }
    }
}
