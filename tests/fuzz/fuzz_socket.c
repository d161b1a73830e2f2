/* The input is a script of what two clients send (script.h). It passes over real sockets into the
 * daemon's own connections, requests, sessions and writers, and ends as checkpoints in a folder.
 * Only the listener and the timer are left out, and this thread turns the loop. */
#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/format/checkpoint_index.h"
#include "common/repo/catalog.h"
#include "common/store/posix.h"
#include "common/util/forkguard.h"
#include "daemon/core.h"
#include "tests/fuzz/example.h"
#include "tests/fuzz/harness.h"
#include "tests/fuzz/script.h"

enum { WATCHED_FDS = 256 };

typedef struct peer {
    int fd; /* -1 until it speaks */
    inbox input;
    size_t requests;
    size_t replies;
    bool line_has_text;
} peer;

static const daemon_config config = {
    .memory_bytes = GIB, .hold_ms = 3600000, .workers = 2, .links = true};
static uv_loop_t loop;
static core node; /* a new one for each script */

static peer peers[2];
static folder run_folder = {.fd = -1};
static int cue_fds[CUE_CAPTURE + 1];
static bool has_stock_files; /* the script has passed a slot that can make one */
static size_t durable_count;
static size_t most_runs;

static void check_message(peer *self, const char *line, size_t length)
{
    cJSON *message = NULL;
    MUST(json_parse(line, length, CKPTD_ERR_PROTOCOL, &message, &harness_error));
    const char *event = cJSON_GetStringValue(json_find(message, "event"));
    const cJSON *ok = json_find(message, "ok");
    const ckptd_code code = message_read_error(message, &harness_error);
    if (event == NULL) {
        REQUIRE(code == CKPTD_OK ? cJSON_IsTrue(ok) : cJSON_IsFalse(ok));
        self->replies++;
    } else {
        REQUIRE((code != CKPTD_OK) == (strcmp(event, "failed") == 0));
        durable_count += strcmp(event, "durable") == 0;
    }
    if (code != CKPTD_OK) {
        harness_check_refusal(code);
    }
    cJSON_Delete(message);
}

static void hear(peer *self)
{
    for (bool idle = false; self->fd >= 0 && !idle && !self->input.ended;) {
        MUST(inbox_receive(&self->input, self->fd, &idle, &harness_error));
        const char *line = NULL;
        size_t length = 0;
        while (inbox_next_line(&self->input, &line, &length)) {
            check_message(self, line, length);
        }
    }
}

static void turn(uv_run_mode mode)
{
    uv_run(&loop, mode);
    most_runs = size_max(most_runs, node.sessions.count);
    hear(&peers[0]);
    hear(&peers[1]);
}

static void hang_up(peer *self)
{
    forkguard_close(&self->fd);
    inbox_clear(&self->input);
    *self = (peer){.fd = -1, .input.max_line_bytes = MESSAGE_MAX_REPLY_BYTES};
}

static void speak(peer *self, const uint8_t *text, size_t size, const int *fds, size_t fd_count)
{
    if (node.state == SERVER_STOPPED) {
        return;
    }
    if (self->fd < 0) {
        int pair[2];
        REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair) == 0);
        self->fd = pair[0];
        core_accept(&node, pair[1], false);
    }
    const ssize_t sent = channel_send(self->fd, text, size, fds, fd_count);
    for (ssize_t i = 0; i < sent; i++) {
        if (text[i] == '\n') {
            self->requests += self->line_has_text;
            self->line_has_text = false;
        } else if (text[i] != ' ' && text[i] != '\t' && text[i] != '\r') {
            self->line_has_text = true;
        }
    }
    /* A drain may be waiting for the script. */
    do {
        turn(UV_RUN_NOWAIT);
    } while (self->replies < self->requests && !self->input.ended &&
             TAILQ_EMPTY(&node.drains.waiting));
    /* Every request has one reply, and only a last refusal comes unasked. A daemon that stops ends
     * the input, which makes a request of an unfinished line. */
    const bool has_one_more =
        self->input.ended || (server_is_stopping(node.state) && self->line_has_text);
    REQUIRE(self->replies <= self->requests + has_one_more);
}

/* A save in windows may be waiting for the script, so it does not count. */
static bool is_busy(void)
{
    const session *each = NULL;
    TAILQ_FOREACH (each, &node.sessions.all, link) {
        const job *work = session_current_job(each);
        if (work != NULL ? work->stream == JOB_STREAM_NONE : each->task.activity != SESSION_IDLE) {
            return true;
        }
    }
    return false;
}

static int open_run_folder(void)
{
    if (run_folder.fd < 0) {
        MUST(folder_make_in(&harness_folder, "run", &run_folder, NULL, &harness_error));
        REQUIRE(mkdirat(run_folder.fd, NAME_PENDING, 0700) == 0);
        REQUIRE(mkdirat(run_folder.fd, name_epoch_path(1, false).text, 0700) == 0);
    }
    return run_folder.fd;
}

static bool is_cue(uint8_t byte)
{
    return (byte >= CUE_RUN && byte <= CUE_ZIP_SLOT) || byte == CUE_FILES || byte == CUE_CAPTURE;
}

/* The folders are made when a script first asks for them, and go with the run's. */
static int fd_for(script_cue which)
{
    has_stock_files |= which == CUE_ZIP_SLOT;
    if (cue_fds[which] < 0) {
        const save_meta meta = {.step = example_meta(false).step, .is_capture = true};
        const inner_path capture =
            name_in(name_epoch_path(1, false).text, meta_folder_name(&meta).text);
        const char *path = which == CUE_CAPTURE ? capture.text : ".files";
        mkdirat(open_run_folder(), path, 0700);
        cue_fds[which] = openat(run_folder.fd, path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    }
    return cue_fds[which] >= 0 ? cue_fds[which] : cue_fds[CUE_PIPE];
}

static void play(const uint8_t *data, size_t size)
{
    peer *speaker = &peers[0];
    int fds[CHANNEL_MAX_FDS];
    size_t fd_count = 0;
    for (size_t at = 0, end = 1; at < size; at = end++) {
        if (!is_cue(data[at])) {
            while (end < size && !is_cue(data[end])) {
                end++;
            }
            speak(speaker, data + at, end - at, fds, fd_count);
            fd_count = 0;
        } else if (data[at] == CUE_OTHER_CLIENT) {
            speaker = &peers[speaker == &peers[0]];
        } else if (data[at] == CUE_HANG_UP) {
            hang_up(speaker);
            turn(UV_RUN_NOWAIT);
        } else if (data[at] == CUE_SETTLE) {
            while (is_busy()) {
                turn(UV_RUN_ONCE);
            }
        } else if (fd_count + 1 + (data[at] == CUE_RUN) <= CHANNEL_MAX_FDS) {
            if (data[at] == CUE_RUN) {
                fds[fd_count++] = open_run_folder();
            }
            fds[fd_count++] = fd_for(data[at]);
        }
    }
}

static void finish(void)
{
    for (size_t i = 0; i < COUNT_OF(peers); i++) {
        shutdown(peers[i].fd, SHUT_WR);
    }
    while (node.clients.count > node.watchers.watcher_count || node.sessions.count > 0) {
        turn(UV_RUN_ONCE);
    }
    hang_up(&peers[0]);
    hang_up(&peers[1]);
    while (node.clients.count > 0 || node.sessions.count > 0) {
        turn(UV_RUN_ONCE);
    }
    /* No slot may be left in the budget, and no watcher or drain: core_close asserts that. */
    core_drain(&node, "the script is over");
    REQUIRE(uv_run(&loop, UV_RUN_DEFAULT) == 0);
    REQUIRE(!node.drains.stop_wanted);
    core_close(&node);
}

static void on_state(void *context, server_state state)
{
    (void)context;
    REQUIRE(server_is_stopping(state));
}

/* Whatever was said, all that is listed is whole, and what was acknowledged left something. */
static void check_run(void)
{
    catalog list = {0};
    MUST(catalog_refresh(&run_folder, &list, &harness_error));
    REQUIRE(list.count > 0 || durable_count == 0 || has_stock_files);
    for (size_t i = 0; i < list.count; i++) {
        folder checkpoint;
        const manifest *parsed = &list.items[i]->root;
        checkpoint_index loaded;
        MUST(catalog_item_open(&run_folder, list.items[i], &checkpoint, &harness_error));
        MUST(checkpoint_index_load(posix_store(&checkpoint), parsed->indexes, parsed->meta.ranks, 0,
                                   &loaded, &harness_error));
        REQUIRE(loaded.tensors.count == example_table.count || has_stock_files);
        checkpoint_index_free(&loaded);
        folder_close(&checkpoint);
    }
    catalog_free(&list);
    forkguard_close(&cue_fds[CUE_FILES]);
    forkguard_close(&cue_fds[CUE_CAPTURE]);
    folder_close(&run_folder);
    MUST(folder_remove(&harness_folder, "run", &harness_error));
}

static int count_free_fds(void)
{
    struct pollfd all[WATCHED_FDS];
    for (int fd = 0; fd < WATCHED_FDS; fd++) {
        all[fd] = (struct pollfd){.fd = fd};
    }
    while (poll(all, WATCHED_FDS, 0) < 0) {
    }
    int count = 0;
    for (int fd = 0; fd < WATCHED_FDS; fd++) {
        count += (all[fd].revents & POLLNVAL) != 0;
    }
    return count;
}

bool target_run(const uint8_t *data, size_t size)
{
    const int free_fds = count_free_fds();
    durable_count = most_runs = 0;
    has_stock_files = false;
    const core_options options = {.loop = &loop,
                                  .config = &config,
                                  .kind = DAEMON_KIND_FOREGROUND,
                                  .socket_path = "",
                                  .max_connections = 16,
                                  .on_state = on_state};
    MUST(core_open(&node, &options, &harness_error));
    harness_mark_heap();
    play(data, size);
    finish();
    const size_t buffer_count = ENCODE_POOL_OWN_BUFFERS + has_stock_files; /* for a second path */
    REQUIRE(harness_heap_peak_bytes() <=
            harness_json_allowance(size) + MIB + most_runs * buffer_count * CHUNK_BYTES);
    if (run_folder.fd >= 0) {
        check_run();
    }
    REQUIRE(count_free_fds() >= free_fds);
    return durable_count > 0;
}

static int make_slot(const table *layout)
{
    char resident[1024] = {0};
    const int fd = memfd_create("slot", MFD_ALLOW_SEALING);
    slot_table_write(layout, resident);
    REQUIRE(pwrite(fd, resident, sizeof resident, SCRIPT_TABLE_OFFSET) == sizeof resident);
    return fd;
}

void target_prepare(void)
{
    harness_counts_all_threads = true;
    forkguard_disable();
    REQUIRE(uv_loop_init(&loop) == 0);

    int ends[2];
    REQUIRE(pipe(ends) == 0);
    cue_fds[CUE_RUN] = memfd_create("lock", 0);
    cue_fds[CUE_SLOT] = make_slot(&example_table);
    cue_fds[CUE_UNSEALED] = make_slot(&example_table);
    cue_fds[CUE_ZIP_SLOT] = make_slot(&example_zip_table);
    cue_fds[CUE_FILES] = cue_fds[CUE_CAPTURE] = -1;
    cue_fds[CUE_PIPE] = ends[0];
    REQUIRE(fcntl(cue_fds[CUE_SLOT], F_ADD_SEALS, F_SEAL_SHRINK) == 0);
    REQUIRE(fcntl(cue_fds[CUE_ZIP_SLOT], F_ADD_SEALS, F_SEAL_SHRINK) == 0);
    for (size_t i = 0; i < COUNT_OF(peers); i++) {
        peers[i].fd = -1;
        hang_up(&peers[i]);
    }
    script_seed_all();
}
