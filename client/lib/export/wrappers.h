/* torch.compile and DistributedDataParallel put the levels "_orig_mod" and "module" into the keys
 * of a state dict, where no loader expects them. A saved module has been unwrapped already, but a
 * bare state dict has not. */
#ifndef CKPTD_LIB_EXPORT_WRAPPERS_H
#define CKPTD_LIB_EXPORT_WRAPPERS_H

#include "client/lib/export/weight_list.h"

/* Takes those levels out of the names. A wrapper has no other child, so a level stays if anything
 * lies beside it. */
ckptd_code wrappers_strip(weights *gathered, const ckptd_hooks *hooks, ckptd_error *error);

#endif
