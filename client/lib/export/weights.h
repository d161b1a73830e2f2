/* Which tensors an export holds, under which names and as which types. */
#ifndef CKPTD_LIB_EXPORT_WEIGHTS_H
#define CKPTD_LIB_EXPORT_WEIGHTS_H

#include "client/lib/export/models.h"
#include "client/lib/export/weight_list.h"

ckptd_code weights_gather(const ckptd_reader *reader, const choice *chosen,
                          const ckptd_export_options *options, weights *gathered,
                          ckptd_error *error);
void weights_free(weights *gathered);

#endif
