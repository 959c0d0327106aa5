#pragma once

/* Has the code that is loaded now find the job's devices in sysfs under the job's names. It may be repeated. */
void sysfs_install(void);
