/* Memory from another API, such as Vulkan, as a name with nothing behind it. */
#include "driver.h"

ENTRY(cuImportExternalMemory, void **memory) { return (*memory = malloc(1)) ? OK : OUT_OF_MEMORY; }

ENTRY(cuDestroyExternalMemory, void *memory) { return free(memory), OK; }
