#include "tests/support/c/tamper.h"

#include <criterion/criterion.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "common/format/checksum.h"
#include "common/fs/folder.h"

buffer tamper_read(const char *path)
{
    const int fd = open(path, O_RDONLY | O_CLOEXEC);
    cr_assert_geq(fd, 0, "cannot open %s", path);
    buffer text = {0};
    char bytes[4096];
    for (ssize_t size = 0; (size = read(fd, bytes, sizeof bytes)) > 0;) {
        buffer_append(&text, bytes, (size_t)size);
    }
    buffer_append(&text, "", 1);
    text.size--;
    close(fd);
    return text;
}

void tamper_write(const char *path, const void *data, size_t size)
{
    const int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    cr_assert_eq(write(fd, data, size), (ssize_t)size, "cannot write %s", path);
    close(fd);
}

bool tamper_holds(const char *path, const char *words)
{
    buffer text = tamper_read(path);
    const bool found = strstr(text.data, words) != NULL;
    buffer_free(&text);
    return found;
}

void tamper_remove(const char *path)
{
    folder here;
    ckptd_error error;
    cr_assert_eq(folder_open(".", &here, &error), CKPTD_OK, "%s", error.message);
    cr_assert_eq(folder_remove(&here, path, &error), CKPTD_OK, "%s", error.message);
    folder_close(&here);
}

void tamper_flip(const char *path, off_t offset)
{
    const int fd = open(path, O_RDWR | O_CLOEXEC);
    unsigned char byte = 0;
    cr_assert_eq(pread(fd, &byte, 1, offset), 1, "cannot read %s", path);
    byte ^= 1;
    cr_assert_eq(pwrite(fd, &byte, 1, offset), 1);
    close(fd);
}

void tamper_edit(const char *path, const char *old, const char *replacement)
{
    buffer before = tamper_read(path);
    before.data[before.size - CHECKSUM_BYTES] = '\0';
    const char *found = strstr(before.data, old);
    cr_assert_not_null(found, "'%s' is not in: %s", old, before.data);
    buffer after = {0};
    buffer_printf(&after, "%.*s%s%s", (int)(found - before.data), before.data, replacement,
                  found + strlen(old));
    buffer_printf(&after, ",\"checksum\":\"%s\"}\n",
                  hash_to_text(hash_bytes(after.data, after.size)).text);
    tamper_write(path, after.data, after.size);
    buffer_free(&before);
    buffer_free(&after);
}
