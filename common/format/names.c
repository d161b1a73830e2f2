#include "common/format/names.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "common/util/text.h"

entry_name name_entry(const char *name)
{
    entry_name copy;
    snprintf(copy.text, sizeof copy.text, "%s", name);
    return copy;
}

short_name name_checkpoint(uint64_t commit, int64_t step)
{
    short_name name;
    snprintf(name.text, sizeof name.text, "%06" PRIu64 NAME_STEP_INFIX "%" PRId64, commit, step);
    return name;
}

bool name_parse_checkpoint(const char *name, uint64_t *commit, int64_t *step)
{
    uint64_t number = 0;
    const char *rest = text_parse_count(name, commit);
    if (rest == NULL || strncmp(rest, NAME_STEP_INFIX, strlen(NAME_STEP_INFIX)) != 0 ||
        text_parse_count(rest + strlen(NAME_STEP_INFIX), &number) == NULL) {
        return false;
    }
    *step = (int64_t)number;
    return *commit > 0 && strcmp(name, name_checkpoint(*commit, *step).text) == 0;
}

short_name name_index(uint32_t rank)
{
    short_name name;
    snprintf(name.text, sizeof name.text, "rank-%05" PRIu32 ".jsonl", rank);
    return name;
}

short_name name_pack(uint32_t rank, uint32_t pack)
{
    short_name name;
    snprintf(name.text, sizeof name.text, "rank-%05" PRIu32 "-%05" PRIu32 ".pack", rank, pack);
    return name;
}

short_name name_number(uint64_t number)
{
    short_name name;
    snprintf(name.text, sizeof name.text, "%" PRIu64, number);
    return name;
}

short_name name_epoch_path(uint64_t epoch, bool fenced)
{
    short_name name;
    snprintf(name.text, sizeof name.text, NAME_PENDING "/%" PRIu64 "%s", epoch,
             fenced ? NAME_FENCED_SUFFIX : "");
    return name;
}

bool name_parse_number(const char *name, const char *suffix, uint64_t *number)
{
    const char *rest = text_parse_count(name, number);
    return rest != NULL && name[0] != '0' && strcmp(rest, suffix) == 0;
}

inner_path name_in(const char *parent, const char *name)
{
    inner_path path;
    snprintf(path.text, sizeof path.text, "%s/%s", parent, name);
    return path;
}

short_name name_rendezvous(int64_t step, uint64_t repeat)
{
    short_name name;
    snprintf(name.text, sizeof name.text, "step-%" PRId64 "-%" PRIu64, step, repeat);
    return name;
}

bool name_parse_rendezvous(const char *name, int64_t *step, uint64_t *repeat)
{
    uint64_t number = 0;
    const char *rest = strncmp(name, "step-", strlen("step-")) == 0
                           ? text_parse_count(name + strlen("step-"), &number)
                           : NULL;
    *step = (int64_t)number;
    return rest != NULL && *rest == '-' && text_parse_count(rest + 1, repeat) != NULL &&
           strcmp(name, name_rendezvous(*step, *repeat).text) == 0;
}

bool name_parse_index(const char *name, uint32_t *rank)
{
    uint64_t number = 0;
    const bool parsed = strncmp(name, "rank-", strlen("rank-")) == 0 &&
                        text_parse_count(name + strlen("rank-"), &number) != NULL;
    *rank = (uint32_t)number;
    return parsed && strcmp(name, name_index(*rank).text) == 0;
}
