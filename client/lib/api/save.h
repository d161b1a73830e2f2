#include "client/lib/internal/internal.h"
