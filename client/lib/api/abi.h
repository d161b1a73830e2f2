#include "client/lib/base/abi.h"
