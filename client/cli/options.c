#include "client/cli/options.h"

#include <string.h>

#include "proto/base/text.h"

#define POSITIVE "a number from 1, of up to 15 digits"

static bool parse_whole(const char *text, uint64_t *count)
{
    const char *rest = text_parse_count(text, count);
    return rest != NULL && *rest == '\0';
}

/* To the library 0 means "not given", which is not what `--keep-last 0` says. */
static bool parse_positive(const char *text, uint64_t *count)
{
    return parse_whole(text, count) && *count > 0;
}

static bool set_step(arguments *given, const char *value)
{
    uint64_t step = 0;
    given->has_step = parse_whole(value, &step);
    given->step = (int64_t)step;
    return given->has_step;
}

static bool set_socket(arguments *given, const char *value)
{
    given->socket_path = value;
    return true;
}

static bool set_keep_last(arguments *given, const char *value)
{
    return parse_positive(value, &given->pruning.keep_last);
}

static bool set_keep_every(arguments *given, const char *value)
{
    return parse_positive(value, &given->pruning.keep_every);
}

/* It is read from the right, since a metric's name may hold colons. */
static bool set_keep_best(arguments *given, const char *value)
{
    enum { MODE_BYTES = sizeof ":min" - 1 };
    ckptd_prune_options *pruning = &given->pruning;
    const char *colon = strrchr(value, ':');
    size_t length = strlen(value);
    if (colon != NULL && parse_positive(colon + 1, &pruning->keep_best)) {
        length = (size_t)(colon - value);
    } else {
        pruning->keep_best = 1;
    }
    if (length <= MODE_BYTES || length - MODE_BYTES > CKPTD_MAX_KEY_BYTES) {
        return false;
    }
    length -= MODE_BYTES;
    memcpy(given->best_metric, value, length);
    given->best_metric[length] = '\0';
    pruning->best_metric = given->best_metric;
    pruning->best_mode = strncmp(value + length, ":max", MODE_BYTES) == 0 ? CKPTD_MAX : CKPTD_MIN;
    return pruning->best_mode == CKPTD_MAX || strncmp(value + length, ":min", MODE_BYTES) == 0;
}

static bool set_lineage(arguments *given, const char *value)
{
    return parse_positive(value, &given->pruning.lineage);
}

static bool set_dry_run(arguments *given, const char *value)
{
    (void)value;
    given->pruning.dry_run = 1;
    return true;
}

static bool set_json(arguments *given, const char *value)
{
    (void)value;
    given->json = true;
    return true;
}

const option_spec option_specs[] = {
    {"step", TAKES_STEP, "N", "only step N; a step saved twice means its later commit",
     "a number of up to 15 digits", set_step},
    {"socket", TAKES_SOCKET, "PATH", "default: $CKPTD_SOCKET, else the service's, else this user's",
     "a path", set_socket},
    {"keep-last", TAKES_PRUNING, "N", "keep the newest N", POSITIVE, set_keep_last},
    {"keep-every", TAKES_PRUNING, "N", "keep steps that are multiples of N", POSITIVE,
     set_keep_every},
    {"keep-best", TAKES_PRUNING, "METRIC:min|max[:N]", "keep the best N by a metric; default: 1",
     "METRIC:min or METRIC:max, and then perhaps :N", set_keep_best},
    {"lineage", TAKES_PRUNING, "N", "prune this lineage; default: the latest checkpoint's",
     POSITIVE, set_lineage},
    {"dry-run", TAKES_PRUNING, NULL, "only say what would be removed", NULL, set_dry_run},
    {"json", TAKES_JSON, NULL, "print one JSON object", NULL, set_json},
};
