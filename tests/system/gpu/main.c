/* Runs the checks that need a real GPU, against a private daemon. See docs/how-to/cuda.md. */
#include <errno.h>
#include <ftw.h>
#include <getopt.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/util/clock.h"
#include "common/util/size.h"
#include "common/util/text.h"
#include "tests/system/gpu/harness.h"

enum { CHECK_LIMIT_S = 300, DAEMON_LIMIT_MS = 20000 };

static const struct {
    const char *name;
    void (*run)(void);
} checks[] = {
    {"registration", check_registration},
    {"windows", check_windows},
    {"ordering", check_ordering},
    {"latency", check_latency},
    {"memory-kinds", check_memory_kinds},
    {"capture", check_capture},
    {"round-trip", check_round_trip},
    {"kill", check_kill},
    {"speed", check_speed},
    {"overlap", check_overlap},
    {"overlap-speed", check_overlap_speed},
    {"runtimes", check_runtimes},
    {"pinning", check_pinning},
    {"stuck", check_stuck},
};

static const char *only;
static const char *parent_folder = "/var/tmp";
static const char *daemon_path = "ckptd";
static volatile sig_atomic_t interrupted;

static _Noreturn void usage(const char *problem)
{
    FILE *out = problem != NULL ? stderr : stdout;
    if (problem != NULL) {
        fprintf(out, "%s\n", problem);
    }
    fputs("usage: run [--device N] [--size 1G] [--dir /var/tmp] [--daemon PATH] [--only CHECK]\n"
          "exit status: 0 passed, 1 failed, 2 usage, 77 no usable GPU\nchecks:",
          out);
    for (size_t i = 0; i < COUNT_OF(checks); i++) {
        fprintf(out, " %s", checks[i].name);
    }
    fputc('\n', out);
    exit(problem != NULL ? EXIT_USAGE : EXIT_SUCCESS);
}

static void parse_device(const char *text)
{
    uint64_t device = 0;
    const char *rest = text_parse_count(text, &device);
    if (rest == NULL || *rest != '\0' || device >= CUDA_MAX_DEVICES) {
        usage("--device takes a device's ordinal");
    }
    settings.device = (int)device;
}

static void parse_only(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(checks); i++) {
        if (strcmp(name, checks[i].name) == 0) {
            only = name;
            return;
        }
    }
    usage("--only takes the name of a check");
}

static void parse_arguments(int argc, char **argv)
{
    static const struct option options[] = {{"device", required_argument, NULL, 'g'},
                                            {"size", required_argument, NULL, 's'},
                                            {"dir", required_argument, NULL, 'd'},
                                            {"daemon", required_argument, NULL, 'p'},
                                            {"only", required_argument, NULL, 'o'},
                                            {"help", no_argument, NULL, 'h'},
                                            {0}};
    settings.size_bytes = GIB;
    for (int option; (option = getopt_long(argc, argv, "", options, NULL)) != -1;) {
        switch (option) {
        case 'g':
            parse_device(optarg);
            break;
        case 's':
            if (!text_parse_size(optarg, 0, &settings.size_bytes) || settings.size_bytes < MIB) {
                usage("--size takes a size of 1M or more");
            }
            settings.size_bytes = size_round_up(settings.size_bytes, MIB);
            break;
        case 'd':
            parent_folder = optarg;
            break;
        case 'p':
            daemon_path = optarg;
            break;
        case 'o':
            parse_only(optarg);
            break;
        default:
            usage(option == 'h' ? NULL : "bad option");
        }
    }
    if (optind < argc) {
        usage("only options are taken");
    }
}

/* The child does not outlive this process. */
static pid_t fork_child(void)
{
    fflush(stdout);
    const pid_t child = fork();
    if (child == 0) {
        signal(SIGINT, SIG_DFL);
        signal(SIGTERM, SIG_DFL);
        prctl(PR_SET_PDEATHSIG, SIGKILL);
    }
    return child;
}

/* This process never touches CUDA itself, or its children could not. */
static int run_apart(void (*run)(void))
{
    const pid_t child = fork_child();
    if (child == 0) {
        alarm(CHECK_LIMIT_S);
        run();
        finish(EXIT_SUCCESS);
    }
    int status = 0;
    if (child < 0 || waitpid(child, &status, 0) != child) {
        note("running the check: %s", strerror(errno));
        return EXIT_FAILURE;
    }
    if (WIFSIGNALED(status)) {
        note("%s",
             WTERMSIG(status) == SIGALRM ? "it ran out of time" : strsignal(WTERMSIG(status)));
        return EXIT_FAILURE;
    }
    return WEXITSTATUS(status);
}

static void describe_gpu(void)
{
    char name[256];
    int handle = 0;
    int runtime = 0;
    int driver = 0;
    gpu_start();
    REQUIRE_CUDA(cuda->cuDeviceGet(&handle, settings.device));
    REQUIRE_CUDA(gpu.cuDeviceGetName(name, sizeof name, handle));
    REQUIRE_CUDA(gpu.cudaRuntimeGetVersion(&runtime));
    REQUIRE_CUDA(gpu.cudaDriverGetVersion(&driver));
    note("%s (device %d of %d), runtime %d.%d, driver for CUDA %d.%d", name, settings.device,
         cuda->device_count, runtime / 1000, runtime % 1000 / 10, driver / 1000,
         driver % 1000 / 10);
}

static pid_t start_daemon(const char *socket_path, FILE *log)
{
    setenv("CKPTD_SOCKET", socket_path, 1);
    setenv("CKPTD_AUTOSTART", "0", 1);
    const pid_t child = fork_child();
    if (child == 0) {
        dup2(fileno(log), STDERR_FILENO);
        execlp(daemon_path, daemon_path, "--socket", socket_path, (char *)NULL);
        fail("starting %s: %s", daemon_path, strerror(errno));
    }
    return child;
}

static bool daemon_answers(pid_t daemon, const char *socket_path)
{
    const uint64_t start_ms = clock_ms();
    char *reply = NULL;
    while (ckptd_query(socket_path, "{\"op\":\"status\"}", DAEMON_LIMIT_MS, &reply, &error) !=
           CKPTD_OK) {
        siginfo_t ended = {0};
        waitid(P_PID, (id_t)daemon, &ended, WEXITED | WNOHANG | WNOWAIT);
        if (ended.si_pid != 0 || clock_ms() - start_ms > DAEMON_LIMIT_MS) {
            printf("FAILED: the daemon did not start: %s\n", error.message);
            return false;
        }
        clock_sleep_ms(20);
    }
    free(reply);
    return true;
}

static int run_checks(void)
{
    int passed = 0;
    int failed = 0;
    for (size_t i = 0; i < COUNT_OF(checks) && !interrupted; i++) {
        if (only == NULL || strcmp(only, checks[i].name) == 0) {
            printf("%s\n", checks[i].name);
            const bool fine = run_apart(checks[i].run) == EXIT_SUCCESS;
            note(fine ? "ok" : "FAILED");
            passed += fine;
            failed += !fine;
        }
    }
    printf("%d passed, %d failed%s\n", passed, failed, interrupted ? "; interrupted" : "");
    return failed > 0 || interrupted ? EXIT_FAILURE : EXIT_SUCCESS;
}

/* The daemon's log is shown only after a failure. */
static int run_with_daemon(const char *socket_path)
{
    FILE *log = tmpfile();
    const pid_t daemon = log != NULL ? start_daemon(socket_path, log) : -1;
    if (daemon < 0) {
        printf("FAILED: starting the daemon: %s\n", strerror(errno));
        return EXIT_FAILURE;
    }
    const int status = daemon_answers(daemon, socket_path) ? run_checks() : EXIT_FAILURE;
    kill(daemon, SIGKILL);
    waitpid(daemon, NULL, 0);
    if (status != EXIT_SUCCESS && fseek(log, 0, SEEK_SET) == 0) {
        for (char line[CKPTD_MESSAGE_BYTES]; fgets(line, sizeof line, log) != NULL;) {
            printf("daemon: %s", line);
        }
    }
    fclose(log);
    return status;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place)
{
    (void)status;
    (void)kind;
    (void)place;
    return remove(path);
}

static void on_interrupt(int number)
{
    interrupted = number;
}

int main(int argc, char **argv)
{
    parse_arguments(argc, argv);
    puts("GPU");
    int status = run_apart(describe_gpu);
    if (status != EXIT_SUCCESS) {
        puts(status == EXIT_NO_GPU ? "[SKIP] GPU checks: no usable GPU, so nothing was checked"
                                   : "FAILED");
        return status;
    }

    static char folder[PATH_MAX];
    char socket_path[sizeof folder + 8];
    signal(SIGINT, on_interrupt);
    signal(SIGTERM, on_interrupt);
    snprintf(folder, sizeof folder, "%s/ckptd-gpu-XXXXXX", parent_folder);
    if (mkdtemp(folder) == NULL) {
        printf("FAILED: making a folder in %s: %s\n", parent_folder, strerror(errno));
        return EXIT_FAILURE;
    }
    settings.folder = folder;
    snprintf(socket_path, sizeof socket_path, "%s/socket", folder);

    status = run_with_daemon(socket_path);
    nftw(folder, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
    return status;
}
