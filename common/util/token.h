/* Names that no other process will choose. */
#ifndef CKPTD_UTIL_TOKEN_H
#define CKPTD_UTIL_TOKEN_H

#include <stdbool.h>

#define TOKEN_LENGTH 16

typedef struct token {
    char text[TOKEN_LENGTH + 1]; /* lower-case hexadecimal digits */
} token;

token token_make(void);
bool token_parse(const char *text, token *parsed);

#endif
