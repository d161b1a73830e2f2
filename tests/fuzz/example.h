/* One small save with a little of everything, from which the real writers make seeds. */
#ifndef CKPTD_TESTS_FUZZ_EXAMPLE_H
#define CKPTD_TESTS_FUZZ_EXAMPLE_H

#include "common/format/index.h"
#include "proto/slot_table.h"

/* Its tensors lie within this many bytes. */
#define EXAMPLE_DATA_BYTES 1024

extern const table example_table;
extern const ckptd_file example_file;

/* What a zip can hold: a pickle, a tensor, an alias and a view. */
extern const table example_zip_table;

/* The bytes of a stock file with as much of that as the format holds, and with so much room for its
 * index at *room_offset. The tensors are added to `index`, unless that is NULL. */
buffer example_stock_file(ckptd_format format, uint64_t room_bytes, uint64_t *room_offset,
                          index_writer *index);

/* Metrics, labels and a retention policy, or none of them. */
save_meta example_meta(bool full);

/* Writes the save's pack, side file and index into harness_folder, in place of any before. */
void example_write_part(const save_meta *meta);

/* Requires that the daemon would take `meta`, and that it reads back as it is written. */
void example_check_meta(const save_meta *meta);

#endif
