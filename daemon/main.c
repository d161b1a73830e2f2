#include <errno.h>
#include <signal.h>
#include <sys/stat.h>

#include "common/util/forkguard.h"
#include "common/util/rlimit.h"
#include "common/util/size.h"
#include "daemon/ipc/systemd_socket.h"
#include "daemon/os/daemonize.h"
#include "daemon/os/log.h"
#include "daemon/os/systemd_notify.h"
#include "daemon/server.h"

enum { EXIT_FAILED = 1, EXIT_USAGE = 2 };

static ckptd_code run_listening(const daemon_config *config, listener *sockets, ckptd_error *error)
{
    if (config->detach) {
        char log_path[PATH_MAX];
        snprintf(log_path, sizeof log_path, "%s" ADDRESS_LOG_SUFFIX,
                 sockets->place.socket.sun_path);
        TRY(daemonize_from_parent(log_path, error));
    }
    /* Before any thread is started, so that all inherit it. */
    if (config->has_cpus && sched_setaffinity(0, sizeof config->cpus, &config->cpus) != 0) {
        return error_errno(error, errno, "moving to the CPUs of --cpus");
    }
    TRY(log_start(error));
    return server_run(config, sockets, error);
}

static ckptd_code serve(const daemon_config *config, ckptd_error *error)
{
    forkguard_disable();
    if (config->detach) {
        daemonize_close_inherited();
        rlimit_lift();
    }
    umask(0); /* its own files are given their modes, and a run's files get their client's */
    listener sockets;
    ckptd_code code =
        listener_open(config->socket_path, config->has_monitor_group, &sockets, error);
    if (code == CKPTD_ERR_LOCKED && config->detach) {
        return CKPTD_OK; /* ranks race to start a daemon, and any one winning will do */
    }
    TRY(code);
    code = run_listening(config, &sockets, error);
    listener_close(&sockets);
    return code;
}

static int fail(const daemon_config *config, const ckptd_error *error, int status)
{
    log_fatal(error->message);
    /* The variables of a self-started daemon are about the trainer's own service. */
    if (!config->detach && !config->only_check) {
        systemd_notify_failure(error->message);
        systemd_socket_refuse(error);
    }
    return status;
}

int main(int argc, char **argv)
{
    daemon_config config;
    ckptd_error error;
    if (config_read(argc, argv, &config, &error) != CKPTD_OK) {
        return fail(&config, &error, EXIT_USAGE);
    }
    if (config.show_help) {
        config_print_help(stdout);
        return 0;
    }
    if (config.show_version) {
        puts("ckptd " CKPTD_VERSION);
        return 0;
    }
    /* A scheduler's warning or a closed terminal is for the trainer, and must not cost a save. */
    static const int ignored[] = {SIGPIPE, SIGXFSZ, SIGHUP, SIGUSR1, SIGUSR2};
    for (size_t i = 0; i < COUNT_OF(ignored); i++) {
        signal(ignored[i], SIG_IGN);
    }
    if (config.only_check) {
        config_warn_of_unknown_variables();
        return 0;
    }
    if (serve(&config, &error) != CKPTD_OK) {
        return fail(&config, &error, EXIT_FAILED);
    }
    log_flush();
    return 0;
}
