/* While the screen is entered, the signals that end or stop a program are blocked, and arrive only
 * inside tty_wait. That restores the terminal and raises the signal again, and enters the screen
 * anew if the program was only stopped. An exit restores it through atexit. */
#include "client/cli/top/tty.h"

#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>

#include "client/cli/ui/terminal.h"
#include "common/util/buffer.h"
#include "common/util/size.h"

/* The alternate screen, no cursor, and no wrapping should the terminal think a character wider. */
#define ENTER_SCREEN "\x1b[?1049h\x1b[?25l\x1b[?7l"
#define LEAVE_SCREEN "\x1b[0m\x1b[?7h\x1b[?25h\x1b[?1049l"

static const int caught[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGTSTP, SIGCONT, SIGWINCH};

static struct {
    bool is_entered;
    bool has_keys;
    struct termios modes; /* as they were found */
    sigset_t mask;        /* likewise: the caught signals arrive only in tty_wait */
    sigset_t handled;
    char keys[64]; /* read, and not yet taken */
    size_t key_count;
} state;

static volatile sig_atomic_t arrived[NSIG];

static void note_signal(int number)
{
    arrived[number] = 1;
}

static void handle_all(void (*handler)(int))
{
    for (size_t i = 0; i < COUNT_OF(caught); i++) {
        if (sigismember(&state.handled, caught[i]) == 1) {
            sigaction(caught[i], &(struct sigaction){.sa_handler = handler}, NULL);
        }
    }
}

static void write_now(const char *text)
{
    fputs(text, stdout);
    fflush(stdout);
}

static void enter_raw_mode(void)
{
    if (state.has_keys) {
        struct termios modes = state.modes;
        modes.c_lflag &= ~(tcflag_t)(ICANON | ECHO);
        modes.c_cc[VMIN] = 1;
        modes.c_cc[VTIME] = 0;
        tcsetattr(STDIN_FILENO, TCSANOW, &modes);
    }
}

void tty_enter(void)
{
    static bool has_begun;
    if (!has_begun) {
        static char frame[65536];
        setvbuf(stdout, frame, _IOFBF, sizeof frame);
        atexit(tty_leave);
        has_begun = true;
    }
    /* In the background this stops the program, while it can still be killed and before it could
     * take a shell's modes for the ones to restore. */
    tcdrain(STDOUT_FILENO);
    sigemptyset(&state.handled);
    pthread_sigmask(SIG_BLOCK, NULL, &state.mask);
    for (size_t i = 0; i < COUNT_OF(caught); i++) {
        struct sigaction found;
        if (sigaction(caught[i], NULL, &found) == 0 && found.sa_handler != SIG_IGN) {
            sigaddset(&state.handled, caught[i]);
        }
    }
    pthread_sigmask(SIG_BLOCK, &state.handled, NULL);
    handle_all(note_signal);
    state.has_keys = tcgetattr(STDIN_FILENO, &state.modes) == 0;
    enter_raw_mode();
    write_now(ENTER_SCREEN);
    state.is_entered = true;
}

void tty_leave(void)
{
    if (!state.is_entered) {
        return;
    }
    state.is_entered = false;
    write_now(LEAVE_SCREEN);
    if (state.has_keys) {
        tcsetattr(STDIN_FILENO, TCSANOW, &state.modes);
    }
    handle_all(SIG_DFL);
    pthread_sigmask(SIG_SETMASK, &state.mask, NULL);
}

void tty_size(size_t *columns, size_t *rows)
{
    struct winsize size = {0};
    ioctl(STDOUT_FILENO, TIOCGWINSZ, &size);
    *columns = terminal_columns(stdout);
    *rows = size.ws_row > 0 ? size.ws_row : 24;
}

/* Each line is cleared before it is written: after a full one, clearing would take its end too. */
void tty_show(const char *text, size_t rows)
{
    buffer frame = {0};
    for (size_t row = 1; row <= rows; row++) {
        const size_t length = strcspn(text, "\n");
        buffer_printf(&frame, "\x1b[%zuH\x1b[K%.*s", row, (int)length, text);
        text += length + (text[length] != '\0');
    }
    if (!frame.failed) {
        write_now(frame.data);
    }
    buffer_free(&frame);
}

static int next_key(void)
{
    static const struct {
        const char *bytes;
        int key;
    } sequences[] = {{"\x1b[A", KEY_UP},   {"\x1bOA", KEY_UP},       {"\x1b[B", KEY_DOWN},
                     {"\x1bOB", KEY_DOWN}, {"\x1b[5~", KEY_PAGE_UP}, {"\x1b[6~", KEY_PAGE_DOWN}};
    int key = (unsigned char)state.keys[0];
    size_t used = 1;
    for (size_t i = 0; i < COUNT_OF(sequences); i++) {
        const size_t length = strlen(sequences[i].bytes);
        if (length <= state.key_count && memcmp(state.keys, sequences[i].bytes, length) == 0) {
            key = sequences[i].key;
            used = length;
        }
    }
    state.key_count -= used;
    memmove(state.keys, state.keys + used, state.key_count);
    return key;
}

static void handle_signals(void)
{
    for (size_t i = 0; i < COUNT_OF(caught); i++) {
        const int number = caught[i];
        if (arrived[number] && number == SIGCONT) {
            enter_raw_mode();
        } else if (arrived[number] && number != SIGWINCH) {
            tty_leave();
            raise(number); /* only one that stops the program returns */
            tty_enter();
        }
        arrived[number] = 0;
    }
}

int tty_wait(int timeout_ms)
{
    if (state.key_count > 0) {
        return next_key();
    }
    struct pollfd watched[] = {{state.has_keys ? STDIN_FILENO : -1, POLLIN, 0},
                               {STDOUT_FILENO, 0, 0}};
    const struct timespec limit = {timeout_ms / 1000, timeout_ms % 1000 * 1000000L};
    const int ready = ppoll(watched, COUNT_OF(watched), &limit, &state.mask);
    handle_signals();
    if (ready <= 0) {
        return KEY_NONE;
    }
    const ssize_t count =
        watched[1].revents != 0 ? 0 : read(STDIN_FILENO, state.keys, sizeof state.keys);
    if (count <= 0) {
        return KEY_HANGUP;
    }
    state.key_count = (size_t)count;
    return next_key();
}
