/* How much one daemon takes on. docs/reference/limits.md lists these. */
#ifndef CKPTD_DAEMON_OS_CAPACITY_H
#define CKPTD_DAEMON_OS_CAPACITY_H

#define SERVER_MAX_CONNECTIONS 1024
#define SERVER_MAX_SESSIONS 256
/* One process can take no more than this share of either. */
#define SERVER_SHARES 4

#endif
