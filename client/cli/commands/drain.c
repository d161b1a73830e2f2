/* ckptctl drain.
 *
 * It sends a status and a drain together. The status is answered at once, which tells a daemon that
 * is busy writing from one that hangs. The drain is answered when the saves are durable, and with
 * --stop the daemon then hangs up.
 *
 * With no daemon there is nothing to drain, unless its socket shows that it was killed. After a
 * timeout the daemon goes on draining. */
#include "client/cli/commands/commands.h"
#include "client/cli/node/health.h"
#include "client/cli/node/reply_fields.h"
#include "client/cli/ui/output.h"
#include "common/util/clock.h"
#include "proto/replies.h"

enum { REMINDER_MS = 10000 };

static void warn_of_failures(const cJSON *status, const char *list)
{
    for (const cJSON *run = field_first(status, list); run != NULL; run = run->next) {
        if (field_flag(run, "failing")) {
            output_diagnostic("before the drain, %s%s had failed: %s", field_text(run, "path"),
                              field_rank(run).text,
                              field_text(field(run, "last_error"), "message"));
        }
    }
}

/* Waits for the reply or, with no place for one, for the daemon to hang up. */
static ckptd_code await(client *connection, uint64_t began_ms, uint64_t limit_ms, cJSON **reply,
                        ckptd_error *error)
{
    const char *what = reply != NULL ? "finish its saves" : "stop";
    const char *path = connection->place.socket.sun_path;
    for (;;) {
        const uint64_t left_ms = limit_ms - size_min(limit_ms, clock_ms() - began_ms);
        const uint64_t slice_ms = size_min(left_ms, REMINDER_MS);
        cJSON *unasked = NULL;
        const ckptd_code code = reply != NULL
                                    ? client_read_reply(connection, slice_ms, reply, error)
                                    : client_read_line(connection, slice_ms, &unasked, error);
        cJSON_Delete(unasked);
        if (code != CKPTD_ERR_TIMEOUT || connection->input.ended) {
            return code;
        }
        if (left_ms <= REMINDER_MS) {
            return error_set(error, CKPTD_ERR_TIMEOUT,
                             "the daemon on %s did not %s within %s; it goes on trying", path, what,
                             text_duration(limit_ms).text);
        }
        output_diagnostic("waiting for the daemon on %s to %s (%s so far): see `ckptctl status`",
                          path, what, text_duration(clock_ms() - began_ms).text);
    }
}

static ckptd_code drain(client *connection, const arguments *args, cJSON **reply,
                        ckptd_error *error)
{
    const uint64_t began_ms = clock_ms();
    const uint64_t limit_ms = args->timeout_ms != 0 ? args->timeout_ms : CLIENT_NO_LIMIT;
    client_send(connection, &(request_message){.op = REQUEST_STATUS});
    client_send(connection, &(request_message){.op = REQUEST_DRAIN, .drain.stop = args->stop});
    cJSON *status = NULL;
    TRY(client_read_reply(connection, args->timeout_ms != 0 ? limit_ms : CLIENT_DEFAULT_TIMEOUT_MS,
                          &status, error));
    warn_of_failures(status, "runs");
    warn_of_failures(status, "ended");
    cJSON_Delete(status);
    TRY(await(connection, began_ms, limit_ms, reply, error));
    return args->stop ? await(connection, began_ms, limit_ms, NULL, error) : CKPTD_OK;
}

static exit_status report(const cJSON *json, const drain_reply *reply, const arguments *args)
{
    for (size_t i = 0; i < reply->failed_count; i++) {
        const drain_failure *save = &reply->failed[i];
        short_text rank = {""};
        if (save->rank > 0) {
            snprintf(rank.text, sizeof rank.text, " rank %" PRIu32, save->rank);
        }
        output_diagnostic("step %" PRId64 " of %s%s failed: %s", save->step, save->path, rank.text,
                          save->error.message);
    }
    const bool is_ok = reply->saves_failed == 0;
    if (args->json) {
        cJSON *shown = cJSON_Duplicate(json, true);
        cJSON_ReplaceItemInObjectCaseSensitive(shown, "ok", cJSON_CreateBool(is_ok));
        output_json(shown);
    } else {
        printf("%" PRIu64 " save%s made durable, %" PRIu64 " failed%s\n", reply->saves_durable,
               output_plural(reply->saves_durable), reply->saves_failed,
               args->stop ? "; the daemon has stopped" : "");
    }
    return is_ok ? EXIT_OK : EXIT_FAILED;
}

static exit_status decode_and_report(const cJSON *json, const arguments *args)
{
    arena memory = {0};
    reply_message reply;
    ckptd_error error;
    exit_status status = EXIT_FAILED;
    if (reply_decode(json, &memory, &reply, &error) != CKPTD_OK) {
        error_format_prefix(&error, "the reply to the drain");
        output_failure(args->json, &error);
    } else if (reply.op != REQUEST_DRAIN) {
        error_format(&error, CKPTD_ERR_PROTOCOL, "the daemon's reply is not one to a drain");
        output_failure(args->json, &error);
    } else {
        status = report(json, &reply.drain, args);
    }
    arena_free(&memory);
    return status;
}

/* A daemon that ended in order had written everything. One that was killed may not have. */
static exit_status report_absence(const address *place, const arguments *args, ckptd_error *error)
{
    if (health_of_daemon(&(daemon_answer){.place = *place, .error = *error}) == DAEMON_STALE) {
        error_format_suffix(error, ": it was killed, and may have lost saves");
        return discovery_failure(args, error);
    }
    if (args->json) {
        puts("{\"ok\":true,\"saves_durable\":0,\"saves_failed\":0,\"failed\":[],\"stopping\":"
             "false}");
    }
    output_diagnostic("nothing to drain: %s", error->message);
    return EXIT_OK;
}

static exit_status run_drain(const arguments *args)
{
    address place;
    ckptd_error error;
    if (address_resolve(args->socket_path, &place, &error) != CKPTD_OK) {
        return output_failure(args->json, &error);
    }
    client connection;
    cJSON *reply = NULL;
    ckptd_code code = client_open(&connection, &place, &error);
    if (code == CKPTD_OK) {
        code = drain(&connection, args, &reply, &error);
    }
    client_close(&connection);
    exit_status status = EXIT_FAILED;
    if (code == CKPTD_OK) {
        status = decode_and_report(reply, args);
    } else if (code == CKPTD_ERR_NOT_FOUND) {
        status = report_absence(&place, args, &error);
    } else {
        output_failure(args->json, &error);
    }
    cJSON_Delete(reply);
    return status;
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
