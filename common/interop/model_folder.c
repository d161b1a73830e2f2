#include "common/interop/model_folder.h"

#include <assert.h>
#include <ctype.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/size.h"
#include "common/util/text.h"

enum { CONFIG_COUNT = 3 }; /* the first of the names */

static const char *const known_names[] = {
    MODEL_FOLDER_CONFIG,
    "generation_config.json",
    MODEL_FOLDER_ADAPTER_CONFIG,
    "added_tokens.json",
    "audio_tokenizer_config.json",
    "bpe.codes",
    "byte_maps.json",
    "chat_template.jinja",
    "chat_template.json",
    "dict.txt",
    "emoji.json",
    "entity_vocab.json",
    "merges.txt",
    "normalizer.json",
    "preprocessor_config.json",
    "processor_config.json",
    "prophetnet.tokenizer",
    "sentencepiece.bpe.model",
    "sentencepiece.model",
    "source.spm",
    "special_tokens_map.json",
    "spiece.model",
    "spm.model",
    "spm_char.model",
    "target.spm",
    "target_vocab.json",
    "tekken.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "video_preprocessor_config.json",
    "vocab-src.json",
    "vocab-tgt.json",
    "vocab.json",
    "vocab.txt",
    "word_pronunciation.json",
    "word_shape.json",
};

const char *model_folder_side_file(size_t index)
{
    return index < COUNT_OF(known_names) ? known_names[index] : NULL;
}

bool model_folder_is_tokenizer_file(const char *path)
{
    for (size_t i = CONFIG_COUNT; i < COUNT_OF(known_names); i++) {
        if (strcmp(path, known_names[i]) == 0) {
            return true;
        }
    }
    return fnmatch("additional_chat_templates/*.jinja", path, FNM_PATHNAME) == 0;
}

char *model_folder_attachment_name(arena *memory, const char *path)
{
    const bool is_utf8 = text_is_utf8(path, strlen(path));
    buffer name = {0};
    buffer_append_text(&name, MODEL_FOLDER_ATTACHMENT_PREFIX);
    for (const char *at = path; *at != '\0'; at++) {
        const unsigned char byte = (unsigned char)*at;
        if (byte < 0x20 || byte == 0x7f || byte == '%' || (byte >= 0x80 && !is_utf8)) {
            buffer_printf(&name, "%%%02X", byte);
        } else {
            buffer_append(&name, at, 1);
        }
    }
    char *kept = name.failed ? NULL : arena_strdup(memory, name.data);
    buffer_free(&name);
    return kept;
}

static void unescape(char *path)
{
    char *end = path;
    for (; *path != '\0'; path++) {
        if (path[0] == '%' && isxdigit((unsigned char)path[1]) &&
            isxdigit((unsigned char)path[2])) {
            *end++ = (char)strtol((const char[]){path[1], path[2], '\0'}, NULL, 16);
            path += 2;
        } else {
            *end++ = *path;
        }
    }
    *end = '\0';
}

char *model_folder_attachment_path(arena *memory, const char *entry_name)
{
    const size_t skipped = strlen(MODEL_FOLDER_ATTACHMENT_PREFIX);
    assert(strncmp(entry_name, MODEL_FOLDER_ATTACHMENT_PREFIX, skipped) == 0);
    char *path = arena_strdup(memory, entry_name + skipped);
    if (path != NULL) {
        unescape(path);
    }
    return path;
}
