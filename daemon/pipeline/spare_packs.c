#include "daemon/pipeline/spare_packs.h"

#include <inttypes.h>
#include <stdio.h>

static short_name folder_name(uint32_t rank)
{
    short_name name;
    snprintf(name.text, sizeof name.text, "spare-%" PRIu32, rank);
    return name;
}

void spare_packs_open(const folder *epoch, uint32_t rank, folder *spares)
{
    ckptd_error ignored;
    if (folder_open_in(epoch, folder_name(rank).text, spares, &ignored) != CKPTD_OK) {
        spares->fd = -1;
    }
}

short_name spare_packs_name(const file_record *pack)
{
    short_name name;
    snprintf(name.text, sizeof name.text, "%s", hash_to_text(pack->hash).text);
    return name;
}

void spare_packs_add(const folder *epoch, uint32_t rank, const folder *from, const char *name,
                     const file_record *pack)
{
    folder spares;
    ckptd_error ignored;
    if (folder_make_in(epoch, folder_name(rank).text, &spares, NULL, &ignored) == CKPTD_OK) {
        folder_hard_link(from, name, &spares, spare_packs_name(pack).text);
        folder_close(&spares);
    }
}

void spare_packs_drop(const folder *epoch, uint32_t rank)
{
    ckptd_error ignored;
    folder_remove(epoch, folder_name(rank).text, &ignored);
}
