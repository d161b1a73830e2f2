/* ckptctl diff */
#include <inttypes.h>
#include <stdlib.h>

#include "client/cli/checkpoint/compare.h"
#include "client/cli/checkpoint/select.h"
#include "client/cli/commands/commands.h"
#include "client/cli/ui/alloc.h"
#include "client/cli/ui/escape.h"
#include "client/cli/ui/output.h"
#include "client/cli/ui/progress.h"
#include "client/cli/ui/table.h"
#include "client/lib/internal/internal.h"
#include "common/tensor/tensor.h"
#include "common/util/buffer.h"

typedef struct change {
    const ckptd_entry *a; /* NULL if it was added */
    const ckptd_entry *b; /* NULL if it was removed */
    bool has_values;
    difference values;
} change;

typedef struct comparison {
    compare_side a;
    compare_side b;
    ARRAY(change) changes;
    size_t added;
    size_t removed;
    size_t changed;
    size_t same;
    size_t largest_at; /* in `changes`, plus one; 0 if no difference was measured */
    bool rest_differs; /* an opaque entry, such as the one that holds a state's plain values */
    bool fell_back;
} comparison;

static ckptd_code open_side(comparison *all, compare_side *side, const arguments *args,
                            ckptd_error *error)
{
    const bool is_first = side == &all->a;
    ckptd_read_options options = CKPTD_READ_OPTIONS_INIT;
    options.hooks.warn = output_warning;
    options.step = is_first ? args->step : args->second_step;
    options.has_step = is_first ? args->has_step : args->has_second_step;
    options.rank = args->rank;
    side->piece = alloc_check(malloc(COMPARE_PIECE_BYTES));
    TRY(ckptd_reader_open(is_first ? args->path : args->second_path, &options, &side->reader,
                          error));
    all->fell_back |= reader_passed_over_damage(side->reader);
    const ckptd_info *info = ckptd_reader_info(side->reader);
    if (args->rank >= info->ranks) {
        return error_set(error, CKPTD_ERR_NOT_FOUND,
                         "%s has no rank %" PRIu64 ": it was saved by %" PRIu32, info->path,
                         args->rank, info->ranks);
    }
    return CKPTD_OK;
}

static const ckptd_entry *as_tensor(const compare_side *side, const ckptd_entry *entry)
{
    return entry != NULL && reader_is_users_tensor(side->reader, entry) ? entry : NULL;
}

/* ckptd's own format and a pickle spell the same plain values differently. */
static bool can_compare_rest(const comparison *all)
{
    const ckptd_reader *a = all->a.reader;
    const ckptd_reader *b = all->b.reader;
    return ckptd_reader_info(a)->kind == ckptd_reader_info(b)->kind &&
           reader_lone_format(a) == reader_lone_format(b);
}

static const difference *largest(const comparison *all)
{
    return all->largest_at != 0 ? &all->changes.items[all->largest_at - 1].values : NULL;
}

/* Either entry may be NULL. */
static ckptd_code compare_entry(comparison *all, const ckptd_entry *a, const ckptd_entry *b,
                                ckptd_error *error)
{
    change found = {
        as_tensor(&all->a, a), as_tensor(&all->b, b), a && b && compare_is_possible(a, b), {0}};
    if (found.has_values) {
        all->a.entry = a;
        all->b.entry = b;
        TRY(compare_values(&all->a, &all->b, &found.values, error));
    }
    const bool is_same = found.has_values && a->dtype == b->dtype && found.values.differing == 0;
    all->rest_differs |= !is_same && (found.a != a || found.b != b);
    if (found.a == NULL && found.b == NULL) {
        return CKPTD_OK;
    }
    if (is_same) {
        all->same++;
        return CKPTD_OK;
    }
    alloc_push(&all->changes, found);
    if (found.a == NULL) {
        all->added++;
    } else if (found.b == NULL) {
        all->removed++;
    } else {
        all->changed++;
    }
    if (found.values.largest > (largest(all) != NULL ? largest(all)->largest : 0)) {
        all->largest_at = all->changes.count;
    }
    return CKPTD_OK;
}

static uint64_t comparable_bytes(const comparison *all)
{
    uint64_t total_bytes = 0;
    for (size_t i = 0; i < ckptd_reader_count(all->a.reader); i++) {
        const ckptd_entry *a = ckptd_reader_entry(all->a.reader, i);
        const ckptd_entry *b = ckptd_reader_find(all->b.reader, a->name);
        total_bytes += b != NULL && compare_is_possible(a, b) ? a->size_bytes : 0;
    }
    return total_bytes;
}

static ckptd_code compare_all(comparison *all, const arguments *args, ckptd_error *error)
{
    TRY(open_side(all, &all->a, args, error));
    TRY(open_side(all, &all->b, args, error));
    progress_begin(comparable_bytes(all), "comparing");
    for (size_t i = 0; i < ckptd_reader_count(all->a.reader); i++) {
        const ckptd_entry *entry = ckptd_reader_entry(all->a.reader, i);
        TRY(compare_entry(all, entry, ckptd_reader_find(all->b.reader, entry->name), error));
    }
    for (size_t i = 0; i < ckptd_reader_count(all->b.reader); i++) {
        const ckptd_entry *entry = ckptd_reader_entry(all->b.reader, i);
        if (ckptd_reader_find(all->a.reader, entry->name) == NULL) {
            TRY(compare_entry(all, NULL, entry, error));
        }
    }
    return CKPTD_OK;
}

static const char *verb_of(const change *one)
{
    if (one->a == NULL) {
        return "added";
    }
    return one->b == NULL ? "removed" : "changed";
}

static const ckptd_entry *either(const change *one)
{
    return one->a != NULL ? one->a : one->b;
}

static void add_values(buffer *text, const difference *values)
{
    if (values->differing == 0) {
        buffer_append_text(text, "equal values");
        return;
    }
    buffer_printf(text, "%" PRIu64 " of %" PRIu64 " differ", values->differing, values->elements);
    if (values->largest > 0) {
        buffer_printf(text, ", by up to %g", values->largest);
    }
    if (values->nan_on_one_side > 0) {
        buffer_printf(text, ", %" PRIu64 " NaN on one side", values->nan_on_one_side);
    }
}

static void add_row(table *rows, const change *one)
{
    const ckptd_entry *first = either(one);
    buffer text = {0};
    buffer_append_text(&text, tensor_describe(first->dtype, first->ndim, first->shape).text);
    if (one->b != NULL && (one->b->dtype != first->dtype || !compare_same_shape(first, one->b))) {
        buffer_printf(&text, " -> %s",
                      tensor_describe(one->b->dtype, one->b->ndim, one->b->shape).text);
    }
    if (one->has_values) {
        buffer_append_text(&text, ": ");
        add_values(&text, &one->values);
    }
    table_add(rows, "%s", verb_of(one));
    table_add(rows, "%s", first->name);
    table_add(rows, "%s", alloc_text(&text));
    buffer_free(&text);
}

static void print_text(const comparison *all)
{
    const ckptd_info *a = ckptd_reader_info(all->a.reader);
    const ckptd_info *b = ckptd_reader_info(all->b.reader);
    fputs("A: ", stdout);
    escape_print(stdout, a->path);
    fputs("\nB: ", stdout);
    escape_print(stdout, b->path);
    putchar('\n');
    table rows = {.alignment = "lll"};
    for (size_t i = 0; i < all->changes.count; i++) {
        add_row(&rows, &all->changes.items[i]);
    }
    table_print(&rows, stdout);
    printf("%zu added, %zu removed, %zu changed, %zu the same\n", all->added, all->removed,
           all->changed, all->same);
    if (largest(all) != NULL) {
        printf("largest difference: %g in ", largest(all)->largest);
        escape_print(stdout, either(&all->changes.items[all->largest_at - 1])->name);
        putchar('\n');
    }
    if (all->changes.count == 0 && !can_compare_rest(all)) {
        puts("the tensors are equal; plain values were not compared, since the formats differ");
    } else if (all->changes.count == 0 && all->rest_differs) {
        puts("the tensors are equal, but the state's plain values or its structure are not");
    }
    if ((a->ranks > 1 && a->kind == CKPTD_PACKS) || (b->ranks > 1 && b->kind == CKPTD_PACKS)) {
        puts("where ranks have values of their own, one rank's were compared; --rank chooses it");
    }
}

static cJSON *change_json(const change *one)
{
    cJSON *object = cJSON_CreateObject();
    cJSON_AddStringToObject(object, "name", either(one)->name);
    if (one->a == NULL || one->b == NULL) {
        output_add_type(object, either(one));
        return object;
    }
    output_add_type(cJSON_AddObjectToObject(object, "a"), one->a);
    output_add_type(cJSON_AddObjectToObject(object, "b"), one->b);
    if (one->has_values) {
        output_add_count(object, "differing", one->values.differing);
        output_add_count(object, "nan_on_one_side", one->values.nan_on_one_side);
    }
    if (one->values.is_measured) {
        output_add_double(object, "largest_difference", one->values.largest);
    }
    return object;
}

static void print_json(const comparison *all)
{
    cJSON *reply = cJSON_CreateObject();
    cJSON_AddBoolToObject(reply, "ok", !all->fell_back);
    cJSON_AddBoolToObject(reply, "equal", all->changes.count == 0);
    cJSON_AddStringToObject(reply, "a", ckptd_reader_info(all->a.reader)->path);
    cJSON_AddStringToObject(reply, "b", ckptd_reader_info(all->b.reader)->path);
    cJSON_AddArrayToObject(reply, "added");
    cJSON_AddArrayToObject(reply, "removed");
    cJSON_AddArrayToObject(reply, "changed");
    for (size_t i = 0; i < all->changes.count; i++) {
        const change *one = &all->changes.items[i];
        cJSON_AddItemToArray(cJSON_GetObjectItem(reply, verb_of(one)), change_json(one));
    }
    output_add_count(reply, "same", all->same);
    output_add_double(reply, "largest_difference",
                      largest(all) != NULL ? largest(all)->largest : 0);
    cJSON_AddItemToObject(reply, "rest_differs",
                          can_compare_rest(all) ? cJSON_CreateBool(all->rest_differs)
                                                : cJSON_CreateNull());
    output_json(reply);
}

static exit_status run_diff(const arguments *args)
{
    comparison all = {0};
    ckptd_error error;
    exit_status status = EXIT_FAILED;
    const ckptd_code code = compare_all(&all, args, &error);
    progress_end();
    if (code != CKPTD_OK) {
        output_failure(args->json, &error);
    } else {
        (args->json ? print_json : print_text)(&all);
        status = all.changes.count == 0 && !all.fell_back ? EXIT_OK : EXIT_FAILED;
    }
    free(all.changes.items);
    free(all.a.piece);
    free(all.b.piece);
    ckptd_reader_close(all.a.reader);
    ckptd_reader_close(all.b.reader);
    return status;
}

const command command_diff = {
    .name = "diff",
    .summary = "Compare the tensors of two checkpoints",
    .details =
        "A and B are each a checkpoint's folder, a lone file, a label, or a run, which\n"
        "stands for its latest. It lists the tensors that B adds, removes and changes, with\n"
        "the largest difference. Two NaNs are equal. The exit status is 1 if any differs.\n"
        "\nExamples:\n"
        "  ckptctl diff runs/gpt2/best runs/gpt2\n"
        "  ckptctl diff runs/gpt2 runs/gpt2 --step-a 1000 --step-b 2000 --json\n",
    .operands = {{"A", "a run or checkpoint folder"}, {"B", "a second run or checkpoint folder"}},
    .takes = TAKES_COMPARING | TAKES_JSON,
    .run = run_diff,
};
