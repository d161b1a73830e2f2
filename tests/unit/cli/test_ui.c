/* Escaping, widths, tables and lines. */
#include <criterion/criterion.h>
#include <stdlib.h>

#include "client/cli/ui/escape.h"
#include "client/cli/ui/line_buffer.h"
#include "client/cli/ui/table.h"
#include "client/cli/ui/width.h"

static void expect_and_free(char *found, const char *expected)
{
    cr_expect_str_eq(found, expected);
    free(found);
}

Test(escape, controls_and_broken_bytes_are_spelled_out)
{
    expect_and_free(escape_text(""), "");
    expect_and_free(escape_text("é\x1b[2J\n\xff"), "é\\x1b[2J\\x0a\\xff");
    expect_and_free(escape_text("\xe2\x80\xa8"), "\\xe2\\x80\\xa8");
    expect_and_free(escape_text("\xc0\xaf"), "\\xc0\\xaf");
    expect_and_free(escape_ascii("aé"), "a\\xc3\\xa9");
    expect_and_free(escape_metric("é\x1b"), "é\\\\x1b");
    expect_and_free(escape_json("\"é\xc2\x9b\xff\""), "\"é\\u009b\\ufffd\"");
}

Test(width, a_wide_character_is_never_cut_in_half)
{
    cr_expect_eq(width_of("a模型"), 5);
    expect_and_free(width_fit("模型模型", 8), "模型模型");
    expect_and_free(width_fit("模型模型", 7), "模型...");
    expect_and_free(width_fit("模型模型", 6), "模...");
    expect_and_free(width_fit_tail("模型模型", 6), "...型");
}

Test(width, the_ellipsis_shrinks_to_fit)
{
    expect_and_free(width_fit("abcdef", 2), "..");
    expect_and_free(width_fit_tail("abcdef", 1), ".");
    expect_and_free(width_fit("abcdef", 0), "");
}

Test(table, columns_line_up_and_no_line_ends_in_blanks)
{
    table rows = {.alignment = "lrl"};
    table_add_words(&rows, "NAME N NOTE");
    table_add(&rows, "模");
    table_add(&rows, "%d", 100);
    table_add(&rows, "%s", "");
    char *text = NULL;
    size_t size = 0;
    FILE *stream = open_memstream(&text, &size);
    cr_assert_not_null(stream);
    table_print(&rows, stream);
    fclose(stream);
    expect_and_free(text, "NAME    N  NOTE\n模    100\n");
}

Test(line_buffer, cells_keep_their_width_and_a_path_its_end)
{
    line_buffer out = {.columns = 20};
    line_buffer_cell(&out, STYLE_PLAIN, 'r', 4, "ab");
    line_buffer_cell(&out, STYLE_PLAIN, 'p', 8, "/runs/gpt2");
    line_buffer_put(&out, STYLE_PLAIN, " and much more");
    cr_expect_eq(line_buffer_room(&out), 0);
    line_buffer_end_line(&out);
    line_buffer_cell(&out, STYLE_PLAIN, 'l', 9, "x");
    line_buffer_end_line(&out);
    cr_expect_str_eq(line_buffer_text(&out), "  ab.../gpt2 and ...\nx\n");
    buffer_free(&out.text);
}

Test(line_buffer, wrapping_breaks_between_words_until_the_last_line)
{
    line_buffer out = {.columns = 12};
    line_buffer_wrap(&out, "one two three four five six", 2);
    cr_expect_str_eq(line_buffer_text(&out), "one two\n  three f...");
    buffer_free(&out.text);
}

static void expect_bar_in_locale(const char *locale, const char *expected)
{
    setenv("LC_ALL", locale, 1);
    cr_expect_str_eq(terminal_bar(0.99, 3).text, expected);
}

Test(terminal, a_utf8_locale_gets_blocks)
{
    expect_bar_in_locale("C.UTF-8", "██░");
}

Test(terminal, the_c_locale_gets_ascii)
{
    expect_bar_in_locale("C", "##-");
}

Test(terminal, a_locale_that_is_not_installed_gets_ascii)
{
    expect_bar_in_locale("xx_XX.UTF-8", "##-");
}
