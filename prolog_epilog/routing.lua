-- Serves a static MIG name, such as gpu:1g.10gb:1, with a slice of that size. See docs/routing.md.
-- A request for a whole GPU is left exactly as it is: the daemon may give it a slice later.

local UNSET_16, UNSET_32 = 65534, 4294967294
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
        if rules[kind] then rules[kind][name] = true end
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

local function opts_out_by_variable(job)
    return job.script and (job.environment["SLURM_MISO_ROUTE"] or ""):lower() == "off"
end

local function opts_out(job)
    return (job.comment or ""):find(OPT_OUT, 1, true) or opts_out_by_variable(job)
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

-- Gives a request that cli_filter.lua has rewritten its first form again, before the site's own plugin sees it.
function routing.restore(job)
    local gpu_type = (job.comment or ""):match(FROM_SRUN)
    if not gpu_type then return end
    job.comment = job.comment:gsub(FROM_SRUN, "")
    job.tres_per_node = (job.tres_per_node or ""):gsub("mig:1", "gpu:" .. gpu_type .. ":1", 1)
end

-- The daemon cannot read a job's variables, so it is told of this one in AdminComment.
function routing.note_opt_out(job)
    if not (opts_out_by_variable(job) and one_gpu(job)) then return end
    job.admin_comment = (job.admin_comment and job.admin_comment .. " " or "") .. "slurm-miso: " .. OPT_OUT
end

-- Returns nil, or { profile, fields }: the size that a static name stands for, and the ticket's fields.
-- `has_size` says whether the cluster has a slice with the compute and memory of a profile.
function routing.route(job, partitions, rules_path, has_size)
    local gpu, others = one_gpu(job)
    local card, profile = (gpu and gpu.type or ""):match("^(.-)_?(%dg%.%d+gb)$")
    local rules = profile and read_rules(rules_path)
    if not rules or opts_out(job) or needs_several_gpus(job) or not is_in_scope(job, partitions, rules) then return nil end
    if not has_size(profile) or (not job.script and rules.offered[gpu.type]) then return nil end
    if uses_per_gpu_in_steps(job) then
        slurm.log_user("%s", "slurm-miso: with a slice, srun takes no --cpus-per-gpu, and SLURM_CPUS_PER_GPU is unset.")
    end
    others.tres_per_node = others.tres_per_node or { job.tres_per_node }
    table.insert(others.tres_per_node, 1, gpu.prefix .. "mig")
    for field, kept in pairs(others) do job[field] = table.concat(kept, ",") end
    if job.tres_bind then job.tres_bind = "" end
    local fields = "routed=" .. gpu.type .. (rules.type[card] and ",card=" .. card or "")
    return { profile = profile, fields = fields }
end

return routing
