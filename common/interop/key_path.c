#include "common/interop/key_path.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bool is_separator(char letter)
{
    return letter == '/' || letter == '.';
}

/* What follows `key` in `name`, or NULL. */
static const char *after(const char *key, const char *name)
{
    for (; *key != '\0'; key++, name++) {
        if (*key != *name && !(is_separator(*key) && is_separator(*name))) {
            return NULL;
        }
    }
    return name;
}

const char *key_below(const char *key, const char *name)
{
    if (key[0] == '\0') {
        return name;
    }
    const char *rest = after(key, name);
    return rest != NULL && is_separator(rest[0]) ? rest + 1 : NULL;
}

bool key_equal(const char *a, const char *b)
{
    const char *rest = after(a, b);
    return rest != NULL && rest[0] == '\0';
}

char *key_join(arena *memory, const char *key, const char *rest)
{
    const size_t size = strlen(key) + strlen(rest) + sizeof "/";
    char *joined = arena_alloc(memory, size);
    if (joined != NULL) {
        snprintf(joined, size, "%s%s%s", key, key[0] != '\0' ? "/" : "", rest);
    }
    return joined;
}

/* The ASCII letter that `text` starts with an escape of, or 0. Other escapes are of NUL or of a
 * surrogate, which the name of a tensor in a file cannot hold. */
static char escaped_letter(const char *text)
{
    if (text[0] != '%' || !isxdigit((unsigned char)text[1]) || !isxdigit((unsigned char)text[2])) {
        return '\0';
    }
    const long value = strtol((const char[]){text[1], text[2], '\0'}, NULL, 16);
    return (char)(value < 0x80 ? value : 0);
}

char *key_dotted(arena *memory, const char *path, bool unescape)
{
    char *dotted = arena_strdup(memory, path);
    if (dotted == NULL) {
        return NULL;
    }
    char *end = dotted;
    for (const char *start = path; *path != '\0'; path++) {
        const bool starts_level = path == start || path[-1] == '/';
        if (unescape && starts_level && *path == '%' && (path[1] == '\0' || path[1] == '/')) {
            continue; /* the empty key */
        }
        if (unescape && escaped_letter(path) != '\0') {
            *end++ = escaped_letter(path);
            path += 2;
        } else {
            *end++ = (char)(*path == '/' ? '.' : *path);
        }
    }
    *end = '\0';
    return dotted;
}
