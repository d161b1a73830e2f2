#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/size.h"
#include "common/util/text.h"
#include "tests/crash/sandbox.h"
#include "tests/crash/tests.h"

effort asked = {.thin = 1, .seed = 1, .rounds = 1000};

static const struct {
    const char *name;
    bool (*run)(void);
    bool as_released; /* batches and packs have their real sizes, and the disk is a real one */
} tests[] = {
    {"failing_calls", test_failing_calls, false},
    {"failing_memory", test_failing_memory, false},
    {"kills", test_kills, false},
    {"power_loss", test_power_loss, false},
    {"names", test_names, false},
    {"ranks", test_ranks, false},
    {"power_loss_of_ranks", test_power_loss_of_ranks, false},
    {"lone_files", test_lone_files, false},
    {"captures", test_captures, false},
    {"power_loss_of_lone_files", test_power_loss_of_lone_files, false},
    {"power_loss_of_captures", test_power_loss_of_captures, false},
    {"lost_syncs", test_lost_syncs, false},
    {"damage", test_damage, false},
    {"without_syncs", test_without_syncs, false},
    {"without_checksums", test_without_checksums, false},
    {"full_disk", test_full_disk, true},
    {"hung_folder", test_hung_folder, false},
    {"soak", test_soak, true},
};

unsigned effort_stride(unsigned usual)
{
    return asked.full ? 1 : usual * asked.thin;
}

static bool read_number(const char *argument, const char *flag, uint64_t *value)
{
    const char *rest = strncmp(argument, flag, strlen(flag)) == 0
                           ? text_parse_count(argument + strlen(flag), value)
                           : NULL;
    return rest != NULL && *rest == '\0' && *value > 0;
}

static bool read_flags(int argc, char **argv)
{
    for (int i = 2; i < argc; i++) {
        uint64_t thin = 0;
        if (strcmp(argv[i], "--full") == 0) {
            asked.full = true;
        } else if (read_number(argv[i], "--thin=", &thin)) {
            asked.thin = (unsigned)size_min(thin, 1000);
        } else if (!read_number(argv[i], "--seed=", &asked.seed) &&
                   !read_number(argv[i], "--rounds=", &asked.rounds)) {
            return false;
        }
    }
    return true;
}

static int run_test(size_t which)
{
    const bool as_released = tests[which].as_released;
    if (!sandbox_open(as_released ? FULL_SIZE_DAEMON_PATH : SMALL_DAEMON_PATH, as_released)) {
        return 1;
    }
    bool passed = sandbox_reset() && tests[which].run();
    passed &= sandbox_close();
    if (!passed) {
        printf("FAILED: %s\n", shared->complaint);
    }
    return passed ? 0 : 1;
}

int main(int argc, char **argv)
{
    setvbuf(stdout, NULL, _IOLBF, 0);
    for (size_t i = 0; argc > 1 && i < COUNT_OF(tests); i++) {
        if (strcmp(argv[1], tests[i].name) == 0 && read_flags(argc, argv)) {
            return run_test(i);
        }
    }
    fputs("Usage: faults TEST [--full] [--thin=N] [--seed=N] [--rounds=N]\nTests:", stderr);
    for (size_t i = 0; i < COUNT_OF(tests); i++) {
        fprintf(stderr, " %s", tests[i].name);
    }
    fputs("\nWith FAULTS_KEEP set, the scratch folder is kept.\n", stderr);
    return 2;
}
