#include "client/cli/args/options.h"

#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "common/util/size.h"
#include "common/util/text.h"

#define NUMBER "a number of up to 15 digits"
#define DURATION "a duration above 0, such as 90s, 30m or 1h30m"
#define POSITIVE "a number from 1, of up to 15 digits"

static bool parse_whole(const char *text, uint64_t *count)
{
    const char *rest = text_parse_count(text_skip_blanks(text), count);
    return rest != NULL && *text_skip_blanks(rest) == '\0';
}

/* To the library 0 means "not given", which is not what `--keep-last 0` says. */
static bool parse_positive(const char *text, uint64_t *count)
{
    return parse_whole(text, count) && *count > 0;
}

static bool set_step(arguments *args, const char *value)
{
    uint64_t step = 0;
    args->has_step = parse_whole(value, &step);
    args->step = (int64_t)step;
    return args->has_step;
}

static bool set_second_step(arguments *args, const char *value)
{
    uint64_t step = 0;
    args->has_second_step = parse_whole(value, &step);
    args->second_step = (int64_t)step;
    return args->has_second_step;
}

static bool set_rank(arguments *args, const char *value)
{
    return parse_whole(value, &args->rank);
}

static bool set_key(arguments *args, const char *value)
{
    args->key = value;
    return text_is_utf8(value, strlen(value));
}

static bool set_dtype(arguments *args, const char *value)
{
    static const struct {
        ckptd_dtype dtype;
        const char *short_name;
    } choices[] = {{CKPTD_FLOAT16, "fp16"},
                   {CKPTD_BFLOAT16, "bf16"},
                   {CKPTD_FLOAT32, "fp32"},
                   {CKPTD_FLOAT64, "fp64"}};
    for (size_t i = 0; i < COUNT_OF(choices); i++) {
        if (strcasecmp(value, ckptd_dtype_name(choices[i].dtype)) == 0 ||
            strcasecmp(value, choices[i].short_name) == 0) {
            args->dtype = choices[i].dtype;
            return true;
        }
    }
    return false;
}

static bool set_max_shard_size(arguments *args, const char *value)
{
    return text_parse_size(value, 0, &args->max_shard_bytes) && args->max_shard_bytes > 0;
}

static bool set_repair(arguments *args, const char *value)
{
    (void)value;
    args->repair = true;
    return true;
}

static bool set_force(arguments *args, const char *value)
{
    (void)value;
    args->force = true;
    return true;
}

static bool set_delete(arguments *args, const char *value)
{
    (void)value;
    args->deletes = true;
    return true;
}

static bool set_name(arguments *args, const char *value)
{
    args->name = value;
    return true;
}

static bool set_socket(arguments *args, const char *value)
{
    args->socket_path = value;
    return true;
}

static bool set_keep_last(arguments *args, const char *value)
{
    return parse_positive(value, &args->pruning.keep_last);
}

static bool set_keep_every(arguments *args, const char *value)
{
    return parse_positive(value, &args->pruning.keep_every);
}

/* It is read from the right, since a metric's name may hold colons. */
static bool set_keep_best(arguments *args, const char *value)
{
    ckptd_prune_options *pruning = &args->pruning;
    char text[2 * CKPTD_MAX_KEY_BYTES];
    if ((size_t)snprintf(text, sizeof text, "%s", value) >= sizeof text) {
        return false;
    }
    char *colon = strrchr(text, ':');
    if (colon != NULL && parse_positive(colon + 1, &pruning->keep_best)) {
        *colon = '\0';
        colon = strrchr(text, ':');
    } else {
        pruning->keep_best = 1;
    }
    if (colon == NULL || colon == text || colon - text > CKPTD_MAX_KEY_BYTES) {
        return false;
    }
    *colon = '\0';
    memcpy(args->best_metric, text, strlen(text) + 1);
    pruning->best_metric = args->best_metric;
    const char *mode = text_trim(colon + 1);
    pruning->best_mode = strcasecmp(mode, "max") == 0 ? CKPTD_MAX : CKPTD_MIN;
    return pruning->best_mode == CKPTD_MAX || strcasecmp(mode, "min") == 0;
}

static bool set_lineage(arguments *args, const char *value)
{
    return parse_positive(value, &args->pruning.lineage);
}

static bool set_dry_run(arguments *args, const char *value)
{
    (void)value;
    args->pruning.dry_run = 1;
    return true;
}

static bool set_json(arguments *args, const char *value)
{
    (void)value;
    args->json = true;
    return true;
}

static bool set_all(arguments *args, const char *value)
{
    (void)value;
    args->all = true;
    return true;
}

static bool set_check(arguments *args, const char *value)
{
    (void)value;
    args->check = true;
    return true;
}

static bool set_stop(arguments *args, const char *value)
{
    (void)value;
    args->stop = true;
    return true;
}

static bool set_max_age(arguments *args, const char *value)
{
    return text_parse_duration(value, &args->max_age_ms) && args->max_age_ms > 0;
}

static bool set_timeout(arguments *args, const char *value)
{
    return text_parse_duration(value, &args->timeout_ms) && args->timeout_ms > 0;
}

static bool set_interval(arguments *args, const char *value)
{
    return text_parse_duration(value, &args->interval_ms) && args->interval_ms > 0;
}

const option_spec option_specs[] = {
    {"step", TAKES_STEP, "N", "only step N; a step saved twice means its later commit", NUMBER,
     set_step, false},
    {"step", TAKES_EXPORTING, "N", "default: the latest checkpoint", NUMBER, set_step, false},
    {"key", TAKES_EXPORTING, "KEY", "the key path of a model or submodule; default: the only model",
     "a key path in UTF-8", set_key, false},
    {"dtype", TAKES_EXPORTING, "float16|bfloat16|float32|float64",
     "convert floating-point tensors; default: as stored", "float16, bfloat16, float32 or float64",
     set_dtype, false},
    {"max-shard-size", TAKES_EXPORTING, "SIZE", "split the weights past this size; default: 5GiB",
     "a size, such as 500MB or 2GiB", set_max_shard_size, false},
    {"force", TAKES_EXPORTING, NULL, "replace an earlier export", NULL, set_force, false},
    {"step", TAKES_IMPORTING, "N", "the step of the new checkpoint", NUMBER, set_step, true},
    {"key", TAKES_IMPORTING, "KEY", "the key path of the model in the state; default: model",
     "a key path in UTF-8", set_key, false},
    {"force", TAKES_IMPORTING, NULL, "add it to a run that has checkpoints, as its latest", NULL,
     set_force, false},
    {"name", TAKES_IMPORTING, "NAME", "of its folder; default: like 000001-step-0", "a name",
     set_name, false},
    {"step", TAKES_REMOVING, "N", "remove step N of the run", NUMBER, set_step, false},
    {"force", TAKES_REMOVING, NULL, "also a kept or the last checkpoint; ignore what is not there",
     NULL, set_force, false},
    {"step", TAKES_COPYING | TAKES_LABELLING, "N", "default: the latest checkpoint", NUMBER,
     set_step, false},
    {"force", TAKES_COPYING, NULL, "replace a checkpoint that has the copy's path", NULL, set_force,
     false},
    {"delete", TAKES_LABELLING, NULL, "remove the label, and leave its checkpoint", NULL,
     set_delete, false},
    {"step-a", TAKES_COMPARING, "N", "the step of A; default: its latest", NUMBER, set_step, false},
    {"step-b", TAKES_COMPARING, "N", "the step of B; default: its latest", NUMBER, set_second_step,
     false},
    {"rank", TAKES_COMPARING, "N", "whose per-rank tensors to compare; default: 0", NUMBER,
     set_rank, false},
    {"socket", TAKES_SOCKET, "PATH", "default: $CKPTD_SOCKET, else the service's, else this user's",
     "a path", set_socket, false},
    {"keep-last", TAKES_PRUNING, "N", "keep the newest N", POSITIVE, set_keep_last, false},
    {"keep-every", TAKES_PRUNING, "N", "keep steps that are multiples of N", POSITIVE,
     set_keep_every, false},
    {"keep-best", TAKES_PRUNING, "METRIC:min|max[:N]", "keep the best N by a metric; default: 1",
     "METRIC:min or METRIC:max, and then perhaps :N", set_keep_best, false},
    {"lineage", TAKES_PRUNING, "N", "prune this lineage; default: the latest checkpoint's",
     POSITIVE, set_lineage, false},
    {"dry-run", TAKES_PRUNING | TAKES_REMOVING, NULL, "only say what would be removed", NULL,
     set_dry_run, false},
    {"repair", TAKES_REPAIR, NULL, "mend a damaged file from an intact copy in the run", NULL,
     set_repair, false},
    {"all", TAKES_ALL, NULL, "every daemon on this node", NULL, set_all, false},
    {"check", TAKES_CHECKING, NULL, "exit with 1 for a failed or overdue run", NULL, set_check,
     false},
    {"max-age", TAKES_AGE, "TIME", "a run is overdue this long after its last durable save",
     DURATION, set_max_age, false},
    {"interval", TAKES_INTERVAL, "TIME", "between updates; default: 1s", DURATION, set_interval,
     false},
    {"stop", TAKES_STOPPING, NULL, "then stop the daemon", NULL, set_stop, false},
    {"timeout", TAKES_TIMEOUT, "TIME", "give up after this long", DURATION, set_timeout, false},
    {"timeout", TAKES_STEP_TIMEOUT, "TIME", "give up on a step that takes this long; default: 30s",
     DURATION, set_timeout, false},
    {"json", TAKES_JSON, NULL, "print one JSON object", NULL, set_json, false},
};

const size_t option_count = COUNT_OF(option_specs);
_Static_assert(COUNT_OF(option_specs) <= MAX_OPTIONS, "MAX_OPTIONS is too low");
