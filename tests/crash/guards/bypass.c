/* What the guards must catch. It is compiled, and never run. */
#include <stdio.h>

int bypass_publish(const char *draft, const char *name);

int bypass_publish(const char *draft, const char *name)
{
    return rename(draft, name);
}
