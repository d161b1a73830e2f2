/* The daemon's settings: each is a flag, and also a CKPTD_* variable. */
#ifndef CKPTD_DAEMON_CONFIG_H
#define CKPTD_DAEMON_CONFIG_H

#include <limits.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <sys/types.h>

#include "common/util/error.h"

typedef struct daemon_config {
    char socket_path[PATH_MAX]; /* empty for the default */
    uint64_t memory_bytes;
    uint64_t idle_exit_ms; /* 0 for never */
    uint64_t hold_ms;      /* how long a dead trainer's slot is kept */
    unsigned workers;      /* 0 for as many as suit the machine */
    bool has_cpus;
    cpu_set_t cpus;
    uint64_t write_bytes_per_s; /* 0 for no cap */
    bool links;
    uint64_t link_check_ms;
    bool has_monitor_group;
    gid_t monitor_gid;
    char metrics_path[PATH_MAX]; /* absolute, or empty for none */
    bool detach;
    bool only_check;
    bool show_help;
    bool show_version;
} daemon_config;

/* A flag overrides its variable. The error names the one that is wrong. */
ckptd_code config_read(int argc, char **argv, daemon_config *parsed, ckptd_error *error);

/* Logs the CKPTD_* variables that mean nothing. */
void config_warn_of_unknown_variables(void);

void config_print_help(FILE *stream);

#endif
