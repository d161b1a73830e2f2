/* The promises of store.h. A new back end joins by adding a suite and a line to CONFORMS. */
#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/store/memory.h"
#include "common/store/posix.h"
#include "common/util/size.h"
#include "common/util/thread.h"
#include "tests/support/c/fixture.h"
#include "tests/support/c/tamper.h"

/* Two empty stores of the back end under test, and one of another. */
static store first;
static store second;
static store foreign;

static folder directories[2];
static store heaps[2];

static void make_all(void)
{
    fixture_begin();
    static const char *const names[] = {"first", "second"};
    for (size_t i = 0; i < 2; i++) {
        MUST(folder_create(names[i], &directories[i], &fixture_error));
        MUST(memory_store_create(names[i], &heaps[i], &fixture_error));
    }
}

static void begin_posix(void)
{
    make_all();
    first = posix_store(&directories[0]);
    second = posix_store(&directories[1]);
    foreign = heaps[0];
}

static void begin_memory(void)
{
    make_all();
    first = heaps[0];
    second = heaps[1];
    foreign = posix_store(&directories[0]);
}

static void end(void)
{
    for (size_t i = 0; i < 2; i++) {
        folder_close(&directories[i]);
        memory_store_free(heaps[i]);
    }
    fixture_end();
}

TestSuite(posix_store, .init = begin_posix, .fini = end);
TestSuite(memory_store, .init = begin_memory, .fini = end);

#define CONFORMS(name)       \
    static void name(void);  \
    Test(posix_store, name)  \
    {                        \
        name();              \
    }                        \
    Test(memory_store, name) \
    {                        \
        name();              \
    }                        \
    static void name(void)

static bool put(store to, const char *key, const char *text)
{
    bool created = false;
    MUST(store_put_if_absent(to, key, text, strlen(text), &created, &fixture_error));
    return created;
}

static void expect_bytes(store from, const char *key, const void *bytes, size_t size_bytes)
{
    store_object opened;
    MUST(store_open(from, key, &opened, &fixture_error));
    cr_assert_eq(opened.size_bytes, size_bytes);
    char *found = malloc(size_bytes + 1);
    MUST(store_read(&opened, found, size_bytes, 0, &fixture_error));
    cr_assert(memcmp(found, bytes, size_bytes) == 0, "%s holds other bytes", key);
    free(found);
    store_close(&opened);
}

static void expect_text(store from, const char *key, const char *text)
{
    expect_bytes(from, key, text, strlen(text));
}

/* `expected` is "<key>:<size> " for each object. */
static void expect_listing(store from, const char *expected)
{
    store_listing listing;
    MUST(store_list(from, &listing, &fixture_error));
    buffer text = {0};
    buffer_append_text(&text, "[");
    for (size_t i = 0; i < listing.count; i++) {
        buffer_printf(&text, "%s:%zu ", listing.items[i].key, (size_t)listing.items[i].size_bytes);
    }
    cr_assert_str_eq(text.data + 1, expected);
    buffer_free(&text);
    store_listing_free(&listing);
}

static char *make_pattern(size_t size_bytes)
{
    char *bytes = malloc(size_bytes);
    cr_assert_not_null(bytes);
    for (size_t i = 0; i < size_bytes; i++) {
        bytes[i] = (char)(i % 251);
    }
    return bytes;
}

CONFORMS(reads_any_range_within_an_object)
{
    cr_assert(put(first, "digits", "0123456789"));
    store_object opened;
    MUST(store_open(first, "digits", &opened, &fixture_error));
    cr_assert_gt(opened.preferred_read_bytes, 0);
    char found[11] = {0};
    MUST(store_read(&opened, found, 3, 7, &fixture_error));
    cr_assert_str_eq(found, "789");
    MUST(store_read(&opened, found, 0, 10, &fixture_error));
    MUST_FAIL(store_read(&opened, found, 4, 7, &fixture_error), CKPTD_ERR_DAMAGED,
              "first/digits is cut short");
    MUST_FAIL(store_read(&opened, found, 2, UINT64_MAX, &fixture_error), CKPTD_ERR_DAMAGED,
              "short");
    store_close(&opened);
    store_close(&opened);
}

CONFORMS(holds_an_empty_object)
{
    cr_assert(put(first, "empty", ""));
    expect_text(first, "empty", "");
    expect_listing(first, "empty:0 ");
}

CONFORMS(names_what_is_absent)
{
    store_object opened;
    MUST_FAIL(store_open(first, "absent", &opened, &fixture_error), CKPTD_ERR_NOT_FOUND,
              "first/absent");
    cr_assert_null(opened.state);
    bool created = true;
    MUST_FAIL(store_clone(first, "absent", second, "copy", &created, &fixture_error),
              CKPTD_ERR_NOT_FOUND, "first/absent");
    cr_assert_not(created);
    MUST(store_remove(first, "absent", &fixture_error));
}

CONFORMS(refuses_keys_that_are_no_plain_name)
{
    char longest[NAME_MAX + 2] = {0};
    memset(longest, 'k', NAME_MAX);
    cr_assert(put(first, longest, "fits"));
    cr_assert(put(first, "sound", "text"));
    longest[NAME_MAX] = 'k';
    const char *const keys[] = {"", ".", "..", ".hidden", "a/b", "../second/x", longest};
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        bool created = false;
        MUST_FAIL(store_put_if_absent(first, keys[i], "x", 1, &created, &fixture_error),
                  CKPTD_ERR_INVALID, "hold");
        MUST_FAIL(store_clone(first, "sound", first, keys[i], &created, &fixture_error),
                  CKPTD_ERR_INVALID, "hold");
        MUST_FAIL(store_remove(first, keys[i], &fixture_error), CKPTD_ERR_INVALID, "hold");
    }
    expect_listing(second, "");
}

CONFORMS(opens_a_path_unless_it_leads_out)
{
    char too_long[NAME_MAX + 2] = {0};
    memset(too_long, 'k', NAME_MAX + 1);
    cr_assert(put(second, "x", "text"));
    store_object opened;
    const char *const keys[] = {"",   ".",     "..",          "/x",    "a//b",
                                "a/", "a/./b", "../second/x", too_long};
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        MUST_FAIL(store_open(first, keys[i], &opened, &fixture_error), CKPTD_ERR_INVALID, "hold");
    }
    cr_assert_eq(store_open(first, "a/b", &opened, &fixture_error), CKPTD_ERR_NOT_FOUND);
    cr_assert_eq(store_open(first, ".hidden", &opened, &fixture_error), CKPTD_ERR_NOT_FOUND);
}

CONFORMS(never_replaces_an_object)
{
    cr_assert(put(first, "key", "old"));
    cr_assert_not(put(first, "key", "newer"));
    cr_assert(put(second, "other", "newest"));
    cr_assert(put(foreign, "other", "newest"));
    bool created = true;
    MUST(store_clone(second, "other", first, "key", &created, &fixture_error));
    cr_assert_not(created);
    MUST(store_clone(foreign, "other", first, "key", &created, &fixture_error));
    cr_assert_not(created);
    expect_text(first, "key", "old");
    expect_listing(first, "key:3 ");
}

CONFORMS(shows_an_object_only_once_it_is_whole)
{
    store_writer writer;
    MUST(store_create(first, "key", &writer, &fixture_error));
    MUST(store_append(&writer, "one ", 4, &fixture_error));
    MUST(store_append(&writer, "two", 3, &fixture_error));
    store_object opened;
    MUST_FAIL(store_open(first, "key", &opened, &fixture_error), CKPTD_ERR_NOT_FOUND, "key");
    expect_listing(first, "");
    bool created = false;
    MUST(store_finish(&writer, &created, &fixture_error));
    cr_assert(created);
    store_abort(&writer);
    expect_text(first, "key", "one two");
}

CONFORMS(forgets_an_aborted_object)
{
    store_writer writer;
    MUST(store_create(first, "key", &writer, &fixture_error));
    MUST(store_append(&writer, "lost", 4, &fixture_error));
    store_abort(&writer);
    expect_listing(first, "");
    cr_assert(put(first, "key", "kept"));
}

enum { RACERS = 8 };

typedef struct race {
    atomic_uint winners;
    atomic_uint winner;
    atomic_uint failures;
} race;

static void race_to_put(void *argument, unsigned member)
{
    race *self = argument;
    bool created = false;
    ckptd_error error;
    self->failures +=
        store_put_if_absent(first, "key", &member, sizeof member, &created, &error) != CKPTD_OK;
    if (created) {
        self->winners++;
        self->winner = member;
    }
}

CONFORMS(lets_one_of_many_writers_create)
{
    for (int round = 0; round < 5; round++) {
        race self = {0};
        thread_team(RACERS, race_to_put, &self);
        const unsigned winner = self.winner;
        cr_assert(self.failures == 0 && self.winners == 1);
        expect_bytes(first, "key", &winner, sizeof winner);
        MUST(store_remove(first, "key", &fixture_error));
    }
}

CONFORMS(lists_in_order_of_key)
{
    cr_assert(put(first, "b", "22") && put(first, "c", "1") && put(first, "B", "333"));
    expect_listing(first, "B:3 b:2 c:1 ");
    MUST(store_remove(first, "b", &fixture_error));
    expect_listing(first, "B:3 c:1 ");
    expect_listing(second, "");
}

CONFORMS(makes_clones_that_outlive_their_source)
{
    const size_t size_bytes = 4 * MIB + 5; /* more than one copy's buffer */
    char *bytes = make_pattern(size_bytes);
    bool created = false;
    MUST(store_put_if_absent(first, "source", bytes, size_bytes, &created, &fixture_error));
    const store targets[] = {first, second, foreign};
    for (size_t i = 0; i < COUNT_OF(targets); i++) {
        MUST(store_clone(first, "source", targets[i], "clone", &created, &fixture_error));
        cr_assert(created);
    }
    MUST(store_remove(first, "source", &fixture_error));
    for (size_t i = 0; i < COUNT_OF(targets); i++) {
        expect_bytes(targets[i], "clone", bytes, size_bytes);
    }
    free(bytes);
}

CONFORMS(reads_the_same_past_the_cache)
{
    enum { STEP = STORE_UNCACHED_ALIGNMENT, TAIL = 100 };
    char *bytes = make_pattern(STEP + TAIL);
    bool created = false;
    MUST(store_put_if_absent(first, "key", bytes, STEP + TAIL, &created, &fixture_error));
    char *found = aligned_alloc(STEP, 2 * (size_t)STEP);
    store_object opened;
    MUST(store_open(first, "key", &opened, &fixture_error));
    store_bypass_cache(&opened);
    MUST(store_read(&opened, found, STEP, 0, &fixture_error));
    MUST(store_read(&opened, found + STEP, TAIL, STEP, &fixture_error));
    cr_assert(memcmp(found, bytes, STEP + TAIL) == 0);
    store_close(&opened);
    free(found);
    free(bytes);
}

Test(posix_store, shares_a_clones_bytes_and_leaves_no_drafts)
{
    cr_assert(put(first, "source", "text"));
    cr_assert_not(put(first, "source", "again"));
    bool created = false;
    MUST(store_clone(first, "source", second, "clone", &created, &fixture_error));
    struct stat status;
    cr_assert(stat("second/clone", &status) == 0 && status.st_nlink == 2);
    folder_items names;
    MUST(folder_list(&directories[0], &names, &fixture_error));
    cr_assert_eq(names.count, 1);
    folder_items_free(&names);
}

Test(posix_store, leaves_alone_what_is_no_regular_file)
{
    tamper_write("second/outside", "secret", 6);
    cr_assert(mkdir("first/folder", 0700) == 0 && symlink("../second/outside", "first/link") == 0);
    expect_listing(first, "");
    store_object opened;
    MUST_FAIL(store_open(first, "link", &opened, &fixture_error), CKPTD_ERR_IO, "symbolic link");
    MUST_FAIL(store_open(first, "folder", &opened, &fixture_error), CKPTD_ERR_DAMAGED, "regular");
    cr_assert_not(put(first, "link", "text"));
    MUST(store_remove(first, "folder", &fixture_error));
    MUST(store_remove(first, "link", &fixture_error));
    cr_assert(access("first/folder", F_OK) == 0 && tamper_holds("first/link", "secret"));
}
