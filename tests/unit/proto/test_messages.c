/* Each message against its literal text: encoding gives that text, and so does encoding what was
 * decoded from it. */
#include "proto/events.h"
#include "proto/replies.h"
#include "tests/support/c/fixture.h"

#define WRITER "0123456789abcdef"
#define META(ranks)                                                                          \
    "'save':{'step':7,'epoch':3,'sequence':5,'writer':'" WRITER "','lineage':1,'time_ms':9," \
    "'ranks':" #ranks ",'metrics':{},'retention':{}}"
#define SAVE_HEAD "{'op':'save'," META(1) ",'codec':'lz4',"
#define CAPTURE_META                                                                         \
    "'save':{'step':7,'epoch':3,'sequence':5,'writer':'" WRITER "','lineage':1,'time_ms':9," \
    "'ranks':1,'capture':true,'signature':0,'metrics':{},'retention':{}}"
#define FILE_HEAD(meta)                                                                 \
    "{'op':'file'," meta ",'codec':'auto','slot':1,'table_offset':64,'table_bytes':48," \
    "'busy_waits':0,'memory_only':false,'files':[],'timeout_ms':0,"
#define OPEN_HEAD "{'op':'open','protocol':2,'path':'run','epoch':1,"
#define IDENTITY "'version':'1.2','protocol':2,'pid':42,'kind':'service'"
#define FULL "'error':{'code':'no_space','message':'full'}"

static const daemon_identity identity = {"1.2", 2, 42, DAEMON_KIND_SERVICE};
static const ckptd_error full = {CKPTD_ERR_NO_SPACE, "full"};

static arena memory;
static buffer wire;
static cJSON *json;

static void end(void)
{
    arena_free(&memory);
    buffer_free(&wire);
    cJSON_Delete(json);
}

TestSuite(messages, .fini = end);

static save_meta meta_for(uint32_t ranks)
{
    return (save_meta){.step = 7,
                       .epoch = 3,
                       .sequence = 5,
                       .writer = {WRITER},
                       .lineage = 1,
                       .time_ms = 9,
                       .ranks = ranks};
}

/* Sets `wire` and `json` from a text with ' for ". */
static void receive(const char *text)
{
    buffer_free(&wire);
    buffer_printf(&wire, "%s\n", text);
    for (char *quote = wire.data; (quote = strchr(quote, '\'')) != NULL;) {
        *quote = '"';
    }
    cJSON_Delete(json);
    MUST(json_parse(wire.data, wire.size, CKPTD_ERR_PROTOCOL, &json, &fixture_error));
}

static void expect_wire(buffer *line)
{
    cr_assert_str_eq(line->data, wire.data);
    buffer_free(line);
}

static ckptd_code decode_request(const char *text, request_message *decoded)
{
    receive(text);
    request_op op = REQUEST_NONE;
    TRY(request_decode_op(json, &op, &fixture_error));
    return request_decode(json, op, &memory, decoded, &fixture_error);
}

static void expect_request(request_message message, const char *text)
{
    request_message decoded;
    MUST(decode_request(text, &decoded));
    buffer line = {0};
    request_encode(&message, &line);
    expect_wire(&line);
    request_encode(&decoded, &line);
    expect_wire(&line);
}

static void expect_reply(reply_message message, const char *text)
{
    receive(text);
    cr_assert(!message_is_event(json));
    reply_message decoded;
    MUST(reply_decode(json, &memory, &decoded, &fixture_error));
    buffer line = {0};
    reply_encode(&message, &line);
    expect_wire(&line);
    reply_encode(&decoded, &line);
    expect_wire(&line);
}

static void expect_event(event_message message, const char *text)
{
    receive(text);
    cr_assert(message_is_event(json));
    event_message decoded;
    MUST(event_decode(json, &decoded, &fixture_error));
    buffer line = {0};
    event_encode(&message, &line);
    expect_wire(&line);
    event_encode(&decoded, &line);
    expect_wire(&line);
}

Test(messages, opening_and_closing)
{
    request_message message = {REQUEST_OPEN,
                               .open = {"/run", "1:a:b", 3, {WRITER}, 1, 4, 8, .takes_slot = true}};
#define OPEN                                                                                  \
    "{'op':'open','protocol':2,'path':'/run','directory':'1:a:b','epoch':3,'writer':'" WRITER \
    "','rank':1,'ranks':4,'steps_below':8,'takes_slot':true"
    expect_request(message, OPEN "}");
    message.open.only_files = true;
    expect_request(message, OPEN ",'only_files':true}");
    message.open.only_files = false;
    message.open.has_limits = true;
    message.open.limits = (rlimit_set){{1, 2, 3, 4, 5, 6, 7}};
    expect_request(message, OPEN ",'limits':{'file_bytes':1,'address_bytes':2,'data_bytes':3,"
                                 "'cpu_seconds':4,'stack_bytes':5,'open_files':6,'processes':7}}");
    expect_request((request_message){REQUEST_CLOSE, .close = {true}},
                   "{'op':'close','crashed':true}");
}

Test(messages, reserving)
{
    expect_request((request_message){REQUEST_RESERVE, .reserve = {100, 2, false, 30, 900}},
                   "{'op':'reserve','slot_bytes':100,'slots':2,'held':false,'resident_bytes':30,"
                   "'room_bytes':900}");
    expect_request((request_message){REQUEST_RESERVE, .reserve = {100, 3, true, 30, 900}},
                   "{'op':'reserve','slot_bytes':100,'slots':3,'held':true}");
}

Test(messages, saving)
{
    const ckptd_file file = {.name = "config.json", .size_bytes = 12};
    expect_request((request_message){REQUEST_SAVE, .save = {meta_for(1), CKPTD_CODEC_LZ4, 2, 64, 48,
                                                            6, true, .files = &file, 1, 1000}},
                   SAVE_HEAD "'slot':2,'table_offset':64,'table_bytes':48,'busy_waits':6,"
                             "'memory_only':true,'files':[{'name':'config.json','size':12}],"
                             "'timeout_ms':1000}");
    expect_request((request_message){REQUEST_SAVE,
                                     .save = {meta_for(1), CKPTD_CODEC_LZ4, .table_offset = 8 * MIB,
                                              .ring_bytes = 8 * MIB, GIB}},
                   SAVE_HEAD "'slot':0,'table_offset':8388608,'table_bytes':0,"
                             "'busy_waits':0,'memory_only':false,'ring_bytes':8388608,"
                             "'data_bytes':1073741824,'files':[],'timeout_ms':0}");
    expect_request((request_message){REQUEST_AWAIT, .await = {meta_for(2), 1000}},
                   "{'op':'await'," META(2) ",'timeout_ms':1000}");
    expect_request((request_message){REQUEST_FILL, .fill = {5, 70, false, NULL}},
                   "{'op':'fill','sequence':5,'filled_bytes':70,'give_up':false}");
    expect_request((request_message){REQUEST_FILL, .fill = {5, 70, true, "late"}},
                   "{'op':'fill','sequence':5,'filled_bytes':70,'give_up':true,'reason':'late'}");
    expect_request((request_message){.op = REQUEST_FLUSH}, "{'op':'flush'}");
}

Test(messages, lone_files_and_captures)
{
    request_message message = {
        REQUEST_FILE, .save = {meta_for(1), CKPTD_CODEC_AUTO, 1, 64, 48,
                               .file = {CKPTD_TORCH_ZIP, "a.pt", "/x/a.pt", "b.pt", .mode = 0644}}};
    expect_request(message, FILE_HEAD(META(1)) "'format':'torch','path':'a.pt','shown':'/x/a.pt',"
                                               "'second_name':'b.pt','number':0,'mode':420}");
    message.save.meta.is_capture = true;
    message.save.file = (file_request){CKPTD_SAFETENSORS, "a/b", .key = "model", .number = 2};
    expect_request(message, FILE_HEAD(CAPTURE_META) "'format':'safetensors','path':'a/b',"
                                                    "'key':'model','number':2,'mode':0}");
    message.op = REQUEST_COMMIT;
    message.save.timeout_ms = 1000;
    message.save.commit.file_count = 3;
#define COMMIT "{'op':'commit'," CAPTURE_META ",'timeout_ms':1000,'file_count':3"
    expect_request(message, COMMIT "}");
    message.save.commit.give_up = "late";
    expect_request(message, COMMIT ",'give_up':'late'}");
    cr_assert(request_fd_count(REQUEST_FILE) == 3 && request_fd_count(REQUEST_COMMIT) == 0);
}

Test(messages, a_lone_file_is_private_by_default_and_never_executable)
{
#define LONE FILE_HEAD(META(1)) "'format':'torch','shown':'x',"
    request_message decoded;
    MUST(decode_request(LONE "'path':'a'}", &decoded));
    cr_assert_eq(decoded.save.file.mode, 0600);
    MUST(decode_request(LONE "'path':'a','mode':4095}", &decoded));
    cr_assert_eq(decoded.save.file.mode, 0666);
}

Test(messages, removing)
{
    expect_request(
        (request_message){REQUEST_REMOVE, .remove = {5, 4, 1, {.keep_last = 2}, .step = 7}},
        "{'op':'remove','sequence':5,'needs_from':4,'lineage':1,'retention':{'keep_last':2},"
        "'step':7}");
    expect_request((request_message){REQUEST_REMOVE, .remove = {5, 4, 1, .label = "best", true}},
                   "{'op':'remove','sequence':5,'needs_from':4,'lineage':1,'retention':{},"
                   "'label':'best','with_checkpoint':true}");
}

Test(messages, reporting)
{
    expect_request((request_message){REQUEST_REPORT, .report = {.busy_waits = 0}},
                   "{'op':'report','busy_waits':0,'saves_skipped':0,'stalls_us':[]}");
    request_message message = {REQUEST_REPORT,
                               .report = {1, 2, (uint64_t[]){30, 40}, 2, 5, 7, 3, 4, 6, full}};
#define REPORT                                                             \
    "{'op':'report','busy_waits':1,'saves_skipped':2,'stalls_us':[30,40]," \
    "'accepted':{'sequence':5,'step':7},'failures':{'count':3,'sequence':4,"
    expect_request(message, REPORT "'step':6," FULL "}}");
    message.report.failed_step = -1;
    expect_request(message, REPORT FULL "}}");
}

Test(messages, monitoring)
{
    expect_request((request_message){REQUEST_STATUS, .status = {false}}, "{'op':'status'}");
    expect_request((request_message){REQUEST_STATUS, .status = {true}},
                   "{'op':'status','history':true}");
    expect_request((request_message){.op = REQUEST_METRICS}, "{'op':'metrics'}");
    expect_request((request_message){.op = REQUEST_WATCH}, "{'op':'watch'}");
    expect_request((request_message){REQUEST_DRAIN, .drain = {false}}, "{'op':'drain'}");
    expect_request((request_message){REQUEST_DRAIN, .drain = {true}}, "{'op':'drain','stop':true}");
}

Test(messages, fields_that_are_left_out_have_defaults)
{
    request_message decoded;
    MUST(decode_request(OPEN_HEAD "'writer':'" WRITER "','later':1}", &decoded));
    cr_assert_str_eq(decoded.open.directory, "");
    cr_assert_eq(decoded.open.ranks, 1);
    MUST(decode_request("{'op':'reserve','slot_bytes':1,'slots':1}", &decoded));
    cr_assert_eq(decoded.reserve.room_bytes, COUNT_LIMIT);
    MUST(decode_request(SAVE_HEAD "'slot':0,'table_offset':0,'table_bytes':8}", &decoded));
    cr_assert_eq(decoded.save.timeout_ms, MESSAGE_USUAL_TIMEOUT_MS);
    MUST(decode_request("{'op':'fill','sequence':1,'filled_bytes':0,'give_up':true}", &decoded));
    cr_assert_str_eq(decoded.fill.reason, "no reason was given");
}

Test(messages, bad_requests)
{
#define TABLE "'slot':0,'table_offset':8388608,'table_bytes':8"
#define CAPTURED FILE_HEAD(CAPTURE_META) "'format':'torch',"
#define REMOVE "{'op':'remove','sequence':1,'needs_from':1,'lineage':1,'retention':{}"
    static const struct {
        const char *text;
        ckptd_code code;
        const char *words;
    } cases[] = {
        {"{}", CKPTD_ERR_PROTOCOL, "\"op\" must be a string"},
        {"{'op':'dance'}", CKPTD_ERR_UNSUPPORTED, "there is no op \"dance\""},
        {"{'op':'open','protocol':3}", CKPTD_ERR_UNSUPPORTED, "speaks protocol 3"},
        {OPEN_HEAD "'writer':'me'}", CKPTD_ERR_PROTOCOL, "16 hexadecimal digits"},
        {OPEN_HEAD "'writer':'" WRITER "','rank':1}", CKPTD_ERR_PROTOCOL, "below \"ranks\""},
        {"{'op':'reserve','slot_bytes':1,'slots':4}", CKPTD_ERR_PROTOCOL, "1, 2 or 3"},
        {"{'op':'reserve','slot_bytes':1e14,'slots':1}", CKPTD_ERR_PROTOCOL, "64 TiB"},
        {"{'op':'save'}", CKPTD_ERR_PROTOCOL, "\"save\" must be an object"},
        {"{'op':'save'," META(1) ",'codec':'zip'}", CKPTD_ERR_PROTOCOL, "\"codec\""},
        {SAVE_HEAD "'slot':3}", CKPTD_ERR_PROTOCOL, "0, 1 or 2"},
        {SAVE_HEAD TABLE ",'ring_bytes':4194304,'data_bytes':1}", CKPTD_ERR_PROTOCOL, "ring_bytes"},
        {SAVE_HEAD TABLE ",'ring_bytes':10485760,'data_bytes':1}", CKPTD_ERR_PROTOCOL,
         "ring_bytes"},
        {SAVE_HEAD TABLE ",'files':[{'name':'../x','size':1}]}", CKPTD_ERR_INVALID, "../x"},
        {"{'op':'save'," META(2) ",'codec':'auto'," TABLE ",'memory_only':true}",
         CKPTD_ERR_PROTOCOL, "several ranks"},
        {"{'op':'save'," CAPTURE_META ",'codec':'auto'," TABLE "}", CKPTD_ERR_PROTOCOL,
         "no capture"},
        {FILE_HEAD(META(1)) "'path':'a','shown':'a'}", CKPTD_ERR_PROTOCOL, "\"format\""},
        {FILE_HEAD(META(1)) "'format':'gguf'}", CKPTD_ERR_UNSUPPORTED, "'gguf'"},
        {FILE_HEAD(META(1)) "'format':'torch','path':'a'}", CKPTD_ERR_PROTOCOL, "\"shown\""},
        {LONE "'number':0}", CKPTD_ERR_PROTOCOL, "with a path"},
        {LONE "'path':'a/b'}", CKPTD_ERR_PROTOCOL, "a plain name"},
        {LONE "'path':'..'}", CKPTD_ERR_PROTOCOL, "a plain name"},
        {LONE "'path':'a','second_name':'../b'}", CKPTD_ERR_PROTOCOL, "a plain name"},
        {CAPTURED "'path':'a/../../b'}", CKPTD_ERR_INVALID, "not a path below"},
        {CAPTURED "'path':'/a'}", CKPTD_ERR_INVALID, "not a path below"},
        {CAPTURED "'path':'manifest.json'}", CKPTD_ERR_INVALID, "ckptd uses that name"},
        {CAPTURED "'path':'a','key':''}", CKPTD_ERR_INVALID, "the key"},
        {"{'op':'commit'," META(1) ",'file_count':0}", CKPTD_ERR_PROTOCOL, "a capture"},
        {"{'op':'commit'," CAPTURE_META "}", CKPTD_ERR_PROTOCOL, "\"file_count\""},
        {"{'op':'await'," META(1) "}", CKPTD_ERR_PROTOCOL, "above 1"},
        {"{'op':'fill','sequence':1}", CKPTD_ERR_PROTOCOL, "\"filled_bytes\""},
        {REMOVE "}", CKPTD_ERR_PROTOCOL, "\"step\""},
        {REMOVE ",'label':'a/b'}", CKPTD_ERR_INVALID, "a/b"},
        {"{'op':'report','stalls_us':[-1]}", CKPTD_ERR_PROTOCOL, "\"stalls_us\""},
        {"{'op':'report','stalls_us':[],'failures':{'count':0,'sequence':1," FULL "}}",
         CKPTD_ERR_PROTOCOL, "one or more"},
        {"{'op':'close','crashed':1}", CKPTD_ERR_PROTOCOL, "true or false"},
        {"{'op':'status','history':1}", CKPTD_ERR_PROTOCOL, "\"history\""},
        {"{'op':'drain','stop':1}", CKPTD_ERR_PROTOCOL, "\"stop\""},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        request_message decoded;
        MUST_FAIL(decode_request(cases[i].text, &decoded), cases[i].code, cases[i].words);
    }
}

Test(messages, a_refused_save_can_still_be_named)
{
    request_message decoded = {0};
    MUST_FAIL(decode_request("{'op':'save','save':{'sequence':5,'step':7}}", &decoded),
              CKPTD_ERR_PROTOCOL, "\"epoch\"");
    cr_assert(decoded.save.meta.sequence == 5 && decoded.save.meta.step == 7);
    MUST_FAIL(decode_request("{'op':'save','save':{'sequence':6}}", &decoded), CKPTD_ERR_PROTOCOL,
              "\"step\"");
    cr_assert(decoded.save.meta.sequence == 6 && decoded.save.meta.step == -1);
}

Test(messages, replies)
{
    expect_reply((reply_message){REQUEST_OPEN, .open = {.daemon = identity}},
                 "{'ok':true,'op':'open'," IDENTITY ",'takes_reports':true}");
    expect_reply((reply_message){REQUEST_OPEN, .open = {identity, .has_slot = true, 7, 64, 48}},
                 "{'ok':true,'op':'open'," IDENTITY ",'takes_reports':true,"
                 "'slot':{'step':7,'table_offset':64,'table_bytes':48}}");
    expect_reply((reply_message){REQUEST_RESERVE, .reserve = {true, 100, 2}},
                 "{'ok':true,'op':'reserve','held':true,'slot_bytes':100,'slots':2}");
    expect_reply((reply_message){REQUEST_SAVE, .sequence = 5},
                 "{'ok':true,'op':'save','sequence':5}");
    expect_reply((reply_message){REQUEST_FILE, .sequence = 5},
                 "{'ok':true,'op':'file','sequence':5}");
    expect_reply((reply_message){REQUEST_COMMIT, .sequence = 5},
                 "{'ok':true,'op':'commit','sequence':5}");
    expect_reply((reply_message){REQUEST_AWAIT, .sequence = 5},
                 "{'ok':true,'op':'await','sequence':5}");
    expect_reply((reply_message){REQUEST_REMOVE, .sequence = 5},
                 "{'ok':true,'op':'remove','sequence':5}");
    expect_reply((reply_message){.op = REQUEST_FLUSH}, "{'ok':true,'op':'flush'}");
    expect_reply((reply_message){REQUEST_STATUS, .status = {identity}},
                 "{'ok':true,'op':'status'," IDENTITY "}");
    expect_reply((reply_message){REQUEST_METRICS, .metrics = {"up 1\n"}},
                 "{'ok':true,'op':'metrics','text':'up 1\\n'}");
    expect_reply((reply_message){REQUEST_WATCH, .watch = {identity, true}},
                 "{'ok':true,'op':'watch'," IDENTITY ",'draining':true}");
    const drain_failure failure = {"/run", 1, 7, full};
    expect_reply((reply_message){REQUEST_DRAIN, .drain = {&failure, 1, 2, 3, true}},
                 "{'ok':true,'op':'drain','failed':[{'path':'/run','rank':1,'step':7," FULL "}],"
                 "'saves_durable':2,'saves_failed':3,'stopping':true}");
}

Test(messages, refusals)
{
    expect_reply((reply_message){.error = full}, "{'ok':false," FULL "}");
    expect_reply((reply_message){REQUEST_OPEN, .error = full}, "{'ok':false,'op':'open'," FULL "}");
    expect_reply((reply_message){REQUEST_OPEN, full, .open = {.limited = true, .draining = true}},
                 "{'ok':false,'op':'open','limited':true,'draining':true," FULL "}");
    expect_reply((reply_message){REQUEST_RESERVE, .error = full},
                 "{'ok':false,'op':'reserve','held':false," FULL "}");
    expect_reply((reply_message){REQUEST_SAVE, full, .sequence = 5},
                 "{'ok':false,'op':'save','sequence':5," FULL "}");
    expect_reply((reply_message){REQUEST_SAVE, full, .unread = true},
                 "{'ok':false,'op':'save'," FULL "}");
}

Test(messages, events)
{
    expect_event((event_message){EVENT_PROGRESS, 5, .progress = {10, 20}},
                 "{'event':'progress','sequence':5,'done_bytes':10,'total_bytes':20}");
    expect_event((event_message){EVENT_ROOM, 5, .room = {10}},
                 "{'event':'room','sequence':5,'consumed_bytes':10}");
    expect_event((event_message){EVENT_RELEASED, .sequence = 5},
                 "{'event':'released','sequence':5}");
    expect_event((event_message){EVENT_SUPERSEDED, .sequence = 5},
                 "{'event':'superseded','sequence':5}");
    expect_event((event_message){EVENT_REMOVED, .sequence = 5}, "{'event':'removed','sequence':5}");
    expect_event((event_message){EVENT_DURABLE, 5, .durable = {7, "000001-step-7", 20, 10, 1}},
                 "{'event':'durable','sequence':5,'step':7,'checkpoint':'000001-step-7',"
                 "'raw_bytes':20,'stored_bytes':10,'nan_tensors':1}");
    expect_event((event_message){EVENT_FAILED, 5, .failed = {7, false, full}},
                 "{'event':'failed','sequence':5,'step':7,'cancelled':false," FULL "}");
    expect_event((event_message){EVENT_FAILED, 5, .failed = {-1, true, full}},
                 "{'event':'failed','sequence':5,'cancelled':true," FULL "}");
    expect_event((event_message){EVENT_WARNING, .warning = {"mind"}},
                 "{'event':'warning','message':'mind'}");
}

Test(messages, heads_of_watch_events)
{
    buffer line = {0};
    json_out out = watch_event_build(&(watch_event_head){"opened", 9, "/run", 1, 3});
    json_end(&out, &line);
    receive("{'event':'opened','time_ms':9,'path':'/run','rank':1,'epoch':3}");
    expect_wire(&line);
    out = watch_event_build(&(watch_event_head){.name = "stopping", .time_ms = 9});
    json_end(&out, &line);
    receive("{'event':'stopping','time_ms':9}");
    expect_wire(&line);
}

Test(messages, what_is_unknown_passes_and_what_is_malformed_fails)
{
    event_message event;
    reply_message reply;
    receive("{'event':'uploaded','sequence':'any'}");
    MUST(event_decode(json, &event, &fixture_error));
    cr_assert_eq(event.kind, EVENT_UNKNOWN);
    receive("{'ok':true,'op':'upload'}");
    MUST(reply_decode(json, NULL, &reply, &fixture_error));
    cr_assert(reply.op == REQUEST_NONE && reply.error.code == CKPTD_OK);

    receive("{'event':'room','sequence':1}");
    MUST_FAIL(event_decode(json, &event, &fixture_error), CKPTD_ERR_PROTOCOL, "consumed_bytes");
    receive("{'event':'failed','sequence':1}");
    MUST_FAIL(event_decode(json, &event, &fixture_error), CKPTD_ERR_PROTOCOL, "\"error\"");
    receive("{'ok':true,'op':'open'}");
    MUST_FAIL(reply_decode(json, NULL, &reply, &fixture_error), CKPTD_ERR_PROTOCOL, "\"pid\"");
    receive("{'ok':true,'op':'drain','failed':[]}");
    MUST_FAIL(reply_decode(json, NULL, &reply, &fixture_error), CKPTD_ERR_PROTOCOL, "\"op\"");
}
