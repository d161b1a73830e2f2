#include "daemon/config.h"

#include <getopt.h>
#include <grp.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "common/util/machine.h"
#include "common/util/size.h"
#include "common/util/text.h"
#include "common/util/thread.h"
#include "daemon/os/log.h"

#define PREFIX "CKPTD_"
#define NOT_GIVEN UINT64_MAX
#define USUAL_HOLD_MS 300000
#define USUAL_LINK_CHECK_MS 3600000
#define SELF_STARTED_IDLE_EXIT_MS 60000

static bool set_socket(daemon_config *parsed, const char *text)
{
    snprintf(parsed->socket_path, sizeof parsed->socket_path, "%s", text);
    return text[0] != '\0';
}

static bool set_memory(daemon_config *parsed, const char *text)
{
    return text_parse_size(text, machine_memory_bytes(), &parsed->memory_bytes) &&
           parsed->memory_bytes >= MIB;
}

static bool set_idle_exit(daemon_config *parsed, const char *text)
{
    return text_parse_duration(text, &parsed->idle_exit_ms);
}

static bool set_hold(daemon_config *parsed, const char *text)
{
    return text_parse_duration(text, &parsed->hold_ms);
}

static bool set_workers(daemon_config *parsed, const char *text)
{
    uint64_t count = 0;
    const char *rest = text_parse_count(text, &count);
    parsed->workers = (unsigned)count;
    return rest != NULL && *rest == '\0' && count >= 1 && count <= THREAD_MAX_ENCODERS;
}

static bool parse_cpus(const char *text, cpu_set_t *cpus)
{
    CPU_ZERO(cpus);
    for (;; text++) {
        uint64_t first = 0;
        text = text_parse_count(text_skip_blanks(text), &first);
        uint64_t last = first;
        if (text != NULL && *text == '-') {
            text = text_parse_count(text + 1, &last);
        }
        if (text == NULL || last < first || last >= CPU_SETSIZE) {
            return false;
        }
        for (; first <= last; first++) {
            CPU_SET(first, cpus);
        }
        text = text_skip_blanks(text);
        if (*text != ',') {
            return *text == '\0';
        }
    }
}

/* Only a trial tells which of them are online and within the cgroup's set. */
static bool set_cpus(daemon_config *parsed, const char *text)
{
    cpu_set_t before;
    cpu_set_t *cpus = &parsed->cpus;
    parsed->has_cpus = parse_cpus(text, cpus) &&
                       sched_getaffinity(0, sizeof before, &before) == 0 &&
                       sched_setaffinity(0, sizeof *cpus, cpus) == 0 &&
                       sched_getaffinity(0, sizeof *cpus, cpus) == 0 &&
                       sched_setaffinity(0, sizeof before, &before) == 0;
    return parsed->has_cpus;
}

static bool set_write_rate(daemon_config *parsed, const char *text)
{
    char size[64];
    const int length = snprintf(size, sizeof size, "%s", text);
    char *unit = strrchr(size, '/');
    if (unit != NULL && strcasecmp(text_skip_blanks(unit + 1), "s") == 0) {
        *unit = '\0';
    }
    return (size_t)length < sizeof size && text_parse_size(size, 0, &parsed->write_bytes_per_s) &&
           (parsed->write_bytes_per_s == 0 || parsed->write_bytes_per_s >= 64 * KIB);
}

static bool set_links(daemon_config *parsed, const char *text)
{
    return text_parse_switch(text, &parsed->links);
}

static bool set_link_check(daemon_config *parsed, const char *text)
{
    return text_parse_duration(text, &parsed->link_check_ms);
}

static bool set_monitor_group(daemon_config *parsed, const char *text)
{
    const struct group *named = getgrnam(text);
    uint64_t number = 0;
    const char *rest = text_parse_count(text, &number);
    parsed->has_monitor_group =
        named != NULL || (rest != NULL && *rest == '\0' && number < (gid_t)-1);
    parsed->monitor_gid = named != NULL ? named->gr_gid : (gid_t)number;
    return parsed->has_monitor_group;
}

static bool set_metrics_file(daemon_config *parsed, const char *text)
{
    snprintf(parsed->metrics_path, sizeof parsed->metrics_path, "%s", text);
    const char *last = strrchr(text, '/');
    if (text[0] != '/' || last == NULL || last[1] == '\0' || strlen(text) >= PATH_MAX) {
        return false;
    }
    char path[PATH_MAX + 1];
    snprintf(path, sizeof path, "%s/", text);
    const bool is_folder = access(path, F_OK) == 0;
    path[last - text + 1] = '\0';
    return !is_folder && access(path, W_OK | X_OK) == 0;
}

typedef struct setting {
    const char *flag;
    const char *variable;
    const char *placeholder;
    const char *expected;
    const char *help;
    bool (*set)(daemon_config *parsed, const char *text);
} setting;

static const setting all_settings[] = {
    {"--socket", "CKPTD_SOCKET", "PATH", "a path",
     "where to listen, unless systemd passes a socket; default: where the library looks",
     set_socket},
    {"--memory", "CKPTD_MEMORY", "SIZE", "a size of at least 1M, such as 8G or 50%",
     "the budget for all clients' slots; default: 50% of RAM or of the cgroup's limit", set_memory},
    {"--hold", "CKPTD_HOLD", "TIME", "a duration such as 90s or 30m",
     "keep a dead trainer's last save in memory this long, for its restart; default: 5m", set_hold},
    {"--idle-exit", "CKPTD_IDLE_EXIT", "TIME", "a duration such as 90s or 30m",
     "exit after this long with nothing to do, 0 for never; default: 60s with --detach, else 0",
     set_idle_exit},
    {"--workers", "CKPTD_WORKERS", "COUNT", "a number from 1 to 64",
     "threads that compress; default: a quarter of the CPUs, from 4 (or all) to 16", set_workers},
    {"--cpus", "CKPTD_CPUS", "LIST", "a list such as 0-3,8 with a CPU that the daemon may use",
     "run only on these CPUs, by default with a worker on each, up to 16", set_cpus},
    {"--write-rate", "CKPTD_WRITE_RATE", "SIZE", "0 or a size of at least 64K, such as 200M",
     "write at most this much a second, over all runs; default: 0, for no cap", set_write_rate},
    {"--links", "CKPTD_LINKS", "MODE", "on or off",
     "off writes unchanged data again, so that checkpoints share no file; default: on", set_links},
    {"--link-check", "CKPTD_LINK_CHECK", "TIME", "a duration such as 90s or 30m",
     "read a shared pack back before linking it, if that was this long ago; default: 1h",
     set_link_check},
    {"--monitor-group", "CKPTD_MONITOR_GROUP", "GROUP", "the name or number of a group",
     "let this group's members see status, metrics and events, as root may", set_monitor_group},
    {"--metrics-file", "CKPTD_METRICS_FILE", "PATH",
     "the absolute path of a file in a folder that the daemon can write",
     "keep Prometheus metrics in this file, for node_exporter", set_metrics_file},
};

/* A daemon inherits these from the trainer that starts it. */
static const char *const library_variables[] = {"CKPTD_AUTOSTART", "CKPTD_CUDART", "CKPTD_DAEMON"};

static bool is_named(const char *entry, const char *name)
{
    return strncmp(entry, name, strlen(name)) == 0 && entry[strlen(name)] == '=';
}

static bool is_known(const char *entry)
{
    bool known = false;
    for (size_t i = 0; i < COUNT_OF(all_settings); i++) {
        known = known || is_named(entry, all_settings[i].variable);
    }
    for (size_t i = 0; i < COUNT_OF(library_variables); i++) {
        known = known || is_named(entry, library_variables[i]);
    }
    return known;
}

/* None is an error: scripts have CKPTD_* variables of their own, and Kubernetes makes some up. */
void config_warn_of_unknown_variables(void)
{
    for (char **entry = environ; entry != NULL && *entry != NULL; entry++) {
        if (strncasecmp(*entry, PREFIX, strlen(PREFIX)) == 0 && !is_known(*entry)) {
            log_line(LOG_LEVEL_WARNING, "%.*s is not a setting, and is ignored; see ckptd --help",
                     (int)strcspn(*entry, "="), *entry);
        }
    }
}

static ckptd_code apply(const setting *which, const char *source, const char *text,
                        daemon_config *parsed, ckptd_error *error)
{
    char trimmed[PATH_MAX + 1] = "";
    text_copy_trimmed(text, trimmed, sizeof trimmed);
    if (!which->set(parsed, trimmed)) {
        return error_set(error, CKPTD_ERR_INVALID, "%s is '%s', not %s", source, trimmed,
                         which->expected);
    }
    return CKPTD_OK;
}

/* What getopt_long returns for the long options. No letter is as high. */
enum { OPTION_DETACH = 256, OPTION_CHECK, OPTION_VERSION, OPTION_FIRST_SETTING };

/* Sets the switches in `parsed`, and leaves each setting's last value in `values`. */
static ckptd_code read_arguments(int argc, char **argv, daemon_config *parsed, const char **values,
                                 ckptd_error *error)
{
    enum { SWITCH_COUNT = 4 };
    struct option options[SWITCH_COUNT + COUNT_OF(all_settings) + 1] = {
        {"detach", no_argument, NULL, OPTION_DETACH},
        {"check", no_argument, NULL, OPTION_CHECK},
        {"version", no_argument, NULL, OPTION_VERSION},
        {"help", no_argument, NULL, 'h'},
    };
    for (size_t i = 0; i < COUNT_OF(all_settings); i++) {
        options[SWITCH_COUNT + i] =
            (struct option){all_settings[i].flag + strlen("--"), required_argument, NULL,
                            OPTION_FIRST_SETTING + (int)i};
    }
    for (optind = 1; optind < argc;) {
        const char *argument = argv[optind];
        const int found = getopt_long(argc, argv, "+:h", options, NULL);
        if (found >= OPTION_FIRST_SETTING) {
            values[found - OPTION_FIRST_SETTING] = optarg;
        } else if (found == OPTION_DETACH) {
            parsed->detach = true;
        } else if (found == OPTION_CHECK) {
            parsed->only_check = true;
        } else if (found == OPTION_VERSION) {
            parsed->show_version = true;
        } else if (found == 'h') {
            parsed->show_help = true;
        } else if (found == ':') {
            const setting *which = &all_settings[optopt - OPTION_FIRST_SETTING];
            return error_set(error, CKPTD_ERR_INVALID, "%s needs %s", which->flag, which->expected);
        } else {
            return error_set(error, CKPTD_ERR_INVALID, "unknown argument '%s'; see ckptd --help",
                             argument);
        }
    }
    return CKPTD_OK;
}

ckptd_code config_read(int argc, char **argv, daemon_config *parsed, ckptd_error *error)
{
    *parsed = (daemon_config){.memory_bytes = machine_memory_bytes() / 2,
                              .idle_exit_ms = NOT_GIVEN,
                              .hold_ms = USUAL_HOLD_MS,
                              .links = true,
                              .link_check_ms = USUAL_LINK_CHECK_MS};
    const char *values[COUNT_OF(all_settings)] = {0};
    TRY(read_arguments(argc, argv, parsed, values, error));
    if (parsed->show_help || parsed->show_version) {
        return CKPTD_OK;
    }
    for (size_t i = 0; i < COUNT_OF(all_settings); i++) {
        const setting *which = &all_settings[i];
        const char *inherited = getenv(which->variable);
        if (values[i] != NULL) {
            TRY(apply(which, which->flag, values[i], parsed, error));
        } else if (inherited != NULL && *text_skip_blanks(inherited) != '\0') {
            TRY(apply(which, which->variable, inherited, parsed, error));
        }
    }
    if (parsed->workers == 0 && parsed->has_cpus) {
        parsed->workers =
            (unsigned)size_min((unsigned)CPU_COUNT(&parsed->cpus), THREAD_MAX_USUAL_ENCODERS);
    }
    if (parsed->idle_exit_ms == NOT_GIVEN) {
        parsed->idle_exit_ms = parsed->detach ? SELF_STARTED_IDLE_EXIT_MS : 0;
    }
    return CKPTD_OK;
}

void config_print_help(FILE *stream)
{
    fputs("Usage: ckptd [OPTION]...\n\n"
          "Writes the checkpoints that this user's trainers hand over. The library starts one by\n"
          "itself when none is running. SIGTERM or SIGINT finishes the saves under way and then\n"
          "exits; SIGINT while it does so exits at once.\n\n",
          stream);
    for (size_t i = 0; i < COUNT_OF(all_settings); i++) {
        const setting *which = &all_settings[i];
        fprintf(stream, "  %s %s, or $%s\n      %s\n", which->flag, which->placeholder,
                which->variable, which->help);
    }
    fputs("  --detach\n      go into the background once listening, and log to SOCKET.log\n"
          "  --check\n      only read the settings, and exit with 2 if one is wrong\n"
          "  --help, --version\n\n"
          "Example: ckptd --socket /tmp/my.sock --memory 16G\n",
          stream);
}
