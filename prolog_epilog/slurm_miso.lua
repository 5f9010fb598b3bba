-- The gate, which makes MIG jobs wait until the daemon has a slice for them. Other jobs pass straight through.
-- A job that asks for `mig` is given a ticket (its request, written into AdminComment) and is made to require a
-- licence that is always reserved. The daemon removes that requirement when it admits the job.

local directory = debug.getinfo(1, "S").source:match("^@(.*)/")
local settings = dofile(directory .. "/settings.lua")
local per_gpu = dofile(directory .. "/per_gpu.lua")
local programs = dofile(directory .. "/programs.lua")
local routing = dofile(directory .. "/routing.lua")
local state_dir = settings.sizes:match("^(.*)/")

local LICENCE = "mig_slice"
local MARKER = "[slurm-miso]"
local TEST_ONLY = "[slurm-miso test-only]" -- cli_filter.lua puts it in the Comment: Slurm does not tell us
local TEST_DELAY_S = 3
local UNSET = 4294967294
local MIB_PER_GB = 1e9 / 2 ^ 20
local DIGEST_BYTES = 32768 -- hash no more than this, because slurmctld is blocked while the plugin runs
local INVALID_GRES, ACCESS_DENIED = 2072, 2002 -- Slurm's error numbers, which not every release names in Lua
local OTHER_TRES = { "tres_per_job", "tres_per_task", "tres_per_socket" }

local gate = { restore = routing.restore }

local function is_set(number)
    return number ~= nil and number ~= UNSET
end

-- The entries of a TRES list, each with its GRES name and what follows that name.
local function entries(tres)
    local found = {}
    for text in (tres or ""):gmatch("[^,]+") do
        local name, rest = text:lower():gsub("^gres[:/]", ""):match("^([^:=]*)[:=]?(.*)$")
        found[#found + 1] = { text = text, prefix = text:match("^gres[:/]") or "", name = name, rest = rest }
    end
    return found
end

local function named(name, tres)
    local found = {}
    for _, entry in ipairs(entries(tres)) do
        if entry.name == name then found[#found + 1] = entry end
    end
    return found
end

local function in_other_tres(name, job)
    for _, field in ipairs(OTHER_TRES) do
        if #named(name, job[field]) > 0 then return true end
    end
    return false
end

-- The daemon keeps this file up to date. If it is missing, every well-formed request is accepted and waits.
local function read_sizes()
    local file = io.open(settings.sizes)
    if not file then return nil end
    local text = file:read("*a")
    local sizes = { are_estimated = text:find("estimated\n", 1, true) }
    for name, compute, mib in text:gmatch("(%S+) (%d+) (%d+)\n") do
        sizes[#sizes + 1] = { name = name, compute = tonumber(compute), mib = tonumber(mib) }
    end
    file:close()
    return #sizes > 0 and sizes or nil
end

local function choices(sizes)
    if not sizes then return "mig, mig:20gb (memory), mig:3 (compute slices) or mig:3g.20gb (a profile)" end
    local names, seen, compute, mib = {}, {}, 0, 0
    for _, size in ipairs(sizes) do
        if not seen[size.name] then names[#names + 1] = "mig:" .. size.name end
        seen[size.name], compute, mib = true, math.max(compute, size.compute), math.max(mib, size.mib)
    end
    return ("mig (any size), mig:1gb to mig:%dgb (memory, in decimal GB), mig:1 to mig:%d (compute slices), or a profile: %s"):format(
        math.floor(mib / MIB_PER_GB), compute, table.concat(names, ", "))
end

-- Returns the request in the ticket's notation, and a function that tests whether a slice size satisfies it.
local function parse_ask(text)
    text = text:gsub("^(.*[gb]):[01]$", "%1") -- drop a count: users add :1 by habit, and cli_filter.lua adds :0
    if text == "" then return "any", function() return true end end
    local count, gb = tonumber(text:match("^%d%d?$") or 0), tonumber(text:match("^(%d%d?%d?%d?)gb?$") or 0)
    if count > 0 then return ("%d"):format(count), function(size) return size.compute >= count end end
    if gb > 0 then return ("%dgb"):format(gb), function(size) return size.mib >= gb * MIB_PER_GB end end
    if text:match("^%dg%.%d+gb?$") then
        local name = text:gsub("g$", "gb")
        return name, function(size) return size.name == name end
    end
end

-- A static profile that we do not cut, such as 1g.20gb, is served by the smallest slice that is as large.
local function as_large_as(profile)
    local compute, gb = profile:match("^(%d)g%.(%d+)gb$")
    return function(size)
        return size.name == profile or (size.compute >= tonumber(compute) and size.mib >= tonumber(gb) * MIB_PER_GB)
    end
end

local function least_compute(meets, sizes)
    if not sizes then return 1 end
    local least
    for _, size in ipairs(sizes) do
        if meets(size) then least = math.min(least or size.compute, size.compute) end
    end
    return least
end

local function invalid_request(job, asks)
    if #asks == 0 then return "ask for a slice with --gres=mig, not per task or per socket." end
    -- cli_filter.lua adds a count after a size, which srun needs for its job step.
    if #asks > 2 or (#asks == 2 and asks[2].rest ~= "1") then return "a job can have only one slice: name mig once." end
    if #named("gpu", job.tres_per_node) > 0 or in_other_tres("gpu", job) then
        return "a job can have either a slice (mig) or whole GPUs (gpu), not both."
    end
    if is_set(job.het_job_offset or job.pack_job_offset) then return "a heterogeneous job cannot have a slice." end
    if is_set(job.min_nodes) and job.min_nodes > 1 or (job.req_nodes or ""):find("[,%[]") then
        return "a job with a slice runs on one node: ask for --nodes=1, and name at most one in --nodelist."
    end
    if (job.req_nodes or ""):find("[^%w_.-]") then return "--nodelist must be the name of one node." end
    if job.immediate == 1 then return "cutting a slice takes a few seconds: ask for --immediate=10." end
    return per_gpu.problem(job)
end

-- A hash that only needs to distinguish one user's jobs. Lua 5.1 has no integers; these products are exact as doubles.
local function digest(text)
    local high, low = 0, 0
    for position = 1, #text do
        local byte = text:byte(position)
        high, low = (high * 257 + byte) % 16777213, (low * 263 + byte) % 16777199
    end
    return ("%06x%06x"):format(high, low)
end

-- The variables that the script reads and its submitter has set, as in `BATCH=512 sbatch train.sh`.
local function settings_of(job, text)
    local found = {}
    for name in text:gmatch("%${?([%a_][%w_]*)") do
        local value = not name:find("^SLURM_") and not name:find("PATH$") and job.environment[name]
        if value then found[#found + 1] = name .. "=" .. value end
    end
    return table.concat(found, "\n"):sub(1, DIGEST_BYTES)
end

-- The keys under which the daemon looks up earlier runs of the job. `like` ignores numbers, and `same` does not.
-- With `programs`, the wrapper sees all of the job's use of the GPU.
local function history_keys(job)
    local words = { job.name or "", job.work_dir or "" }
    for _, word in pairs(job.argv or {}) do words[#words + 1] = word end
    words[#words + 1] = job.script or ""
    local text = table.concat(words, "\n"):sub(1, DIGEST_BYTES)
    local name = (job.name or ""):sub(1, 24):gsub("[^A-Za-z0-9_.-]", "_")
    local same = digest(job.script and text .. settings_of(job, text) or text)
    local keys = ("name=%s,like=%s,same=%s"):format(name, digest((text:gsub("%d[%d.]*", "0"))), same)
    local count = job.script and #text < DIGEST_BYTES and programs.count(job.script) or 0
    return count > 0 and ("%s,programs=%d"):format(keys, count) or keys
end

local function write_ticket(job, ask, open_mode, routed)
    local fields = { "v=1", "ask=" .. ask, "since=" .. os.time(), history_keys(job) }
    local script = job.script or ""
    local log = script:match("\n#SBATCH[^\n]*%-%-open%-mode[= ]+(%a)") or ""
    if job.script then log = open_mode or job.environment["SLURM_OPEN_MODE"] or log end
    local at_once = (job.array_inx or ""):match("%%(%d+)$")
    local extras = {
        -- Only a hint for choosing the first size: the wrapper's own report decides whether the job may be resized.
        script:find("slurm[-_]miso[\"']?%s+run") and "wrapped=1" or "",
        at_once and "at_once=" .. at_once or "",
        is_set(job.time_limit) and "timed=1" or "",
        routed and routed.fields or "",
        ({ a = "log=append", t = "log=truncate", o = "log=ours" })[log:sub(1, 1):lower()] or "",
        (job.req_nodes or "") ~= "" and "nodelist=" .. job.req_nodes or "",
    }
    for _, extra in ipairs(extras) do
        if extra ~= "" then fields[#fields + 1] = extra end
    end
    local before = job.admin_comment and job.admin_comment .. " " or ""
    job.admin_comment = before .. "slurm-miso: waiting for a slice miso[" .. table.concat(fields, ",") .. "]"
end

-- Slurm gives the prolog a job's Comment but not its GRES, so a marker there tells it to ask the controller.
-- A batch job's own Comment is left alone, because the SPANK plugin also recognises such a job by its environment.
-- One whose `gpu:1` the daemon has replaced has nothing of ours there.
local function marked(comment, job)
    comment = comment or ""
    if comment == "" then return MARKER end
    local is_routed = (job.admin_comment or ""):find("miso%[v=[^%]]*,own=")
    if comment:find(MARKER, 1, true) or (job.script and not is_routed) then return comment end
    return comment .. " " .. MARKER
end

-- From 25.05 a job may ask for "a|b", but Slurm cannot combine such a choice with another licence, such as ours.
local function with_gate(licences)
    local first = (licences or ""):match("^[^|]*")
    if first == "" then return LICENCE end
    if first ~= licences then
        slurm.log_user("%s", "slurm-miso: a job with a slice cannot have a choice of licences, so it will use " .. first .. ".")
    end
    return first .. "," .. LICENCE
end

local function refuse(why)
    slurm.log_user("%s", "slurm-miso: " .. why)
    return INVALID_GRES
end

-- A job that a MIG job or a wrapped program submits inherits its variables. task_prolog unsets them, but most nodes do
-- not run it. Lua cannot unset a variable, so the harmful ones are emptied, and the wrapper drops the rest.
local function disinherit(job)
    local environment = job.environment
    if not (environment and (environment["SLURM_MISO_JOB"] or environment["SLURM_MISO_SOCKET"])) then return end
    environment["SLURM_MISO_RUN_ID"], environment["SLURM_MISO_WORK_DIR"] = "", ""
    if (environment["NVIDIA_VISIBLE_DEVICES"] or ""):find("^MIG%-") then environment["NVIDIA_VISIBLE_DEVICES"] = "" end
end

-- The set of the names of the job's partitions.
local function partitions_of(job, part_list)
    local names = {}
    for name in (job.partition or ""):gmatch("[^,]+") do names[name] = true end
    for name, partition in pairs(next(names) and {} or part_list or {}) do
        if partition.flag_default == 1 then names[name] = true end
    end
    return names
end

-- Slurm would predict that a job at the gate starts when the licence's reservation ends, so a test gets no licence.
-- A real job that claims to be a test gains nothing: the daemon gates it, and the prolog cuts only admitted slices.
local function leave_ungated_for_test(job, size)
    local file = io.open(state_dir .. "/next_starts") -- from the daemon, while some size is not free
    local starts = "\n" .. (file and file:read("*a") or "")
    if file then file:close() end
    local never_s = (job.shared == 0 or job.min_mem_per_node == 0) and starts:match("\nnode (%d+)")
    if never_s then slurm.log_user("%s", "slurm-miso: a job with a slice cannot have a whole node here.") end
    local estimate_s = tonumber(never_s or starts:match("\n" .. size .. " (%d+)") or 0)
    job.begin_time = math.max(job.begin_time or 0, os.time() + TEST_DELAY_S, estimate_s)
    slurm.log_user("%s", "slurm-miso: this estimate puts the job behind all others that wait for a slice, on any node.")
end

local function is_test(job)
    return (job.comment or ""):find(TEST_ONLY, 1, true)
end

function gate.submit(job, part_list, may_route)
    local partitions = partitions_of(job, part_list)
    local routed = may_route and routing.route(job, partitions, state_dir .. "/routing", function(profile)
        return least_compute(as_large_as(profile), read_sizes())
    end) or nil
    local asks = named("mig", job.tres_per_node)
    if #asks == 0 and not in_other_tres("mig", job) then
        if job.script then disinherit(job) end
        routing.note_opt_out(job)
        return slurm.SUCCESS
    end
    local open_mode = #asks > 1 and asks[#asks].rest:match("^log_([ato]):0$") or nil -- from cli_filter.lua
    if open_mode then table.remove(asks) end
    local problem = invalid_request(job, asks)
    if problem then return refuse(problem) end

    local sizes = read_sizes()
    local ask, meets = parse_ask(asks[1].rest)
    if routed then ask, meets = routed.profile, as_large_as(routed.profile) end
    local compute = ask and least_compute(meets, sizes)
    if ask and not compute and sizes.are_estimated and ask:find("%.") then -- the driver may yet offer that name
        compute = least_compute(as_large_as(ask), sizes)
    end
    if not compute then
        local verdict = ask and "no GPU here offers mig:%s." or "mig:%s is not a size."
        return refuse(verdict:format(asks[1].rest:sub(1, 40)) .. " The choices are " .. choices(sizes) .. ".")
    end

    local tres = { asks[1].prefix .. "mig:" .. compute }
    for _, entry in ipairs(entries(job.tres_per_node)) do
        if entry.name ~= "mig" then tres[#tres + 1] = entry.text end
    end
    job.tres_per_node = table.concat(tres, ",")
    job.max_nodes = 1
    per_gpu.convert(job, partitions, state_dir .. "/gpu_defaults")
    if is_test(job) then
        leave_ungated_for_test(job, ask == "any" and ask or compute)
    else
        job.licenses = with_gate(job.licenses)
    end
    job.comment = marked(job.comment, job)
    if job.script then job.environment["SLURM_MISO_GATED"] = "1" end
    write_ticket(job, ask, open_mode, routed)
    return slurm.SUCCESS
end

-- Slurm does not pass messages from this function to the user, so the reason goes to the controller's log.
function gate.modify(edit, job, uid)
    local is_mig_job = #named("mig", job.tres_per_node) > 0
    local is_ours = uid == 0 or uid == settings.daemon_uid
    local gives_request_back = is_ours and edit.tres_per_node and #named("mig", edit.tres_per_node) == 0
    if is_mig_job and edit.comment and not gives_request_back then edit.comment = marked(edit.comment, job) end
    if is_ours then return slurm.SUCCESS end
    local forbidden = #named("mig", edit.tres_per_node) > 0 or in_other_tres("mig", edit)
    if is_mig_job then
        forbidden = forbidden or edit.tres_per_node or edit.tres_per_job or edit.tres_per_task or edit.tres_per_socket
            or edit.licenses or edit.req_nodes or is_set(edit.min_nodes)
    end
    if not forbidden then return slurm.SUCCESS end
    slurm.log_info("slurm-miso: uid %s may not edit the GRES, licences or nodes of job %s", tostring(uid), tostring(job.job_id))
    return ACCESS_DENIED
end

return gate
