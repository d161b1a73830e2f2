#include "common/util/token.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#include "common/util/clock.h"

token token_make(void)
{
    uint64_t bits = 0;
    if (getrandom(&bits, sizeof bits, GRND_NONBLOCK) != sizeof bits) {
        bits = clock_read_ns(CLOCK_REALTIME) ^ (uint64_t)getpid() << 40;
    }
    token made;
    snprintf(made.text, sizeof made.text, "%016" PRIx64, bits);
    return made;
}

bool token_parse(const char *text, token *parsed)
{
    if (strspn(text, "0123456789abcdef") != TOKEN_LENGTH || text[TOKEN_LENGTH] != '\0') {
        return false;
    }
    memcpy(parsed->text, text, sizeof parsed->text);
    return true;
}
