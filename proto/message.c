#include "proto/message.h"

#include <string.h>

static const char *const codec_names[] = {
    [CKPTD_CODEC_AUTO] = "auto",
    [CKPTD_CODEC_LZ4] = "lz4",
    [CKPTD_CODEC_NONE] = "none",
};

json_out message_request(const char *op)
{
    json_out out = json_begin();
    json_add_text(&out, out.root, "op", op);
    return out;
}

void message_add_error(json_out *out, cJSON *parent, const char *key, const ckptd_error *error)
{
    cJSON *object = json_add_object(out, parent, key);
    json_add_text(out, object, "code", ckptd_code_name(error->code));
    json_add_text(out, object, "message", error->message);
}

ckptd_code message_read_error(const cJSON *message, ckptd_error *error)
{
    const cJSON *object = json_find(message, "error");
    if (object == NULL) {
        return CKPTD_OK;
    }
    json_in in = {CKPTD_ERR_PROTOCOL, error, CKPTD_OK};
    const char *code = json_text(&in, object, "code");
    const char *text = json_text(&in, object, "message");
    TRY(in.code);
    return error_set(error, error_code_from_name(code), "%s", text);
}

void message_read_error_field(json_in *in, const cJSON *parent, ckptd_error *carried)
{
    const cJSON *object = json_object(in, parent, "error");
    const ckptd_code code = error_code_from_name(json_text(in, object, "code"));
    error_format(carried, code, "%s", json_text(in, object, "message"));
}

int64_t message_read_step(json_in *in, const cJSON *parent)
{
    if (json_find(parent, "step") == NULL) {
        return -1;
    }
    return (int64_t)json_count(in, parent, "step");
}

const char *message_codec_name(ckptd_codec codec)
{
    return (size_t)codec < COUNT_OF(codec_names) ? codec_names[codec] : NULL;
}

ckptd_codec message_read_codec(json_in *in, const cJSON *message)
{
    const char *name = json_text(in, message, "codec");
    for (size_t i = 0; i < COUNT_OF(codec_names); i++) {
        if (strcmp(name, codec_names[i]) == 0) {
            return (ckptd_codec)i;
        }
    }
    json_reject(in, "codec", "\"auto\", \"lz4\" or \"none\"");
    return CKPTD_CODEC_AUTO;
}
