#include "client/cli/ui/alloc.h"

#include <cjson/cJSON.h>
#include <stdio.h>
#include <stdlib.h>

void alloc_fail(void)
{
    fputs("ckptctl: out of memory\n", stderr);
    exit(EXIT_FAILURE);
}

void *alloc_check(void *pointer)
{
    if (pointer == NULL) {
        alloc_fail();
    }
    return pointer;
}

static void *allocate(size_t size_bytes)
{
    return alloc_check(malloc(size_bytes));
}

void alloc_init(void)
{
    cJSON_InitHooks(&(cJSON_Hooks){allocate, free});
}

char *alloc_vformat(const char *format, va_list values)
{
    char *text = NULL;
    if (vasprintf(&text, format, values) < 0) {
        alloc_fail();
    }
    return text;
}

char *alloc_text(buffer *text)
{
    buffer_append_text(text, "");
    if (text->failed) {
        alloc_fail();
    }
    return text->data;
}
