/* The constants of the socket protocol, and the parts that all messages share. The messages
 * themselves are in requests.h, replies.h and events.h. */
#ifndef CKPTD_PROTO_MESSAGE_H
#define CKPTD_PROTO_MESSAGE_H

#include "common/util/json.h"
#include "common/util/size.h"

#define PROTOCOL_VERSION 2
#define MESSAGE_MAX_REQUEST_BYTES (256 * KIB)
#define MESSAGE_MAX_REPLY_BYTES (8 * MIB)

/* The most slots that one client has, and how many it asks for. */
#define MESSAGE_MAX_SLOTS 3
#define MESSAGE_USUAL_SLOTS 2

/* A client may make slots of up to this size without waiting for the daemon's leave. */
#define MESSAGE_FREE_SLOT_BYTES (8 * MIB)

/* The least that a save in windows passes through. Every client can have a slot with this ring. */
#define MESSAGE_MIN_RING_BYTES (8 * MIB)

/* The most saves and removals that one client has under way. */
#define MESSAGE_MAX_QUEUED 32

/* Room for the name that a client gives its run's directory. */
#define MESSAGE_RUN_KEY_BYTES 64

/* The most failed saves that the reply to a drain lists. */
#define MESSAGE_MAX_DRAIN_FAILURES 64

#define MESSAGE_USUAL_TIMEOUT_MS 300000

/* Why a commit fails if the daemon never got to write one of the capture's files. */
#define MESSAGE_FILE_MISSING "one of its stock files was not written"
#define MESSAGE_CANCELLED "it was cancelled, because an earlier save failed"

/* {"op": op} */
json_out message_request(const char *op);

/* Adds {"code", "message"} to `parent` under `key`. */
void message_add_error(json_out *out, cJSON *parent, const char *key, const ckptd_error *error);

/* The "error" of a reply or event, or CKPTD_OK if it has none. */
ckptd_code message_read_error(const cJSON *message, ckptd_error *error);

/* The "error" that `parent` must have, into `carried`. What is wrong with it goes to `in`. */
void message_read_error_field(json_in *in, const cJSON *parent, ckptd_error *carried);

/* The "step" of `parent`, or -1 if it has none. */
int64_t message_read_step(json_in *in, const cJSON *parent);

/* NULL for a number that is no codec. */
const char *message_codec_name(ckptd_codec codec);
ckptd_codec message_read_codec(json_in *in, const cJSON *message);

#endif
