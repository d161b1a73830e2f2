#include "tests/fuzz/script.h"

#include "proto/requests.h"
#include "tests/fuzz/example.h"
#include "tests/fuzz/harness.h"

static void cue(buffer *text, script_cue which)
{
    buffer_printf(text, "%c", which);
}

static void say(buffer *text, const char *op)
{
    json_out out = message_request(op);
    json_end(&out, text);
}

static void say_open_for(buffer *text, const save_meta *meta, bool only_files)
{
    json_out out = message_request("open");
    json_add_flag(&out, out.root, "only_files", only_files);
    json_add_count(&out, out.root, "protocol", PROTOCOL_VERSION);
    json_add_text(&out, out.root, "path", "run");
    json_add_text(&out, out.root, "directory", "1:2");
    json_add_flag(&out, out.root, "takes_slot", true);
    json_add_count(&out, out.root, "epoch", meta->epoch);
    json_add_text(&out, out.root, "writer", meta->writer.text);
    cue(text, CUE_RUN);
    json_end(&out, text);
}

static void say_open(buffer *text, const save_meta *meta)
{
    say_open_for(text, meta, false);
}

static void say_reserve(buffer *text)
{
    json_out out = message_request("reserve");
    json_add_count(&out, out.root, "slot_bytes", GIB);
    json_add_count(&out, out.root, "slots", 2);
    json_add_count(&out, out.root, "room_bytes", 4 * GIB);
    json_add_count(&out, out.root, "resident_bytes", KIB);
    json_end(&out, text);
}

typedef enum save_kind { PLAIN, WITH_FILE, MEMORY_ONLY, IN_WINDOWS } save_kind;

static void say_save(buffer *text, save_meta *meta, save_kind kind)
{
    json_out out = message_request("save");
    meta_write(meta, &out, out.root);
    json_add_text(&out, out.root, "codec", "auto");
    json_add_count(&out, out.root, "slot", 0);
    json_add_count(&out, out.root, "table_offset", SCRIPT_TABLE_OFFSET);
    json_add_count(&out, out.root, "table_bytes", slot_table_size(&example_table));
    if (kind == WITH_FILE) {
        cJSON *item = json_add_object(&out, json_add_array(&out, out.root, "files"), NULL);
        json_add_text(&out, item, "name", example_file.name);
        json_add_count(&out, item, "size", example_file.size_bytes);
    } else if (kind == MEMORY_ONLY) {
        json_add_flag(&out, out.root, "memory_only", true);
    } else if (kind == IN_WINDOWS) {
        json_add_count(&out, out.root, "ring_bytes", MESSAGE_MIN_RING_BYTES);
        json_add_count(&out, out.root, "data_bytes", EXAMPLE_DATA_BYTES);
    }
    cue(text, CUE_SLOT);
    json_end(&out, text);
    if (kind == IN_WINDOWS) {
        out = message_request("fill");
        json_add_count(&out, out.root, "sequence", meta->sequence);
        json_add_count(&out, out.root, "filled_bytes", EXAMPLE_DATA_BYTES);
        json_end(&out, text);
    }
    meta->sequence++;
    meta->step++;
}

static void say_remove(buffer *text, save_meta *meta, const char *label)
{
    json_out out = message_request("remove");
    json_add_count(&out, out.root, "sequence", meta->sequence++);
    json_add_count(&out, out.root, "needs_from", 1);
    json_add_count(&out, out.root, "lineage", meta->lineage);
    meta_write_policy(&meta->retention, &out, out.root);
    if (label != NULL) {
        json_add_text(&out, out.root, "label", label);
        json_add_flag(&out, out.root, "with_checkpoint", true);
    } else {
        json_add_count(&out, out.root, "step", (uint64_t)meta->step - 2);
    }
    json_end(&out, text);
}

static void seed_one_save(save_kind kind)
{
    buffer text = {0};
    save_meta meta = example_meta(kind == WITH_FILE);
    say_open(&text, &meta);
    say_save(&text, &meta, kind);
    say(&text, "status");
    harness_seed(text.data, text.size);
    buffer_free(&text);
}

static void say_file(buffer *text, save_meta *meta, file_request target)
{
    const request_message message = {REQUEST_FILE,
                                     .save = {.meta = *meta,
                                              .table_offset = SCRIPT_TABLE_OFFSET,
                                              .table_bytes = slot_table_size(&example_zip_table),
                                              .file = target}};
    cue(text, CUE_ZIP_SLOT);
    cue(text, meta->is_capture ? CUE_CAPTURE : CUE_FILES);
    cue(text, CUE_FILES);
    request_encode(&message, text);
    meta->sequence++;
}

static void seed_lone_files(void)
{
    buffer text = {0};
    save_meta meta = example_meta(false);
    say_open_for(&text, &meta, true);
    say_file(&text, &meta, (file_request){CKPTD_TORCH_ZIP, "a.pt", "files/a.pt", .mode = 0600});
    say_file(&text, &meta, (file_request){CKPTD_TORCH_ZIP, "a.pt", "a.pt", "b.pt", .mode = 0600});
    say(&text, "status");
    harness_seed(text.data, text.size);
    buffer_free(&text);
}

static void seed_capture(void)
{
    buffer text = {0};
    save_meta meta = example_meta(false);
    meta.is_capture = true;
    say_open(&text, &meta);
    say_file(&text, &meta, (file_request){CKPTD_TORCH_ZIP, "a.pt", .key = "model"});
    say_file(&text, &meta, (file_request){CKPTD_TORCH_ZIP, "b.pt", .number = 1});
    request_encode(
        &(request_message){REQUEST_COMMIT, .save = {.meta = meta, .commit.file_count = 2}}, &text);
    harness_seed(text.data, text.size);
    buffer_free(&text);
}

static void seed_history(void)
{
    buffer text = {0};
    save_meta meta = example_meta(true);
    say_open(&text, &meta);
    say_reserve(&text);
    say_save(&text, &meta, PLAIN);
    say_save(&text, &meta, MEMORY_ONLY);
    say(&text, "flush");
    say_remove(&text, &meta, "best");
    say_remove(&text, &meta, NULL);
    say(&text, "close");
    harness_seed(text.data, text.size);
    buffer_free(&text);
}

/* A save is sent again: over a second connection, or after the first has ended. */
static void seed_return(script_cue leaving)
{
    buffer text = {0};
    for (int visit = 0; visit < 2; visit++) {
        save_meta meta = example_meta(false);
        say_open(&text, &meta);
        say_save(&text, &meta, PLAIN);
        cue(&text, CUE_SETTLE);
        cue(&text, leaving);
        cue(&text, CUE_SETTLE);
    }
    harness_seed(text.data, text.size);
    buffer_free(&text);
}

/* The second client watches and drains while the first saves and reports. */
static void seed_monitor(bool then_stop)
{
    buffer text = {0};
    save_meta meta = example_meta(false);
    say(&text, "watch");
    cue(&text, CUE_OTHER_CLIENT);
    say_open(&text, &meta);
    say_save(&text, &meta, MEMORY_ONLY);
    buffer_append_text(
        &text, "{\"op\":\"report\",\"saves_skipped\":1,\"stalls_us\":[40,9000],"
               "\"accepted\":{\"sequence\":2,\"step\":9},\"failures\":{\"count\":1,"
               "\"sequence\":2,\"step\":9,\"error\":{\"code\":\"cuda\",\"message\":\"x\"}}}\n");
    cue(&text, CUE_OTHER_CLIENT);
    buffer_printf(&text, "{\"op\":\"drain\",\"stop\":%s}\r\n", then_stop ? "true" : "false");
    say(&text, "metrics");
    cue(&text, CUE_SETTLE);
    buffer_append_text(&text, "{\"op\":\"status\",\"history\":true}");
    harness_seed(text.data, text.size);
    buffer_free(&text);
}

void script_seed_all(void)
{
    seed_monitor(false);
    seed_monitor(true);
    for (save_kind kind = PLAIN; kind <= IN_WINDOWS; kind++) {
        seed_one_save(kind);
    }
    seed_history();
    seed_lone_files();
    seed_capture();
    seed_return(CUE_OTHER_CLIENT);
    seed_return(CUE_HANG_UP);
}
