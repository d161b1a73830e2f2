/* The launcher connects to the socket that the options, the environment or the usual places give.
 * If nothing listens there, it starts a daemon and connects again.
 *
 * When something fails:
 * - It may not start one: the socket is systemd's, CKPTD_AUTOSTART forbids it, or there is no
 *   program. The error says which.
 * - Another daemon holds the path, coming or going. It starts one again, a bounded number of times.
 * - A service that was found, and not named, stays away. The job turns to its private socket. */
#include "client/lib/transport/launcher.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "client/lib/transport/daemon_program.h"
#include "common/codec/hash.h"
#include "common/util/clock.h"
#include "common/util/rlimit.h"
#include "common/util/text.h"

enum { RETRY_MS = 50, MAX_STARTS = 40 };

static bool is_autostart_allowed(void)
{
    const char *value = getenv("CKPTD_AUTOSTART");
    bool is_on = true;
    return value == NULL || !text_parse_switch(value, &is_on) || is_on;
}

static bool copy_environment(launcher *self)
{
    size_t count = 0;
    while (environ != NULL && environ[count] != NULL) {
        count++;
    }
    self->environment = arena_alloc(&self->memory, (count + 1) * sizeof(char *));
    if (self->environment == NULL) {
        return false;
    }
    self->environment[count] = NULL;
    for (size_t i = 0; i < count; i++) {
        if ((self->environment[i] = arena_strdup(&self->memory, environ[i])) == NULL) {
            return false;
        }
    }
    return true;
}

static void set_address(launcher *self, address place)
{
    self->place = place;
    self->missed_ms = 0;
    if (place.is_service) {
        self->log = address_log_hint(&place);
    } else {
        snprintf(self->log.text, sizeof self->log.text, "%s" ADDRESS_LOG_SUFFIX,
                 place.socket.sun_path);
    }
}

ckptd_code launcher_init(launcher *self, const char *socket_path, const char *daemon_path,
                         ckptd_error *error)
{
    *self = (launcher){.own = address_private()};
    address place;
    TRY(address_resolve(socket_path, &place, error));
    set_address(self, place);
    self->may_start = !(place.is_service && place.is_named) && is_autostart_allowed();
    char found[PATH_MAX];
    if (!self->may_start || !daemon_program_find(daemon_path, found)) {
        return CKPTD_OK;
    }
    self->program = arena_strdup(&self->memory, found);
    if (self->program == NULL || !copy_environment(self)) {
        return error_no_memory(error);
    }
    return CKPTD_OK;
}

static ckptd_code connect_or_start(const launcher *self, int *fd, ckptd_error *error)
{
    if (self->place.is_private) {
        TRY(address_make_directory(&self->place, error));
    }
    for (int starts = 0;; starts++) {
        const ckptd_code code = address_connect(&self->place, true, fd, error);
        if (code != CKPTD_ERR_NOT_FOUND || starts == MAX_STARTS) {
            return code;
        }
        if (self->place.is_service) {
            return error_suffix(error, ": start its systemd socket unit, and see %s",
                                self->log.text);
        }
        if (!self->may_start) {
            return error_suffix(error, ", and CKPTD_AUTOSTART forbids starting one");
        }
        if (self->program == NULL) {
            return error_suffix(error, ", and there is no `ckptd` program beside the library or on "
                                       "$PATH: set CKPTD_DAEMON to its path");
        }
        if (starts > 0) {
            clock_sleep_ms(RETRY_MS);
        }
        TRY(daemon_program_start(self->program, self->place.socket.sun_path, self->environment,
                                 error));
    }
}

ckptd_code launcher_connect(launcher *self, int *fd, ckptd_error *error)
{
    const ckptd_code code = connect_or_start(self, fd, error);
    if (code != CKPTD_ERR_NOT_FOUND || !self->place.is_service) {
        self->missed_ms = 0;
    } else if (self->missed_ms == 0) {
        self->missed_ms = clock_ms();
    }
    if (code != CKPTD_OK && code != CKPTD_ERR_DENIED) {
        error->code = CKPTD_ERR_DAEMON;
        return CKPTD_ERR_DAEMON;
    }
    return code;
}

bool launcher_connect_own(const launcher *self, uint64_t patience_ms, int *fd, ckptd_error *error)
{
    if (self->program == NULL || self->missed_ms == 0 ||
        clock_ms() - self->missed_ms < patience_ms) {
        return false;
    }
    launcher trial = *self;
    launcher_leave_service(&trial);
    ckptd_error cause;
    if (connect_or_start(&trial, fd, &cause) != CKPTD_OK) {
        error_format_suffix(error, "; a daemon of this job's own failed too: %s", cause.message);
        return false;
    }
    return true;
}

void launcher_leave_service(launcher *self)
{
    set_address(self, self->own);
}

bool launcher_move_aside(launcher *self)
{
    const rlimit_set limits = rlimit_of_process();
    address aside = self->place;
    const size_t room = sizeof aside.socket.sun_path;
    if ((size_t)snprintf(aside.socket.sun_path, room, "%s-%.8s.sock", self->place.socket.sun_path,
                         hash_to_text(hash_bytes(&limits, sizeof limits)).text) >= room) {
        return false;
    }
    set_address(self, aside);
    return true;
}

void launcher_free(launcher *self)
{
    arena_free(&self->memory);
}
