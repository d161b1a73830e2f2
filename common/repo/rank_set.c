#include "common/repo/rank_set.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/format/names.h"
#include "common/util/clock.h"

/* The commit removes it with the other drafts. */
#define NAME_RANK_0_MARK FILE_DRAFT_PREFIX "rank-0"

ckptd_code rank_set_read(const folder *epoch, const char *save_name, uint32_t ranks,
                         rank_set *written, ckptd_error *error)
{
    *written = (rank_set){ranks, ranks, calloc(ranks, sizeof(bool))};
    if (written->present == NULL) {
        return error_no_memory(error);
    }
    folder save;
    folder_items list;
    TRY(folder_open_in(epoch, save_name, &save, error));
    const ckptd_code code = folder_list(&save, &list, error);
    folder_close(&save);
    TRY(code);
    for (size_t i = 0; i < list.count; i++) {
        uint32_t rank = 0;
        const char *name = list.items[i].name;
        const bool is_part = strcmp(name, NAME_RANK_0_MARK) == 0 || name_parse_index(name, &rank);
        if (is_part && rank < ranks && !written->present[rank]) {
            written->present[rank] = true;
            written->missing--;
        }
    }
    folder_items_free(&list);
    return CKPTD_OK;
}

ckptd_code rank_set_mark_rank_0(const folder *capture, ckptd_error *error)
{
    struct stat status;
    const ckptd_code code = folder_stat(capture, NAME_RANK_0_MARK, &status, error);
    if (code != CKPTD_ERR_NOT_FOUND) {
        return code;
    }
    return file_put(capture, NAME_RANK_0_MARK, "", 0, false, error);
}

void rank_set_free(rank_set *written)
{
    free(written->present);
    written->present = NULL;
}

rank_set_text rank_set_describe(const rank_set *written, bool present)
{
    rank_set_text out;
    const size_t room = sizeof out.text;
    const uint32_t count = present ? written->ranks - written->missing : written->missing;
    size_t used = (size_t)snprintf(out.text, room, count == 1 ? "rank" : "ranks");
    const char *joint = " ";
    for (uint32_t first = 0, end = 0; first < written->ranks; first = end + 1) {
        for (end = first; end < written->ranks && written->present[end] == present; end++) {
        }
        if (end > first && used + 48 > room) {
            snprintf(out.text + used, room - used, " ... (%u in all)", count);
            break;
        }
        if (end > first) {
            used += (size_t)snprintf(out.text + used, room - used, "%s%u", joint, first);
            if (end > first + 1) {
                used += (size_t)snprintf(out.text + used, room - used, "-%u", end - 1);
            }
            joint = ", ";
        }
    }
    return out;
}

uint64_t rank_set_fingerprint(const folder *epoch, const char *save_name)
{
    ckptd_error ignored;
    folder save;
    folder_items list;
    if (folder_open_in(epoch, save_name, &save, &ignored) != CKPTD_OK) {
        return 0;
    }
    uint64_t sum = 1;
    if (folder_list(&save, &list, &ignored) == CKPTD_OK) {
        for (size_t i = 0; i < list.count; i++) {
            struct stat status;
            if (folder_stat(&save, list.items[i].name, &status, &ignored) == CKPTD_OK) {
                sum += (uint64_t)status.st_size + (uint64_t)status.st_mtim.tv_sec * NS_PER_S +
                       (uint64_t)status.st_mtim.tv_nsec;
            }
        }
        folder_items_free(&list);
    }
    folder_close(&save);
    return sum;
}
