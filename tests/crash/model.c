#include "tests/crash/model.h"

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/codec/hash.h"
#include "common/util/size.h"
#include "tests/crash/sandbox.h"

enum { MAX_FILE_BYTES = 2 * 65536 };

typedef struct node {
    event_kind kind;
    int folder; /* NO_NODE while it has no entry */
    const char *name;
    const struct node *body; /* itself, or the file that it is a hard link to */
    size_t size_bytes;
    char bytes[MAX_FILE_BYTES + 1];
} node;

static node nodes[MAX_NODES];
static int node_count;

static bool is_entry(const event *call)
{
    return call->kind <= EVENT_UNLINK;
}

static void resize(node *file, size_t size_bytes)
{
    assert(size_bytes <= MAX_FILE_BYTES);
    if (size_bytes > file->size_bytes) {
        memset(file->bytes + file->size_bytes, 0, size_bytes - file->size_bytes);
    }
    file->size_bytes = size_bytes;
}

/* A torn write has its full size, but only the bytes on one side of the tear. */
static void apply_write(const trace *log, const event *call, uint64_t tear)
{
    node *file = &nodes[call->node];
    resize(file, size_max(file->size_bytes, call->offset + call->size_bytes));
    const size_t cut = tear / 2 % call->size_bytes;
    const size_t from = tear % 2 == 1 ? cut : 0;
    const size_t to = tear == 0 || tear % 2 == 1 ? call->size_bytes : cut;
    memcpy(file->bytes + call->offset + from, log->data + call->data_at + from, to - from);
}

static void apply_entry(const event *call)
{
    for (int i = 1; i < node_count; i++) {
        if (nodes[i].folder == call->folder && strcmp(nodes[i].name, call->name) == 0) {
            nodes[i].folder = NO_NODE;
        }
    }
    if (call->kind != EVENT_UNLINK) {
        nodes[call->node].folder = call->folder;
        nodes[call->node].name = call->name;
    }
}

static void find_safe(const trace *log, uint32_t count, bool *safe)
{
    bool synced[MAX_NODES] = {0};
    for (uint32_t i = count; i-- > 0;) {
        const event *call = &log->events[i];
        synced[call->node] |= call->kind == EVENT_SYNC;
        safe[i] = !is_entry(call)
                      ? synced[call->node]
                      : synced[call->folder] || (call->from != NO_NODE && synced[call->from]);
    }
}

static bool survives(const event *call, bool is_last, unsigned chosen, uint64_t *seed)
{
    switch (chosen) {
    case FATE_KEEP_ALL:
        return true;
    case FATE_DROP_ALL:
        return false;
    case FATE_KEEP_ENTRIES:
        return is_entry(call);
    case FATE_KEEP_RENAMES:
        return call->kind == EVENT_RENAME;
    case FATE_KEEP_LAST:
        return is_last;
    default:
        return random_next(seed) % 4 < 2 + chosen % 2;
    }
}

static bool is_reachable(int number)
{
    while (number > 0) {
        number = nodes[number].folder;
    }
    return number == 0;
}

static uint64_t hash_disk(void)
{
    hash_stream stream;
    hash_start(&stream);
    for (int i = 1; i < node_count; i++) {
        if (is_reachable(i)) {
            hash_update(&stream, &nodes[i].folder, sizeof nodes[i].folder);
            hash_update(&stream, nodes[i].name, strlen(nodes[i].name) + 1);
            hash_update(&stream, nodes[i].body->bytes, nodes[i].body->size_bytes);
        }
    }
    return hash_digest(&stream).low;
}

static void add_node(const trace *log, const event *call)
{
    node *made = &nodes[call->node];
    node_count = call->node + 1;
    made->kind = call->kind;
    made->body = call->kind == EVENT_SHARE ? nodes[call->origin].body : made;
    made->folder = NO_NODE;
    made->size_bytes = call->size_bytes;
    memcpy(made->bytes, log->data + call->data_at, call->size_bytes);
    made->bytes[call->size_bytes] = '\0';
}

uint64_t model_crash(const trace *log, uint32_t count, unsigned chosen)
{
    bool safe[MAX_EVENTS];
    find_safe(log, count, safe);
    uint64_t seed = (uint64_t)chosen * MAX_EVENTS + count;
    node_count = 1;
    for (uint32_t i = 0; i < count; i++) {
        const event *call = &log->events[i];
        if (call->kind <= EVENT_LINK) {
            add_node(log, call);
        }
        if (!safe[i] && !survives(call, i + 1 == count, chosen, &seed)) {
            continue;
        }
        if (is_entry(call)) {
            apply_entry(call);
        } else if (call->kind == EVENT_RESIZE) {
            resize(&nodes[call->node], call->size_bytes);
        } else if (call->kind == EVENT_WRITE) {
            const bool torn = !safe[i] && chosen >= FATE_RANDOM && random_next(&seed) % 2 == 0;
            apply_write(log, call, torn ? random_next(&seed) : 0);
        }
    }
    return hash_disk();
}

static bool write_node(const node *each, const char *path)
{
    if (each->kind != EVENT_FILE) {
        return (each->kind == EVENT_LINK ? symlink(each->bytes, path) : mkdir(path, 0700)) == 0;
    }
    const int fd = open(path, O_WRONLY | O_CREAT | O_EXCL, 0600);
    return fd >= 0 && write(fd, each->bytes, each->size_bytes) == (ssize_t)each->size_bytes &&
           close(fd) == 0;
}

/* NOLINTNEXTLINE(misc-no-recursion): a run is four levels deep */
static bool write_folder(int number, const char *path)
{
    for (int i = 1; i < node_count; i++) {
        if (nodes[i].folder == number) {
            const sandbox_path inner = sandbox_join(path, nodes[i].name);
            struct stat status;
            EXPECT(write_node(nodes[i].body, inner.text) && lstat(inner.text, &status) == 0,
                   "making %s: %s", inner.text, strerror(errno));
            shared->log.inodes[i] = status.st_ino;
            PASS(write_folder(i, inner.text));
        }
    }
    return true;
}

bool model_write_disk(void)
{
    shared->log.node_count = node_count;
    memset(shared->log.inodes + 1, 0, sizeof shared->log.inodes - sizeof(ino_t));
    return sandbox_empty_disk() && write_folder(0, SANDBOX_DISK);
}
