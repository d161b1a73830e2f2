#include <criterion/criterion.h>
#include <stdlib.h>

#include "client/cli/node/metrics_merge.h"
#include "common/util/size.h"

#define GAUGE "# HELP ckptd_a Some \\\\ help.\n# TYPE ckptd_a gauge\n"
#define HISTOGRAM "# TYPE ckptd_h histogram\n"

static metrics_merge merged;
static ckptd_error error;

static void start(void)
{
    metrics_merge_init(&merged);
}

static void stop(void)
{
    metrics_merge_free(&merged);
}

TestSuite(metrics_merge, .init = start, .fini = stop);

static void add(const char *text)
{
    cr_assert_eq(metrics_merge_add(&merged, text, &error), CKPTD_OK, "%s", error.message);
}

static void expect_text(const char *expected)
{
    char *text = NULL;
    size_t size = 0;
    FILE *stream = open_memstream(&text, &size);
    cr_assert_not_null(stream);
    metrics_merge_print(&merged, stream);
    fclose(stream);
    cr_expect_str_eq(text, expected);
    free(text);
}

Test(metrics_merge, each_family_and_series_appears_once)
{
    add(GAUGE "ckptd_a{u=\"1\"} 1\n\n" HISTOGRAM "ckptd_h_count 2\n");
    add(GAUGE "ckptd_a{u=\"1\"} 9\nckptd_a{u=\"2\"} 0.25");
    expect_text(GAUGE "ckptd_a{u=\"1\"} 1\nckptd_a{u=\"2\"} 0.25\n" HISTOGRAM "ckptd_h_count 2\n");
}

Test(metrics_merge, histograms_and_odd_values_pass_as_they_are)
{
    const char *text = HISTOGRAM "ckptd_h_bucket{u=\"\",le=\"5e-05\"} 0\n"
                                 "ckptd_h_bucket{u=\"\",le=\"+Inf\"} 3\n"
                                 "ckptd_h_sum{u=\"é \\\",u=\\\"} \\n\\\\\",uu=\",u=\"} 1.5\n";
    add(text);
    expect_text(text);
}

Test(metrics_merge, controls_are_escaped)
{
    add(GAUGE "ckptd_a{u=\"\x1b\xff\"} 1\n");
    expect_text(GAUGE "ckptd_a{u=\"\\\\x1b\\\\xff\"} 1\n");
}

Test(metrics_merge, one_bad_line_leaves_the_whole_text_out)
{
    static const char *const lines[] = {
        "# TYPE node_load1 gauge",
        "# TYPE ckptd_b summary",
        "# TYPE ckptd_b_count gauge",
        "# HELP ckptd_b a \\t",
        "# a comment",
        "ckptd_b 1",
        "ckptd_ab 1",
        "ckptd_a",
        "ckptd_a NaN",
        "ckptd_a 1e999",
        "ckptd_a 1 1700000000",
        "ckptd_a{} 1",
        "ckptd_a{u=1} 1",
        "ckptd_a{u=\"\\\"} 1",
        "ckptd_a{u=\"\\t\"} 1",
        "ckptd_a{u=\"\\\"\",v=\"\",u=\"2\"} 1",
        "ckptd_a{le=\"1\"} 1",
        "ckptd_a_bucket{u=\"1\"} 1",
        "ckptd_a_bucket{le=\"x\"} 1",
    };
    for (size_t i = 0; i < COUNT_OF(lines); i++) {
        char text[256];
        snprintf(text, sizeof text, GAUGE "ckptd_a{ok=\"1\"} 1\n%s\n", lines[i]);
        cr_expect_eq(metrics_merge_add(&merged, text, &error), CKPTD_ERR_PROTOCOL, "%s", lines[i]);
    }
    cr_expect_eq(metrics_merge_add(&merged, "ckptd_a 1\n", &error), CKPTD_ERR_PROTOCOL);
    expect_text("");
}

static void expect_limit(const char *head, const char *repeated, const char *tail, size_t most)
{
    for (size_t count = most; count <= most + 1; count++) {
        buffer text = {0};
        buffer_append_text(&text, head);
        for (size_t i = 0; i < count; i++) {
            buffer_printf(&text, repeated, i);
        }
        buffer_append_text(&text, tail);
        cr_expect_eq(metrics_merge_add(&merged, text.data, &error),
                     count == most ? CKPTD_OK : CKPTD_ERR_PROTOCOL, "%zu of %s", count, repeated);
        buffer_free(&text);
    }
}

Test(metrics_merge, headings_labels_and_lines_are_bounded)
{
    expect_limit("", "# TYPE ckptd_f%zu gauge\n", "", 1024);
    expect_limit(GAUGE "ckptd_a{", "l%zu=\"\",", "u=\"\"} 1\n", 15);
    expect_limit(GAUGE "ckptd_a{u=\"", "%016zu", "\"} 1\n", 4095);
}

Test(metrics_merge, the_path_of_a_socket_is_quoted)
{
    const socket_health sockets[] = {{"/a\"\\\n", true}, {"/b", false}};
    metrics_merge_add_up(&merged, sockets, COUNT_OF(sockets));
    expect_text("# HELP ckptd_up Whether the daemon on a socket gave its metrics.\n"
                "# TYPE ckptd_up gauge\n"
                "ckptd_up{socket=\"/a\\\"\\\\\\\\x0a\"} 1\n"
                "ckptd_up{socket=\"/b\"} 0\n");
}
