#include "client/lib/session/daemon_requests.h"

#include <inttypes.h>
#include <stdio.h>

#include "common/util/rlimit.h"

/* A save that has outlived this many daemons is probably what kills them. */
enum { MAX_DAEMONS_LOST = 5 };

static bool is_unsendable(const pending *save)
{
    return save->stage == PENDING_READY &&
           (save->cancelled || (save->ring.ring_bytes > 0 && !save->ring.is_fed));
}

static bool has_news(const pending *save)
{
    const window *ring = &save->ring;
    const bool abandoned =
        !ring->is_fed && ring->filled_bytes < ring->data_bytes && !ring->given_up;
    return save->stage != PENDING_SENT || save->flush_wanted != save->flush_sent ||
           ring->told_bytes != ring->filled_bytes || abandoned;
}

/* All goes out in order, so a save that is still copying holds back what is behind it. */
static pending *next_to_tell(const ckptd *handle)
{
    pending *each = NULL;
    TAILQ_FOREACH (each, &handle->saves.unsettled, link) {
        if (has_news(each) && !is_unsendable(each)) {
            return each->stage == PENDING_COPYING ? NULL : each;
        }
    }
    return NULL;
}

static bool wants_memory(const ckptd *handle)
{
    return handle->memory.answers < handle->memory.requests;
}

bool daemon_requests_has_business(const ckptd *handle)
{
    return handle->link.connect_wanted || wants_memory(handle) || next_to_tell(handle) != NULL;
}

static void compose_open(ckptd *handle, conversation *talk)
{
    char directory[48];
    snprintf(directory, sizeof directory, "%u:%jx:%jx", handle->rank, (uintmax_t)handle->device,
             (uintmax_t)handle->inode);
    json_out out = message_request("open");
    json_add_count(&out, out.root, "protocol", PROTOCOL_VERSION);
    json_add_text(&out, out.root, "path", handle->absolute_path);
    json_add_text(&out, out.root, "directory", directory);
    json_add_count(&out, out.root, "epoch", handle->era.number);
    json_add_text(&out, out.root, "writer", handle->era.writer.text);
    json_add_count(&out, out.root, "rank", handle->rank);
    json_add_count(&out, out.root, "ranks", handle->ranks);
    json_add_count(&out, out.root, "steps_below", handle->steps_below);
    json_add_flag(&out, out.root, "takes_slot", handle->memory.slot_bytes == 0);
    if (connection_minds_limits(handle)) {
        const rlimit_set limits = rlimit_of_process();
        rlimit_write(&limits, &out, json_add_object(&out, out.root, "limits"));
    }
    json_end(&out, &talk->output);
    talk->output_fds[talk->output_fd_count++] = handle->run.fd;
    talk->output_fds[talk->output_fd_count++] = handle->era.live_fd;
    talk->open_sent = true;
}

static void compose_reserve(ckptd *handle, const need *slots, bool held)
{
    json_out out = message_request("reserve");
    json_add_count(&out, out.root, "slot_bytes", slots->size_bytes);
    json_add_count(&out, out.root, "slots", slots->slots);
    json_add_flag(&out, out.root, "held", held);
    if (!held) {
        json_add_count(&out, out.root, "resident_bytes", slots->resident_bytes);
        json_add_count(&out, out.root, "room_bytes", slot_pool_room_bytes(handle));
    }
    json_end(&out, &handle->link.talk.output);
}

static void compose_flush(conversation *talk, pending *save)
{
    json_out out = message_request("flush");
    json_end(&out, &talk->output);
    save->flush_sent = true;
}

static void compose_close(conversation *talk, bool has_crashed)
{
    json_out out = message_request("close");
    json_add_flag(&out, out.root, "crashed", has_crashed);
    json_end(&out, &talk->output);
    talk->close_sent = true;
}

static void compose_fill(conversation *talk, pending *save)
{
    window *ring = &save->ring;
    ring->given_up = ring->told_bytes == ring->filled_bytes;
    ring->told_bytes = ring->filled_bytes;
    json_out out = message_request("fill");
    json_add_count(&out, out.root, "sequence", save->sequence);
    json_add_count(&out, out.root, "filled_bytes", ring->filled_bytes);
    json_add_flag(&out, out.root, "give_up", ring->given_up);
    if (ring->given_up) {
        json_add_text(&out, out.root, "reason", save->unfed.message);
    }
    json_end(&out, &talk->output);
}

static void compose_news(conversation *talk, pending *save)
{
    if (save->stage == PENDING_READY) {
        buffer_append(&talk->output, save->message.data, save->message.size);
        talk->output_sequence = save->sequence;
        if (save->place != NULL) {
            talk->output_fds[talk->output_fd_count++] = save->place->fd;
        }
    } else if (save->flush_wanted) {
        compose_flush(talk, save);
    } else {
        compose_fill(talk, save);
    }
}

void daemon_requests_compose(ckptd *handle)
{
    conversation *talk = &handle->link.talk;
    const grant *memory = &handle->memory;
    const bool miscounted = memory->slots > 0 && (talk->told.size_bytes != memory->slot_bytes ||
                                                  talk->told.slots != memory->slots);
    pending *save = next_to_tell(handle);
    if (!talk->open_sent) {
        compose_open(handle, talk);
    } else if (talk->request == 0 && miscounted) {
        talk->told = (need){.size_bytes = memory->slot_bytes, .slots = memory->slots};
        compose_reserve(handle, &talk->told, true);
    } else if (talk->request == 0 && wants_memory(handle)) {
        talk->request = memory->requests;
        talk->asked = memory->asked;
        compose_reserve(handle, &talk->asked, false);
    } else if (save != NULL) {
        compose_news(talk, save);
    } else if (trainer_report_is_due(handle)) {
        trainer_report_compose(handle, &talk->output);
    } else if (handle->link.goodbye_wanted && !talk->close_sent) {
        compose_close(talk, handle->news.has_crashed);
    }
}

void daemon_requests_fail(ckptd *handle, pending *save, const ckptd_error *cause)
{
    ckptd_error error = *cause;
    if (save->is_removal) {
        error_format_prefix(&error, "a removal");
    } else {
        error_format_prefix(&error, "saving step %" PRId64, save->step);
        if (save->place != NULL) {
            save->place->tainted |= save->was_sent;
        }
    }
    ledger_settle(handle, save, &error);
}

/* No daemon knows of this failure. */
static void abandon(ckptd *handle, pending *save, const ckptd_error *cause)
{
    if (!save->is_removal) {
        ckptd_error told = *cause;
        error_format_prefix(&told, "saving step %" PRId64, save->step);
        trainer_report_failure(handle, save->sequence, save->step, &told);
    }
    daemon_requests_fail(handle, save, cause);
}

static pending *find_unsendable(const ckptd *handle)
{
    pending *each = NULL;
    TAILQ_FOREACH (each, &handle->saves.unsettled, link) {
        if (is_unsendable(each) && each->sequence != handle->link.talk.output_sequence) {
            return each;
        }
    }
    return NULL;
}

void daemon_requests_sweep(ckptd *handle)
{
    for (pending *save = NULL; (save = find_unsendable(handle)) != NULL;) {
        ckptd_error cause;
        if (save->is_removal) {
            error_format(&cause, CKPTD_ERR_INTERRUPTED, MESSAGE_CANCELLED);
        } else {
            error_format(&cause, CKPTD_ERR_DAEMON,
                         "no daemon has its windows, and the call is over");
        }
        abandon(handle, save, &cause);
    }
}

void daemon_requests_give_up(ckptd *handle, const ckptd_error *cause)
{
    handle->link.connect_wanted = false;
    handle->memory.answers = handle->memory.requests;
    handle->memory.refusal = *cause;
    for (pending *save = NULL; (save = next_to_tell(handle)) != NULL;) {
        abandon(handle, save, cause);
    }
}

static void rewind_save(pending *save)
{
    const window ring = save->ring;
    save->stage = save->stage == PENDING_SENT ? PENDING_READY : save->stage;
    save->flush_sent = false;
    save->ring = (window){.ring_bytes = ring.ring_bytes,
                          .data_bytes = ring.data_bytes,
                          .is_fed = ring.is_fed,
                          .attempt = ring.attempt + 1};
}

void daemon_requests_rewind(ckptd *handle)
{
    pending *oldest = TAILQ_FIRST(&handle->saves.unsettled);
    const bool lost_work =
        oldest != NULL && oldest->stage == PENDING_SENT && handle->link.talk.open_answered;
    pending *each = NULL;
    TAILQ_FOREACH (each, &handle->saves.unsettled, link) {
        rewind_save(each);
    }
    if (!lost_work) {
        return;
    }
    ckptd_error error;
    error_format(&error, CKPTD_ERR_DAEMON, "the daemon (pid %" PRId64 ") went away",
                 handle->stats.daemon_pid);
    connection_point_to_log(handle, &error);
    /* One that only lay in the daemon's memory cannot have harmed it. */
    oldest->daemons_lost += !oldest->memory_only || oldest->flush_wanted;
    if (oldest->daemons_lost >= MAX_DAEMONS_LOST) {
        error_format_suffix(&error, ", for the %dth time during it", MAX_DAEMONS_LOST);
        abandon(handle, oldest, &error);
    } else if (!oldest->is_removal) {
        handle_warn(handle, "%s before step %" PRId64 " was durable; sending it again",
                    error.message, oldest->step);
    }
}
