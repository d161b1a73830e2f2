#include <criterion/criterion.h>

#include "common/util/size.h"
#include "common/util/thread.h"

Test(thread, the_default_workers_grow_with_the_machine)
{
    static const unsigned cpus_and_workers[][2] = {{1, 1},  {2, 2},   {4, 4},   {19, 4},
                                                   {32, 8}, {64, 16}, {384, 16}};
    for (size_t i = 0; i < COUNT_OF(cpus_and_workers); i++) {
        const unsigned cpus = cpus_and_workers[i][0];
        cr_assert_eq(thread_encoder_count(cpus), cpus_and_workers[i][1], "%u CPUs", cpus);
    }
}
