-- Slurm applies --cpus-per-gpu, DefMemPerGPU and their kin only to the GRES `gpu`. A job with a slice has one GPU, so
-- they become plain requests for CPUs, memory and tasks.

local UNSET_16, UNSET_32 = 65534, 4294967294

local per_gpu = {}

local function gpu_count(tres)
    return tonumber(("," .. (tres or "")):gsub("gres[:/]", ""):match(",gpu[:=](%d+)") or "")
end

local function has_tasks_per_gpu(job)
    return (job.ntasks_per_tres or UNSET_16) < UNSET_16 and job.ntasks_per_tres > 0
end

-- The daemon keeps the file up to date. A job that names several partitions gets the largest of their defaults.
local function read_defaults(path, partitions)
    local cpus, mib = 0, 0
    local file = io.open(path)
    if not file then return cpus, mib end
    for name, its_cpus, its_mib in file:read("*a"):gmatch("(%S+) (%d+) (%d+)\n") do
        if partitions[name] then cpus, mib = math.max(cpus, tonumber(its_cpus)), math.max(mib, tonumber(its_mib)) end
    end
    file:close()
    return cpus, mib
end

-- srun would repeat these options for its job step, where they cannot be changed, and salloc passes them on to srun.
function per_gpu.problem(job)
    if job.script then return nil end
    local cpus = gpu_count(job.cpus_per_tres)
    if cpus then return ("with a slice, srun and salloc need --cpus-per-task=%d instead of --cpus-per-gpu."):format(cpus) end
    if has_tasks_per_gpu(job) then
        return ("with a slice, srun and salloc need --ntasks=%d instead of --ntasks-per-gpu."):format(job.ntasks_per_tres)
    end
end

-- `partitions` is the set of the names of the job's partitions.
function per_gpu.convert(job, partitions, defaults_path)
    local default_cpus, default_mib = read_defaults(defaults_path, partitions)
    local has_own_cpus = job.cpus_per_task ~= UNSET_16
    local cpus = gpu_count(job.cpus_per_tres) or (has_own_cpus and 0 or default_cpus)
    if cpus > 0 then
        job.pn_min_cpus = math.max(cpus, job.pn_min_cpus < UNSET_16 and job.pn_min_cpus or 0)
        job.min_cpus = math.max(cpus, job.min_cpus < UNSET_32 and job.min_cpus or 0)
    end
    local has_own_memory = job.min_mem_per_node or job.min_mem_per_cpu
    local mib = gpu_count(job.mem_per_tres) or (has_own_memory and 0 or default_mib)
    if mib > 0 then job.pn_min_memory = mib end
    if has_tasks_per_gpu(job) then
        job.num_tasks = job.ntasks_per_tres
        job.ntasks_per_tres = UNSET_16
    end
    if job.cpus_per_tres then job.cpus_per_tres = "" end
    if job.mem_per_tres then job.mem_per_tres = "" end
end

return per_gpu
