/* UTF-8, and numbers as people and files spell them. Nothing here follows the locale. */
#ifndef CKPTD_UTIL_TEXT_H
#define CKPTD_UTIL_TEXT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The functions for UTF-8 never accept text unchecked. Checking a character past ASCII takes a
 * little memory, once in each thread; if there is none, the character counts as invalid and errno
 * is set to ENOMEM. Otherwise they leave errno alone. */

/* Reads the character that starts `text`, which must not be empty, and returns its length in bytes.
 * That is 0 for anything but the shortest UTF-8 form of a Unicode scalar value. */
size_t text_decode(const char *text, uint32_t *code_point);

/* Whether printing it could steer a terminal, break a line or reorder text: the C0 and C1 controls,
 * the line and paragraph separators, and the bidirectional embeddings, overrides and isolates. */
bool text_is_control(uint32_t code_point);

bool text_is_utf8(const char *text, size_t length);

/* Replaces each byte that is not part of valid UTF-8 with '?'. */
void text_repair_utf8(char *text);

/* A short string returned by value, so that it can stand in an argument list. */
typedef struct short_text {
    char text[40];
} short_text;

/* "512 B", "1.4 GiB" */
short_text text_size(uint64_t size_bytes);

/* "250 ms", "4.2 s", "12m 05s", "3h 20m", "2d 04h" */
short_text text_duration(uint64_t duration_ms);

/* The shortest spelling that reads back as the same double; also "nan", "inf" and "-inf". */
short_text text_double(double value);
bool text_parse_double(const char *text, double *value);

/* Reads decimal digits that make a number below 10^15. Returns what follows them, or NULL. */
const char *text_parse_count(const char *text, uint64_t *value);

/* Steps over spaces, tabs and line ends. */
const char *text_skip_blanks(const char *text);

/* Cuts the blanks off both ends, in place, and returns the new start. */
char *text_trim(char *text);

/* Copies `text` without the blanks around it, and returns `copy`. NULL if `text` is NULL or blank.
 * What does not fit in `room` is cut off. */
const char *text_copy_trimmed(const char *text, char *copy, size_t room);

/* Reads on, true, yes or 1, and off, false, no or 0, in any case. Other text leaves *is_on alone.
 */
bool text_parse_switch(const char *text, bool *is_on);

/* Reads "8G", "8 GiB", "1.5gb" or "4096" (all units are powers of 1024), and "50%" of `whole`, if
 * that is not 0. Here and below, blanks around the parts do not matter. */
bool text_parse_size(const char *text, uint64_t whole, uint64_t *size_bytes);

/* Reads "30m", "1.5 h", "1h30m", "250ms", "2d" or "90" (seconds), of up to ten years. */
bool text_parse_duration(const char *text, uint64_t *duration_ms);

#endif
