/* Taking the whole terminal, and giving it back however the program ends or stops. */
#ifndef CKPTD_CLI_TOP_TTY_H
#define CKPTD_CLI_TOP_TTY_H

#include <stddef.h>

/* Keys that are not one byte. */
enum { KEY_NONE = -1, KEY_UP = 256, KEY_DOWN, KEY_PAGE_UP, KEY_PAGE_DOWN, KEY_HANGUP };

/* Until tty_leave, a signal that ends or stops the program first restores the terminal. */
void tty_enter(void);
void tty_leave(void);

void tty_size(size_t *columns, size_t *rows);

/* Replaces what is shown. The lines of `text` must fit. */
void tty_show(const char *text, size_t rows);

/* Waits for a key, a signal or the time limit. Draw again afterwards: the size may have changed. */
int tty_wait(int timeout_ms);

#endif
