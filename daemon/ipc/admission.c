#include "daemon/ipc/admission.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/util/size.h"

/* The peer's groups are those that it had when it connected. */
static bool has_supplementary_group(int fd, gid_t wanted)
{
    socklen_t size = 0;
    if (getsockopt(fd, SOL_SOCKET, SO_PEERGROUPS, NULL, &size) == 0 || errno != ERANGE) {
        return false;
    }
    gid_t *groups = malloc(size);
    bool found = false;
    if (groups != NULL && getsockopt(fd, SOL_SOCKET, SO_PEERGROUPS, groups, &size) == 0) {
        for (size_t i = 0; i < size / sizeof *groups; i++) {
            found |= groups[i] == wanted;
        }
    }
    free(groups);
    return found;
}

ckptd_code admission_identify(connection *self, ckptd_error *error)
{
    const settings *config = self->owner->config;
    struct ucred peer = {.uid = (uid_t)-1, .gid = (gid_t)-1};
    socklen_t size = sizeof peer;
    getsockopt(self->fd, SOL_SOCKET, SO_PEERCRED, &peer, &size);
    self->pid = peer.pid;
    self->is_owner = peer.uid == geteuid();
    if (self->is_owner || peer.uid == 0) {
        return CKPTD_OK;
    }
    if (!config->has_monitor_group) {
        return error_set(error, CKPTD_ERR_DENIED, "this daemon serves uid %u only, not uid %u",
                         geteuid(), peer.uid);
    }
    if (peer.gid == config->monitor_gid || has_supplementary_group(self->fd, config->monitor_gid)) {
        return CKPTD_OK;
    }
    return error_set(error, CKPTD_ERR_DENIED,
                     "this daemon serves uid %u only, not uid %u, who is not in its monitoring "
                     "group (gid %u) either",
                     geteuid(), peer.uid, config->monitor_gid);
}

/* The other connections, as a newcomer sees them. It may displace only those without a run, and
 * only the owner may displace the owner's. */
typedef struct census {
    size_t own_count; /* of its process, with itself */
    size_t guest_count;
    connection *oldest_own;
    connection *oldest_guest;
    connection *oldest;
} census;

static void keep_first(connection **first, connection *each, bool qualifies)
{
    *first = *first == NULL && qualifies ? each : *first;
}

static census take_census(const connection *self)
{
    census seen = {0};
    connection *each = NULL;
    TAILQ_FOREACH (each, &self->owner->connections, link) {
        const bool is_own = each->pid == self->pid && each->is_owner == self->is_owner;
        seen.own_count += is_own;
        seen.guest_count += !each->is_owner;
        if (each != self && each->run == NULL) {
            keep_first(&seen.oldest_own, each, is_own);
            keep_first(&seen.oldest_guest, each, !each->is_owner);
            keep_first(&seen.oldest, each, self->is_owner);
        }
    }
    return seen;
}

connection *admission_find_excess(connection *self, ckptd_error *error)
{
    const server *owner = self->owner;
    const census seen = take_census(self);
    const size_t share = SERVER_MAX_CONNECTIONS / SERVER_SHARES;
    const size_t guest_share = owner->max_connections / SERVER_SHARES;
    connection *displaced = NULL;
    if (seen.own_count > share) {
        error_format(error, CKPTD_ERR_LIMIT,
                     "the daemon is at its limit of %zu connections from one process", share);
        displaced = seen.oldest_own;
    } else if (seen.guest_count > guest_share) {
        error_format(error, CKPTD_ERR_LIMIT,
                     "the daemon is at its limit of %zu connections from other users", guest_share);
        displaced = seen.oldest_own != NULL ? seen.oldest_own : seen.oldest_guest;
    } else if (owner->connection_count > owner->max_connections) {
        error_format(error, CKPTD_ERR_LIMIT, "the daemon is at its limit of %zu connections",
                     owner->max_connections);
        displaced = seen.oldest_guest;
        keep_first(&displaced, seen.oldest_own, true);
        keep_first(&displaced, seen.oldest, true);
    } else {
        return NULL;
    }
    return displaced != NULL ? displaced : self;
}
