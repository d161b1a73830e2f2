#include "common/repo/missing_ranks.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "common/format/names.h"
#include "common/repo/marker_file.h"
#include "common/util/text.h"

#define LEFT_PREFIX "left-"

static short_name name_left(uint32_t rank)
{
    short_name name;
    snprintf(name.text, sizeof name.text, LEFT_PREFIX "%u", rank);
    return name;
}

void missing_ranks_declare(const folder *epoch, uint32_t rank, int64_t highest_step)
{
    json_out marker = json_begin();
    json_add_count(&marker, marker.root, "steps_below", (uint64_t)(highest_step + 1));
    ckptd_error ignored;
    marker_file_write(epoch, name_left(rank).text, &marker, &ignored);
}

void missing_ranks_retract(const folder *epoch, uint32_t rank)
{
    ckptd_error ignored;
    folder_remove(epoch, name_left(rank).text, &ignored);
}

/* The marker may be seen before the rank's last part is, so it counts only for later steps. */
static ckptd_code check_left(const folder *epoch, const char *name, const save_meta *meta,
                             const rank_set *written, ckptd_error *error)
{
    uint64_t rank = 0;
    cJSON *marker = NULL;
    if (text_parse_count(name + strlen(LEFT_PREFIX), &rank) == NULL || rank >= written->ranks ||
        written->present[rank] || marker_file_read(epoch, name, &marker, error) != CKPTD_OK) {
        return CKPTD_OK;
    }
    json_in in = {CKPTD_ERR_DAMAGED, error, CKPTD_OK};
    const uint64_t steps_below = json_count(&in, marker, "steps_below");
    cJSON_Delete(marker);
    if (in.code != CKPTD_OK || (uint64_t)meta->step < steps_below) {
        return CKPTD_OK;
    }
    return error_set(error, CKPTD_ERR_RANKS,
                     "rank %" PRIu64
                     " closed the run or died without saving this step; there is no "
                     "part from %s. Every rank must call save",
                     rank, rank_set_describe(written, false).text);
}

/* A daemon writes no part while its last one awaits the outcome. So if two saves each hold a rank
 * that the other lacks, neither can finish, and the earlier one gives way. */
static ckptd_code check_later(const folder *epoch, const char *name, int64_t step,
                              const rank_set *written, ckptd_error *error)
{
    rank_set other;
    bool stuck = false;
    if (rank_set_read(epoch, name, written->ranks, &other, error) == CKPTD_OK) {
        for (uint32_t rank = 0; rank < written->ranks; rank++) {
            stuck |= other.present[rank] && !written->present[rank];
        }
    }
    if (stuck) {
        error_format(error, CKPTD_ERR_RANKS,
                     "%s saved this step, but %s went on to step %" PRId64
                     " without it. Every rank must save the same steps",
                     rank_set_describe(written, true).text, rank_set_describe(&other, true).text,
                     step);
    }
    rank_set_free(&other);
    return stuck ? CKPTD_ERR_RANKS : CKPTD_OK;
}

ckptd_code missing_ranks_check(const folder *epoch, const save_meta *meta, const rank_set *written,
                               ckptd_error *error)
{
    folder_items list;
    TRY(folder_list(epoch, &list, error));
    ckptd_code code = CKPTD_OK;
    for (size_t i = 0; code == CKPTD_OK && i < list.count; i++) {
        const char *name = list.items[i].name;
        int64_t step = 0;
        uint64_t repeat = 0;
        if (strncmp(name, LEFT_PREFIX, strlen(LEFT_PREFIX)) == 0) {
            code = check_left(epoch, name, meta, written, error);
        } else if (name_parse_rendezvous(name, &step, &repeat) &&
                   (step > meta->step || (step == meta->step && repeat > meta->repeat))) {
            code = check_later(epoch, name, step, written, error);
        }
    }
    folder_items_free(&list);
    return code;
}
