-- Turns a request for one `gpu` into a request for a slice, where the site has asked for that. See docs/routing.md.
-- A job whose meaning a slice could change is left exactly as it is, for Slurm to serve.

local UNSET_16, UNSET_32 = 65534, 4294967294
local LEASE_NAME = "slurm-miso-lease"
local OPT_OUT = "whole-gpu"
local FROM_SRUN = "%[slurm%-miso gpu:([%w_.-]+)%]" -- cli_filter.lua puts it in the Comment
local TRES_FIELDS = { "tres_per_node", "tres_per_job", "tres_per_task", "tres_per_socket" }

local routing = {}

-- The daemon's file has lines such as "partition gpu", which become rules.partition.gpu. It is absent if routing is off.
local function read_rules(path)
    local file = io.open(path)
    if not file then return nil end
    local rules = { partition = {}, qos = {}, account = {}, served = {}, all_managed = {}, type = {}, offered = {} }
    for kind, name in file:read("*a"):gmatch("(%S+) ([^\n]*)\n") do
        if rules[kind] then rules[kind][name] = true else rules[kind] = tonumber(name) end
    end
    file:close()
    return rules
end

-- The job's one GPU as { type, prefix }, and its other TRES by field. Returns nil if it asks for anything else.
local function one_gpu(job)
    local found, others = nil, {}
    for _, field in ipairs(TRES_FIELDS) do
        local kept = {}
        for text in (job[field] or ""):gmatch("[^,]+") do
            local name, rest = text:lower():gsub("^gres[:/]", ""):match("^([^:=]*)(.*)$")
            if name == "mig" or name == "mps" or name == "shard" then return nil end
            if name == "gpu" then
                local gpu_type = rest:gsub("[:=]1$", ""):match("^:?(.*)$")
                local is_one = gpu_type:match("^[%w_.-]*$") and not gpu_type:match("^%d+[kmg]?$")
                if not is_one or field == "tres_per_socket" or (found and found.type ~= gpu_type) then return nil end
                if field == "tres_per_task" and job.num_tasks ~= UNSET_32 and job.num_tasks > 1 then return nil end
                found, others[field] = { type = gpu_type, prefix = text:match("^gres[:/]") or "" }, kept
            else
                kept[#kept + 1] = text
            end
        end
    end
    return found, others
end

local function is_in_scope(job, partitions, rules)
    local function names(kind, name) return rules[kind]["*"] or rules[kind][(name or ""):lower()] end
    local qos = job.qos or job.default_qos or "normal" -- Slurm's choice for an association that has no DefaultQOS
    local by_holder = names("qos", qos) or names("account", job.account or job.default_account)
    -- Where some GPUs are not managed, such a job may be meant for one of those.
    local is_choosy = (job.features or job.req_nodes or job.exc_nodes or job.reservation or "") ~= ""
    for name in pairs(partitions) do
        if not (rules.served[name] and (by_holder or names("partition", name))) then return false end
        if is_choosy and not rules.all_managed[name] then return false end
    end
    return next(partitions) ~= nil
end

local function opts_out(job)
    local variable = job.script and job.environment["SLURM_MISO_ROUTE"] or ""
    return (job.comment or ""):find(OPT_OUT, 1, true) or variable:lower() == "off"
end

local function needs_several_gpus(job)
    local tasks_per_gpu = job.ntasks_per_tres or UNSET_16
    return (job.min_nodes ~= UNSET_32 and job.min_nodes > 1) or (job.req_nodes or ""):find("[^%w_.-]")
        or (job.het_job_offset or job.pack_job_offset or UNSET_32) ~= UNSET_32
        or (tasks_per_gpu > 0 and tasks_per_gpu < UNSET_16 and job.num_tasks ~= UNSET_32 and job.num_tasks > tasks_per_gpu)
end

-- A step of a job with a slice cannot have these options, and the job does not get their variables.
local function uses_per_gpu_in_steps(job)
    local script = (job.script or ""):gsub("\\\n", " ")
    return script:find("srun[^\n]*%-%-cpus%-per%-gpu") or script:find("srun[^\n]*%-%-ntasks%-per%-gpu")
        or script:find("SLURM_%u+_PER_GPU")
end

-- Such a job could never be given less than a GPU, or needs the card itself.
local function needs_real_gpu(job)
    return not job.script or job.requeue == 0 or job.shared == 0 or job.tres_freq or (job.licenses or ""):find("|", 1, true)
        or uses_per_gpu_in_steps(job)
end

-- The lease of a borrowed GPU takes a core and a little memory of its node.
local function leaves_no_room_for_a_lease(job, rules)
    local cpus = job.min_cpus ~= UNSET_32 and job.min_cpus or 1
    local ram_mib = job.min_mem_per_node or (job.min_mem_per_cpu and job.min_mem_per_cpu * cpus)
    return rules.most_cpus and (cpus > rules.most_cpus or ram_mib == 0 or (ram_mib or 0) > rules.most_ram_mib)
end

-- Gives a request that cli_filter.lua has rewritten its first form again, before the site's own plugin sees it.
function routing.restore(job)
    local gpu_type = (job.comment or ""):match(FROM_SRUN)
    if not gpu_type then return end
    job.comment = job.comment:gsub(FROM_SRUN, "")
    job.tres_per_node = (job.tres_per_node or ""):gsub("mig:1", "gpu:" .. gpu_type .. ":1", 1)
end

-- Returns nil, or { profile, fields }: the size that a static name stands for, and the ticket's fields.
-- `has_size` says whether the cluster has a slice with the compute and memory of a profile.
function routing.route(job, partitions, rules_path, has_size)
    local gpu, others = one_gpu(job)
    local rules = gpu and job.name ~= LEASE_NAME and read_rules(rules_path)
    if not rules or opts_out(job) or needs_several_gpus(job) or not is_in_scope(job, partitions, rules) then return nil end
    local card, profile = gpu.type:match("^(.-)_?(%dg%.%d+gb)$")
    if profile then
        if not has_size(profile) or (not job.script and rules.offered[gpu.type]) then return nil end
        if uses_per_gpu_in_steps(job) then
            slurm.log_user("%s", "slurm-miso: with a slice, srun takes no --cpus-per-gpu, and SLURM_CPUS_PER_GPU is unset.")
        end
    else
        card = gpu.type
        local is_daemon_away = os.time() > (rules["until"] or 0)
        local is_test = (job.comment or ""):find("[slurm-miso test-only]", 1, true) -- Slurm can answer that itself
        if is_daemon_away or is_test or leaves_no_room_for_a_lease(job, rules) then return nil end
        if needs_real_gpu(job) or (card ~= "" and not rules.type[card]) then return nil end
    end
    others.tres_per_node = others.tres_per_node or { job.tres_per_node }
    table.insert(others.tres_per_node, 1, gpu.prefix .. "mig")
    for field, kept in pairs(others) do job[field] = table.concat(kept, ",") end
    if job.tres_bind then job.tres_bind = "" end
    local fields = "routed=" .. (gpu.type == "" and "gpu" or gpu.type) .. (rules.type[card] and ",card=" .. card or "")
    return { profile = profile, fields = fields }
end

return routing
