#include <errno.h>
#include <signal.h>
#include <sys/stat.h>

#include "common/util/forkguard.h"
#include "common/util/rlimit.h"
#include "daemon/os/daemonize.h"
#include "daemon/os/log.h"
#include "daemon/os/systemd_socket.h"
#include "daemon/server.h"

enum { EXIT_FAILED = 1, EXIT_USAGE = 2 };

static ckptd_code serve(const settings *config, ckptd_error *error)
{
    forkguard_disable();
    if (config->detach) {
        daemonize_close_inherited();
        rlimit_lift();
    }
    umask(0); /* its own files are given their modes, and a run's files get their client's */
    listener door;
    ckptd_code code = listener_open(config, &door, error);
    if (code != CKPTD_OK) {
        /* Ranks race to start a daemon, and any one winning will do. */
        return code == CKPTD_ERR_LOCKED && config->detach ? CKPTD_OK : code;
    }
    if (config->detach) {
        code = daemonize_from_parent(door.place.socket.sun_path, error);
    }
    /* Before any thread is started, so that all inherit it. */
    if (code == CKPTD_OK && config->has_cpus &&
        sched_setaffinity(0, sizeof config->cpus, &config->cpus) != 0) {
        code = error_errno(error, errno, "moving to the CPUs of --cpus");
    }
    code = code == CKPTD_OK ? log_start(error) : code;
    if (code == CKPTD_OK) {
        code = server_run(config, &door, error);
    }
    listener_close(&door);
    return code;
}

static int fail(const settings *config, const ckptd_error *error, int status)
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
    settings config;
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
        config_warn_of_strangers();
        return 0;
    }
    if (serve(&config, &error) != CKPTD_OK) {
        return fail(&config, &error, EXIT_FAILED);
    }
    log_flush();
    return 0;
}
