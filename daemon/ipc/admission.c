#include "daemon/ipc/admission.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/util/clock.h"
#include "daemon/os/capacity.h"
#include "daemon/os/log.h"

enum { QUIET_MS = 60000 };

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

static ckptd_code check_user(const admission_policy *policy, int fd, const struct ucred *peer,
                             ckptd_error *error)
{
    if (peer->uid == geteuid() || peer->uid == 0) {
        return CKPTD_OK;
    }
    if (!policy->has_monitor_group) {
        return error_set(error, CKPTD_ERR_DENIED, "this daemon serves uid %u only, not uid %u",
                         geteuid(), peer->uid);
    }
    if (peer->gid == policy->monitor_gid || has_supplementary_group(fd, policy->monitor_gid)) {
        return CKPTD_OK;
    }
    return error_set(error, CKPTD_ERR_DENIED,
                     "this daemon serves uid %u only, not uid %u, who is not in its monitoring "
                     "group (gid %u) either",
                     geteuid(), peer->uid, policy->monitor_gid);
}

/* The clients as a newcomer sees them. The counts include it, and the pointers are to the oldest
 * that it may displace, or NULL. It may displace no trainer, and one of the daemon's own user only
 * if it is of that user too. */
typedef struct client_counts {
    size_t same_process_count;
    size_t other_user_count;
    client *same_process;
    client *other_user;
    client *any;
} client_counts;

static client_counts count_clients(const client *newcomer)
{
    client_counts seen = {0};
    client *each = NULL;
    TAILQ_FOREACH (each, &newcomer->list->all, link) {
        const bool same_process =
            each->peer.pid == newcomer->peer.pid && each->peer.is_owner == newcomer->peer.is_owner;
        seen.same_process_count += same_process;
        seen.other_user_count += !each->peer.is_owner;
        if (each == newcomer || each->role == CLIENT_TRAINER) {
            continue;
        }
        if (seen.same_process == NULL && same_process) {
            seen.same_process = each;
        }
        if (seen.other_user == NULL && !each->peer.is_owner) {
            seen.other_user = each;
        }
        if (seen.any == NULL && newcomer->peer.is_owner) {
            seen.any = each;
        }
    }
    return seen;
}

static client *first_of(client *preferred, client *otherwise)
{
    return preferred != NULL ? preferred : otherwise;
}

/* The client that must be refused for the newcomer's sake, perhaps itself; or NULL. */
static client *find_excess(const admission_policy *policy, client *newcomer, ckptd_error *error)
{
    const client_counts seen = count_clients(newcomer);
    const size_t process_share = SERVER_MAX_CONNECTIONS / SERVER_SHARES;
    const size_t other_users_share = policy->max_connections / SERVER_SHARES;
    if (seen.same_process_count > process_share) {
        error_format(error, CKPTD_ERR_LIMIT,
                     "the daemon is at its limit of %zu connections from one process",
                     process_share);
        return first_of(seen.same_process, newcomer);
    }
    if (seen.other_user_count > other_users_share) {
        error_format(error, CKPTD_ERR_LIMIT,
                     "the daemon is at its limit of %zu connections from other users",
                     other_users_share);
        return first_of(seen.same_process, first_of(seen.other_user, newcomer));
    }
    if (newcomer->list->count > policy->max_connections) {
        error_format(error, CKPTD_ERR_LIMIT, "the daemon is at its limit of %zu connections",
                     policy->max_connections);
        return first_of(first_of(seen.other_user, seen.same_process), first_of(seen.any, newcomer));
    }
    return NULL;
}

void admission_accept(admission *self, client_list *clients, int fd, bool as_monitor)
{
    struct ucred peer = {.uid = (uid_t)-1, .gid = (gid_t)-1};
    socklen_t size = sizeof peer;
    getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size);
    client *newcomer =
        client_create(clients, fd, (client_identity){peer.pid, peer.uid == geteuid()});
    if (newcomer == NULL) {
        return;
    }
    ckptd_error error;
    if (check_user(&self->policy, fd, &peer, &error) != CKPTD_OK) {
        if (clock_ms() >= self->quiet_until_ms) {
            self->quiet_until_ms = clock_ms() + QUIET_MS;
            log_line(LOG_LEVEL_WARNING, "refused pid %d: %s", peer.pid, error.message);
        }
        client_refuse(newcomer, &error);
        return;
    }
    if (as_monitor || !newcomer->peer.is_owner) {
        client_set_role(newcomer, CLIENT_MONITOR);
    }
    client *excess = find_excess(&self->policy, newcomer, &error);
    if (excess != NULL) {
        client_refuse(excess, &error);
    }
}
