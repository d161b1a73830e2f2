#include "common/format/side_edits.h"

#include <string.h>
#include <strings.h>

#include "common/format/names.h"
#include "common/format/required_file.h"
#include "common/util/size.h"

static bool is_among(const char *word, const char *const *words, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (strcasecmp(word, words[i]) == 0) {
            return true;
        }
    }
    return false;
}

/* A model's own files are called "config@<key>.json" and the like. */
static bool is_editable(const char *name)
{
    static const char *const endings[] = {".json", ".yaml", ".yml",   ".toml",
                                          ".txt",  ".md",   ".jinja", ".model"};
    static const char *const stems[] = {
        "config", "tokenizer",     "added_tokens", "special_tokens_map", "vocab",     "merges",
        "spiece", "sentencepiece", "README",       "chat_template",      "model_card"};
    const char *ending = strrchr(name, '.');
    if (ending == NULL || !is_among(ending, endings, COUNT_OF(endings))) {
        return false;
    }
    entry_name stem = name_entry(name);
    stem.text[strcspn(stem.text, ".@")] = '\0';
    const char *last_word = strrchr(stem.text, '_');
    return is_among(stem.text, stems, COUNT_OF(stems)) ||
           (last_word != NULL && strcmp(last_word, "_config") == 0);
}

ckptd_code side_edits_open(store checkpoint, const char *name, uint64_t size_bytes,
                           store_object *opened, ckptd_error *error)
{
    if (is_editable(name)) {
        TRY(required_file_open_any_size(checkpoint, name, opened, error));
        if (opened->size_bytes > 0 && opened->size_bytes <= CKPTD_MAX_FILE_BYTES) {
            return CKPTD_OK;
        }
        store_close(opened);
    }
    return required_file_open(checkpoint, name, size_bytes, opened, error);
}

ckptd_code side_edits_check(store checkpoint, const char *name, file_record *record,
                            bool *is_edited, ckptd_error *error)
{
    *is_edited = false;
    if (!is_editable(name)) {
        return side_file_read(checkpoint, name, record, NULL, error);
    }
    store_object opened;
    TRY(side_edits_open(checkpoint, name, record->size_bytes, &opened, error));
    char piece[64 * KIB];
    const file_pass pass = {.buffer = piece, .read_bytes = sizeof piece};
    file_record found = {.size_bytes = opened.size_bytes};
    const ckptd_code code = required_file_hash(&opened, &pass, &found.hash, error);
    store_close(&opened);
    TRY(code);
    *is_edited = !file_record_equal(&found, record);
    *record = found;
    return CKPTD_OK;
}
