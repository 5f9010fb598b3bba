/* A SPANK plugin that does what pyxis does, in the same callback. A task that has TEST_CONTAINER in its environment
 * enters a mount namespace in which the directories that are named as arguments are empty. */
#define _GNU_SOURCE
#include <sched.h>
#include <sys/mount.h>

#include <slurm/spank.h>

SPANK_PLUGIN(container, 1)

int slurm_spank_task_init(spank_t spank, int count, char **hidden)
{
    char value[256] = "";
    if (spank_getenv(spank, "TEST_CONTAINER", value, sizeof value) != ESPANK_SUCCESS)
        return 0;
    /* enroot chooses the container's devices at this point. */
    if (spank_getenv(spank, "NVIDIA_VISIBLE_DEVICES", value, sizeof value) == ESPANK_SUCCESS)
        spank_setenv(spank, "CONTAINER_DEVICES", value, 1);
    if (unshare(CLONE_NEWNS) || mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL))
        return -1;
    for (int index = 0; index < count; index++)
        if (mount("none", hidden[index], "tmpfs", 0, NULL))
            return -1;
    return 0;
}
