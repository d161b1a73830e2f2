/* ckptctl drain. */
#include "client/cli/node/health.h"
#include "client/cli/node/reply_fields.h"
#include "client/cli/ui/output.h"
#include "common/util/clock.h"

enum { REMINDER_MS = 10000 };

/* The answer to status tells a daemon that is busy writing from one that hangs. */
#define STATUS "{\"op\":\"status\"}\n"
#define DRAIN STATUS "{\"op\":\"drain\"}\n"
#define DRAIN_AND_STOP STATUS "{\"op\":\"drain\",\"stop\":true}\n"

static void warn_of_failures(const cJSON *status, const char *list)
{
    for (const cJSON *run = field_first(status, list); run != NULL; run = run->next) {
        if (field_flag(run, "failing")) {
            output_complain_of("before the drain, %s%s had failed: %s", field_text(run, "path"),
                               field_rank(run).text,
                               field_text(field(run, "last_error"), "message"));
        }
    }
}

/* Waits for the reply or, with no place for one, for the daemon to hang up. */
static ckptd_code await(dialogue *talk, uint64_t began_ms, uint64_t limit_ms, cJSON **reply,
                        ckptd_error *error)
{
    const char *what = reply != NULL ? "finish its saves" : "stop";
    const char *path = talk->place.socket.sun_path;
    for (;;) {
        const uint64_t left_ms = limit_ms - size_min(limit_ms, clock_ms() - began_ms);
        const uint64_t slice_ms = size_min(left_ms, REMINDER_MS);
        cJSON *unasked = NULL;
        const ckptd_code code = reply != NULL ? client_reply(talk, slice_ms, reply, error)
                                              : client_next(talk, slice_ms, &unasked, error);
        cJSON_Delete(unasked);
        if (code != CKPTD_ERR_TIMEOUT || talk->input.ended) {
            return code;
        }
        if (left_ms <= REMINDER_MS) {
            return error_set(error, CKPTD_ERR_TIMEOUT,
                             "the daemon on %s did not %s within %s; it goes on trying", path, what,
                             text_duration(limit_ms).text);
        }
        output_complain_of("waiting for the daemon on %s to %s (%s so far): see `ckptctl status`",
                           path, what, text_duration(clock_ms() - began_ms).text);
    }
}

static ckptd_code drain(dialogue *talk, const arguments *given, cJSON **reply, ckptd_error *error)
{
    const uint64_t began_ms = clock_ms();
    const uint64_t limit_ms = given->timeout_ms != 0 ? given->timeout_ms : CLIENT_NO_LIMIT;
    cJSON *status = NULL;
    TRY(client_reply(talk, given->timeout_ms != 0 ? limit_ms : CLIENT_USUAL_TIMEOUT_MS, &status,
                     error));
    warn_of_failures(status, "runs");
    warn_of_failures(status, "ended");
    cJSON_Delete(status);
    TRY(await(talk, began_ms, limit_ms, reply, error));
    return given->stop ? await(talk, began_ms, limit_ms, NULL, error) : CKPTD_OK;
}

/* It deletes the reply. */
static exit_status report(cJSON *reply, const arguments *given)
{
    const uint64_t durable = field_count(reply, "saves_durable");
    const uint64_t failed = field_count(reply, "saves_failed");
    for (const cJSON *save = field_first(reply, "failed"); save != NULL; save = save->next) {
        output_complain_of("step %s of %s%s failed: %s", field_digits(save, "step").text,
                           field_text(save, "path"), field_rank(save).text,
                           field_text(field(save, "error"), "message"));
    }
    if (given->json) {
        cJSON_ReplaceItemInObjectCaseSensitive(reply, "ok", cJSON_CreateBool(failed == 0));
        output_json(reply);
    } else {
        printf("%" PRIu64 " save%s made durable, %" PRIu64 " failed%s\n", durable,
               output_plural(durable), failed, given->stop ? "; the daemon has stopped" : "");
        cJSON_Delete(reply);
    }
    return failed == 0 ? EXIT_FINE : EXIT_FAILED;
}

/* A daemon that ended in order had written everything. One that was killed may not have. */
static exit_status report_absence(const address *place, const arguments *given, ckptd_error *error)
{
    if (health_of_daemon(&(answer){.place = *place, .error = *error}) == DAEMON_STALE) {
        error_format_suffix(error, ": it was killed, and may have lost saves");
        return discovery_failure(given, error);
    }
    if (given->json) {
        puts("{\"ok\":true,\"saves_durable\":0,\"saves_failed\":0,\"failed\":[],\"stopping\":"
             "false}");
    }
    output_complain_of("nothing to drain: %s", error->message);
    return EXIT_FINE;
}

static exit_status run_drain(const arguments *given)
{
    address place;
    ckptd_error error;
    if (address_resolve(given->socket_path, &place, &error) != CKPTD_OK) {
        return output_failure(given, &error);
    }
    dialogue talk;
    cJSON *reply = NULL;
    ckptd_code code = client_begin(&talk, &place, given->stop ? DRAIN_AND_STOP : DRAIN, &error);
    if (code == CKPTD_OK) {
        code = drain(&talk, given, &reply, &error);
    }
    client_end(&talk);
    if (code == CKPTD_OK) {
        return report(reply, given);
    }
    cJSON_Delete(reply);
    return code == CKPTD_ERR_NOT_FOUND ? report_absence(&place, given, &error)
                                       : output_failure(given, &error);
}

const command command_drain = {
    .name = "drain",
    .summary = "Wait until the daemon's saves are on disk",
    .details =
        "Saves that are only in memory are written too. Trainers go on, and their later saves are\n"
        "not awaited. It waits as long as the writing takes, unless --timeout is given. The exit\n"
        "status is 1 if one of those saves fails, or the daemon hangs or was killed. With no\n"
        "daemon there is nothing to drain, and it is 0.\n"
        "\nExamples:\n"
        "  ckptctl drain\n"
        "  ckptctl drain --stop --timeout 10m\n",
    .takes = TAKES_SOCKET | TAKES_STOPPING | TAKES_TIMEOUT | TAKES_JSON,
    .run = run_drain,
};
