-- slurm-miso's cli_filter plugin, which runs inside sbatch, srun and salloc. The last line of the cli_filter.lua next
-- to slurm.conf loads it. After the site's own functions, it makes the changes to MIG jobs and routed jobs that
-- the controller cannot.

local IMMEDIATE_S = 10
local TEST_ONLY = "[slurm-miso test-only]"

local function pass()
    return slurm.SUCCESS
end

slurm_cli_setup_defaults = slurm_cli_setup_defaults or pass
slurm_cli_post_submit = slurm_cli_post_submit or pass
local site_pre_submit = slurm_cli_pre_submit or pass

local GPU_OPTIONS = { "gpus", "gpus-per-node", "gpus-per-task" }

-- The daemon's rules, or nil if the site routes nothing.
local function routing_rules()
    local file = io.open("@SPOOL@/routing")
    local rules = file and file:read("*a")
    if file then file:close() end
    return rules
end

-- What follows "gpu:" in the request for GPUs, such as "a100:1", or nil. Also returns the other entries of --gres.
local function gpu_request(options)
    local found, others = nil, {}
    for entry in (options["gres"] or ""):gmatch("[^,]+") do
        local rest = entry:lower():gsub("^gres[:/]", ""):match("^gpu%f[%W]:?(.*)$")
        if rest then found = rest else others[#others + 1] = entry end
    end
    for _, option in ipairs(GPU_OPTIONS) do found = found or options[option] end
    found = found or (options["tres-per-task"] or ""):match("gres[:/]gpu[:=]([^,]*)") -- how a step inherits --gpus-per-task
    return found, others
end

local function add_to_comment(options, mark)
    options["comment"] = (options["comment"] or "") .. mark
end

-- A routed job has no `gpu`, so its steps must ask for its slice instead.
local function route_step(options, request, others)
    for _, option in ipairs(GPU_OPTIONS) do
        if options[option] then options[option] = "" end
    end
    local per_task = options["tres-per-task"] -- from Slurm 23.11
    if per_task and per_task:find("gpu") then
        options["tres-per-task"] = (per_task:gsub(",?gres[:/]gpu[^,]*", ""):gsub("^,", ""))
    end
    if not (":" .. request):find(":0$") then others[#others + 1] = "mig:1" end
    options["gres"] = #others > 0 and table.concat(others, ",") or "none"
end

-- A step that comes from a login shell, or has cleaned its environment, has only Slurm to ask.
local function is_routed(job, request)
    if os.getenv("SLURM_MISO_ROUTED_JOB") == job then return true end
    local has_whole_gpu = job == os.getenv("SLURM_JOB_ID") and (os.getenv("CUDA_VISIBLE_DEVICES") or ""):find("^%d")
    if not request or has_whole_gpu or not job:find("^[%d_]+$") or not routing_rules() then return false end
    local listing = io.popen("squeue --noheader --all --format='%A %b' --jobs=" .. job .. " 2>/dev/null")
    if not listing then return false end
    local tres = ("\n" .. listing:read("*a")):match("\n" .. job .. " (%S+)")
    listing:close()
    return (tres or ""):find("%f[%a]mig%f[%A]") ~= nil
end

local function prepare_for_routing(options)
    local request, others = gpu_request(options)
    local job = options["type"] == "srun" and (tonumber(options["jobid"] or "") and options["jobid"] or os.getenv("SLURM_JOB_ID"))
    if job and is_routed(job, request) then
        if options["mem-per-gpu"] then options["mem-per-gpu"] = "0" end
        if request then route_step(options, request, others) end
        return
    end
    if not request then return end
    local is_static = request:find("%dg%.%d+gb")
    if is_static and options["test-only"] == "set" and routing_rules() then add_to_comment(options, TEST_ONLY) end
    -- A static name that no node offers any more can only mean a slice of ours.
    local name = options["type"] ~= "sbatch" and request:gsub(":1$", ""):lower():match("^[%w_-]*%dg%.%d+gb$")
    local rules = name and routing_rules()
    if rules and not rules:find("\noffered " .. name .. "\n", 1, true) then
        route_step(options, request, others)
        if not job then add_to_comment(options, "[slurm-miso gpu:" .. name .. "]") end
    end
end

local function exists(path)
    local file = io.open(path)
    return file ~= nil and file:close()
end

-- srun truncates the files of its own --output and --error, so a step that a resize repeats must append instead.
-- The job's directory in the spool lists each such step with the run that first had it.
local function keep_step_logs(options)
    local spool, job, run = os.getenv("SLURM_MISO_SPOOL"), os.getenv("SLURM_MISO_JOB"), os.getenv("SLURM_MISO_RUN")
    local uid = os.getenv("SLURM_JOB_UID")
    if not (spool and job and run and uid) or options["open-mode"] or not (options["output"] or options["error"]) then
        return
    end
    local directory = ("%s/jobs/%s.%s"):format(spool, uid, job)
    local file = io.open(directory .. "/step-logs", "a+")
    if not file then return end
    local names = table.concat({ os.getenv("PWD") or "", options["output"] or "", options["error"] or "" }, " ")
    local first_run
    for line in file:lines() do
        local its_run, its_names = line:match("^(%d+) (.*)$")
        if its_names == names then first_run = its_run end
    end
    if not first_run then file:write(run, " ", names, "\n") end
    file:close()
    local is_resumed = first_run and first_run ~= run and exists(directory .. "/resumed")
    local is_restarted_in_place = first_run == run and os.getenv("SLURM_MISO_SOCKET") -- srun under the wrapper
    if is_resumed or is_restarted_in_place then options["open-mode"] = "append" end
end

function slurm_cli_pre_submit(options, pack_offset)
    local status = site_pre_submit(options, pack_offset) or slurm.SUCCESS
    if status ~= slurm.SUCCESS then return status end
    prepare_for_routing(options)
    if options["type"] == "srun" then keep_step_logs(options) end
    local entries, mig = {}, nil
    for entry in (options["gres"] or ""):gmatch("[^,]+") do
        local prefix, size = entry:lower():match("^(gres[:/])mig(.*)$")
        if size and (size == "" or size:find("^:")) then
            -- 1. Write "mig" in lower case: the client would reject "MIG" before job_submit.lua could see it.
            mig, entry = prefix .. "mig", prefix .. "mig" .. size
            -- 2. srun repeats --gres for its job step, and job_submit.lua does not see that request. Slurm would read
            -- "20gb" as a count, so we append "mig:1", because the last count wins. It would read "3g.20gb" as a GRES
            -- type, which it accepts only with a count of 0. A step that holds no `mig` could not open the GPU.
            if options["type"] == "srun" and size:find("g") then
                entry = entry:gsub(":1$", "") .. (size:find("g%.") and ":0," or ",") .. prefix .. "mig:1"
            end
        end
        entries[#entries + 1] = entry
    end
    if not mig then return slurm.SUCCESS end
    -- 3. A resize requeues the job, which would empty its log. JobFileAppend would prevent that, but for every job.
    -- So the log is opened for appending, and the hooks truncate it where Slurm would have. Newer releases hide the
    -- mode from job_submit.lua, so it is passed on as an entry that job_submit.lua removes.
    if options["type"] == "sbatch" then
        entries[#entries + 1] = mig .. ":log_" .. (options["open-mode"] or "ours"):sub(1, 1) .. ":0"
        if not options["open-mode"] then options["open-mode"] = "append" end
    end
    options["gres"] = table.concat(entries, ",")
    -- 4. The client would reject these before job_submit.lua could convert them, and they cannot be unset here.
    for option, instead in pairs({ ["mem-per-gpu"] = "mem", ["ntasks-per-gpu"] = "ntasks" }) do
        local value = options[option]
        if value and (tonumber(value:match("^-?%d+")) or 0) > 0 then
            slurm.log_error("%s", ("slurm-miso: with a slice, use --%s=%s instead of --%s."):format(instead, value, option))
            return slurm.ERROR
        end
    end
    -- 5. --immediate would give up before the daemon has seen the job, even on an idle cluster.
    local patience_s = tonumber(options["immediate"] or "") or 0
    if patience_s > 0 and patience_s < IMMEDIATE_S then
        options["immediate"] = tostring(IMMEDIATE_S)
        slurm.log_info("%s", "slurm-miso: --immediate allows " .. IMMEDIATE_S .. " s for a slice to be cut.")
    end
    -- 6. job_submit.lua cannot tell a test from a submission.
    if options["test-only"] == "set" then add_to_comment(options, TEST_ONLY) end
    return slurm.SUCCESS
end
