/* slurm-miso's SPANK plugin, which runs the shell hooks on nodes that have managed GPUs. Its line in plugstack.conf is
 *
 *     optional PLUGIN HOOKS_DIRECTORY NODE_DIRECTORY
 *
 * Unlike Prolog= and TaskProlog=, it can be absent from a node, and it runs before a task enters a container.
 * Every callback reports success: a failure could drain the node. The only task that it ends is one of a MIG job.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <slurm/slurm.h>
#include <slurm/spank.h>

SPANK_PLUGIN(slurm_miso, 1)

enum { HOOKS, NODE_DIR, ARGUMENT_COUNT };

/* A job that has no slice needs task_prolog only if it has one of these, from a wrapper or the job that submitted it. */
static const char *const INHERITED[] = {
    "SLURM_MISO_JOB", "SLURM_MISO_MPS_CONTROL", "SLURM_MISO_WRAPPED_JOB", "SLURM_MISO_SOCKET", "SLURM_MISO_STAGE",
};

/* Starts a hook, with `output` as its standard output if that is not -1. Returns its process id, or -1. */
static pid_t start_hook(char **arguments, const char *name, char **options, char **environment, int output)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", arguments[HOOKS], name);
    size_t count = 0;
    while (options[count])
        count++;
    char *words[count + 2];
    words[0] = path;
    memcpy(words + 1, options, (count + 1) * sizeof *options);
    long descriptor_limit = sysconf(_SC_OPEN_MAX);
    pid_t child = fork();
    if (child != 0)
        return child;

    /* A hook may leave a process behind, such as the MPS daemon, which must not keep slurmstepd's files open. */
    int null = open("/dev/null", O_RDWR);
    dup2(output < 0 ? null : output, STDOUT_FILENO);
    dup2(null, STDIN_FILENO);
    dup2(null, STDERR_FILENO);
#ifdef SYS_close_range
    if (syscall(SYS_close_range, 3, ~0U, 0) != 0)
#endif
        for (int descriptor = 3; descriptor < descriptor_limit; descriptor++)
            close(descriptor);
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    execve(path, words, environment);
    _exit(127);
}

/* Waits for a hook. Returns -1 if it did not start, or died of a signal. */
static int exit_status(pid_t child)
{
    int status = -1;
    while (child > 0 && waitpid(child, &status, 0) < 0 && errno == EINTR)
        continue;
    return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

static void run_as_root(char **arguments, const char *name, char *option, char **environment)
{
    if (exit_status(start_hook(arguments, name, (char *[]){option, NULL}, environment, -1)) != 0)
        slurm_info("slurm-miso: %s/%s could not be run", arguments[HOOKS], name);
}

static bool is_step(spank_t spank, uint32_t wanted)
{
    uint32_t step;
    return spank_remote(spank) == 1 && spank_get_item(spank, S_JOB_STEPID, &step) == ESPANK_SUCCESS && step == wanted;
}

static bool job_has(spank_t spank, const char *variable)
{
    char value[2] = "";
    spank_err_t result = spank_getenv(spank, variable, value, sizeof value);
    return result == ESPANK_NOSPACE || (result == ESPANK_SUCCESS && value[0]);
}

/* Whether the prolog has left the file JOB.SUFFIX in the node's directory, where %n is the node's name. */
static bool has_file(spank_t spank, char **arguments, const char *suffix)
{
    const char *node = getenv("SLURMD_NODENAME"); /* from slurmstepd's own environment, not the job's */
    char directory[PATH_MAX] = "", path[PATH_MAX + 32];
    uint32_t job;
    if (!node || spank_get_item(spank, S_JOB_ID, &job) != ESPANK_SUCCESS)
        return false;
    const char *rest = arguments[NODE_DIR];
    for (const char *mark; (mark = strstr(rest, "%n")); rest = mark + 2) {
        size_t used = strlen(directory);
        snprintf(directory + used, sizeof directory - used, "%.*s%s", (int)(mark - rest), rest, node);
    }
    snprintf(path, sizeof path, "%s%.1024s/%u.%s", directory, rest, job, suffix);
    return access(path, F_OK) == 0;
}

static bool has_had_prolog(spank_t spank, char **arguments)
{
    return has_file(spank, arguments, "env") || has_file(spank, arguments, "failed");
}

/* Whether this is the script of a job that asked for `gpu:1`, on a slice that the daemon has chosen. */
static bool is_routed_script(spank_t spank, char **arguments)
{
    return is_step(spank, SLURM_BATCH_SCRIPT) && has_file(spank, arguments, "start");
}

/* How a script ended, as routed_exit takes it. A slice is never the cause of a signal that people send. */
static char *ending_of(int status)
{
    int number = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
    if (number == SIGTERM || number == SIGINT || number == SIGHUP || number == SIGUSR1 || number == SIGUSR2)
        return "signalled";
    return status ? "1" : "0";
}

/* Only a hint, since any user can choose a job's name. */
static bool is_named_like_a_lease(spank_t spank)
{
    char name[32];
    return spank_getenv(spank, "SLURM_JOB_NAME", name, sizeof name) == ESPANK_SUCCESS
        && strcmp(name, "slurm-miso-lease") == 0;
}

/* This runs as the job's owner, on a file that Slurm has opened for them. It fails on what is not a regular file. */
static void truncate_log(int descriptor)
{
    if (ftruncate(descriptor, 0) != 0 && errno != EINVAL)
        slurm_error("slurm-miso: could not truncate the job's log: %m");
}

/* Carries out a line of task_prolog's output, as Slurm does for a TaskProlog. Only we know the line "truncate". */
static void apply(spank_t spank, char *line)
{
    line[strcspn(line, "\n")] = '\0';
    char *equals = strchr(line, '=');
    if (strcmp(line, "truncate") == 0 && is_step(spank, SLURM_BATCH_SCRIPT)) {
        truncate_log(STDOUT_FILENO);
        truncate_log(STDERR_FILENO);
    } else if (strncmp(line, "print ", 6) == 0) {
        dprintf(STDOUT_FILENO, "%s\n", line + 6);
    } else if (strncmp(line, "unset ", 6) == 0) {
        spank_unsetenv(spank, line + 6);
    } else if (strncmp(line, "export ", 7) == 0 && equals) {
        *equals = '\0';
        spank_setenv(spank, line + 7, equals + 1, 1);
    }
}

static bool run_task_prolog(spank_t spank, char **arguments)
{
    char **environment, *line = NULL;
    size_t size = 0;
    int ends[2];
    if (spank_get_item(spank, S_JOB_ENV, &environment) != ESPANK_SUCCESS || pipe2(ends, O_CLOEXEC) != 0)
        return false;
    pid_t child = start_hook(arguments, "task_prolog", (char *[]){NULL}, environment, ends[1]);
    close(ends[1]);
    FILE *output = fdopen(ends[0], "r");
    if (!output)
        return false;
    while (getline(&line, &size, output) > 0)
        apply(spank, line);
    free(line);
    fclose(output);
    return exit_status(child) == 0;
}

/* Slurm builds the environment of these two callbacks, as it does for Prolog= and Epilog=. */
int slurm_spank_job_prolog(spank_t spank, int count, char **arguments)
{
    if (count == ARGUMENT_COUNT)
        run_as_root(arguments, "prolog", "--if-marked", environ);
    return ESPANK_SUCCESS;
}

int slurm_spank_job_epilog(spank_t spank, int count, char **arguments)
{
    if (count == ARGUMENT_COUNT)
        run_as_root(arguments, "epilog", NULL, environ);
    return ESPANK_SUCCESS;
}

/* Runs a hook from a step's slurmstepd. The hook runs as root, so it gets nothing that the job's owner chose. */
static void run_from_step(spank_t spank, char **arguments, const char *name, char *option)
{
    const char *node = getenv("SLURMD_NODENAME"), *conf_path = getenv("SLURM_CONF");
    char variables[4][PATH_MAX];
    uint32_t job;
    uid_t uid;
    if (!node || spank_get_item(spank, S_JOB_ID, &job) != ESPANK_SUCCESS
        || spank_get_item(spank, S_JOB_UID, &uid) != ESPANK_SUCCESS)
        return;
    snprintf(variables[0], PATH_MAX, "SLURM_JOB_ID=%u", job);
    snprintf(variables[1], PATH_MAX, "SLURM_JOB_UID=%u", uid);
    snprintf(variables[2], PATH_MAX, "SLURMD_NODENAME=%s", node);
    snprintf(variables[3], PATH_MAX, "SLURM_CONF=%s", conf_path ? conf_path : "");
    char *environment[] = {variables[0], variables[1], variables[2], conf_path ? variables[3] : NULL, NULL};
    run_as_root(arguments, name, option, environment);
}

/* With PrologFlags=RunInJob, Slurm calls neither job_prolog nor job_epilog. The job's extern step then does their work. */
static bool replaces_prolog_and_epilog(spank_t spank)
{
#ifdef PROLOG_FLAG_RUN_IN_JOB
    const slurm_conf_t *conf = dlsym(RTLD_DEFAULT, "slurm_conf");
    return is_step(spank, SLURM_EXTERN_CONT) && conf && (conf->prolog_flags & PROLOG_FLAG_RUN_IN_JOB);
#else
    return false;
#endif
}

/* A MIG batch job has had no prolog if its Comment has no marker, or if slurmd skipped it after a quick requeue.
 * Having this callback also keeps the plugin loaded in slurmd, where `node sync` looks for it. */
int slurm_spank_init(spank_t spank, int count, char **arguments)
{
    if (count != ARGUMENT_COUNT)
        return ESPANK_SUCCESS;
    bool is_mig_script = is_step(spank, SLURM_BATCH_SCRIPT) && job_has(spank, "SLURM_MISO_GATED");
    if (replaces_prolog_and_epilog(spank))
        run_from_step(spank, arguments, "prolog", NULL);
    else if (is_mig_script && !has_had_prolog(spank, arguments))
        run_from_step(spank, arguments, "prolog", "--late");
    else if (is_step(spank, SLURM_BATCH_SCRIPT) && is_named_like_a_lease(spank) && !has_file(spank, arguments, "lease"))
        run_from_step(spank, arguments, "prolog", "--lease");
    return ESPANK_SUCCESS;
}

/* A lease that ends by itself returns its GPU here. Its job still runs, so Slurm goes on starting jobs on the node,
 * which it does not while an epilog runs. A routed job that has failed is requeued here. */
int slurm_spank_task_exit(spank_t spank, int count, char **arguments)
{
    int status;
    if (count != ARGUMENT_COUNT || !is_step(spank, SLURM_BATCH_SCRIPT)
        || spank_get_item(spank, S_TASK_EXIT_STATUS, &status) != ESPANK_SUCCESS)
        return ESPANK_SUCCESS;
    if (status == 0 && has_file(spank, arguments, "lease"))
        run_from_step(spank, arguments, "return_gpu", "--while-running");
    if (is_routed_script(spank, arguments))
        run_from_step(spank, arguments, "routed_exit", ending_of(status));
    return ESPANK_SUCCESS;
}

int slurm_spank_exit(spank_t spank, int count, char **arguments)
{
    if (count == ARGUMENT_COUNT && replaces_prolog_and_epilog(spank))
        run_from_step(spank, arguments, "epilog", NULL);
    return ESPANK_SUCCESS;
}

/* Runs in each task, as the user, after Slurm has set its own GRES variables. pyxis starts and enters its container in
 * the same callback, so this plugin must come first in plugstack.conf. */
int slurm_spank_task_init(spank_t spank, int count, char **arguments)
{
    if (count != ARGUMENT_COUNT)
        return ESPANK_SUCCESS;
    bool needs_slice = job_has(spank, "SLURM_MISO_GATED") || has_had_prolog(spank, arguments);
    bool has_inherited = false;
    for (size_t index = 0; index < sizeof INHERITED / sizeof *INHERITED; index++)
        has_inherited |= job_has(spank, INHERITED[index]);
    if ((needs_slice || has_inherited) && !run_task_prolog(spank, arguments) && needs_slice) {
        slurm_error("slurm-miso: %s/task_prolog did not give the job its slice", arguments[HOOKS]);
        _exit(1); /* Slurm ignores the result of an optional plugin */
    }
    char **environment, **words;
    int word_count;
    if (is_routed_script(spank, arguments) && spank_get_item(spank, S_JOB_ENV, &environment) == ESPANK_SUCCESS
        && spank_get_item(spank, S_JOB_ARGV, &word_count, &words) == ESPANK_SUCCESS)
        exit_status(start_hook(arguments, "routed_start", words, environment, -1));
    return ESPANK_SUCCESS;
}
