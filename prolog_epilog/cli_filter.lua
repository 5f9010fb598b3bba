-- The last line of the cli_filter.lua beside slurm.conf loads this, inside sbatch, srun and salloc. After the site's
-- own functions, if there are any, it does two things that the controller cannot.

local function pass()
    return slurm.SUCCESS
end

slurm_cli_setup_defaults = slurm_cli_setup_defaults or pass
slurm_cli_post_submit = slurm_cli_post_submit or pass
local site_pre_submit = slurm_cli_pre_submit or pass

function slurm_cli_pre_submit(options, pack_offset)
    local status = site_pre_submit(options, pack_offset) or slurm.SUCCESS
    if status ~= slurm.SUCCESS then return status end
    local entries, asks_for_mig = {}, false
    for entry in (options["gres"] or ""):gmatch("[^,]+") do
        local prefix, size = entry:lower():match("^(gres[:/])mig(.*)$")
        if size and (size == "" or size:find("^:")) then
            -- 1. The client refuses "MIG" before the gate sees it.
            asks_for_mig, entry = true, prefix .. "mig" .. size
            -- 2. srun asks again for its step, past the gate. There "20gb" would be read as a count, of which the
            -- last one wins, and "3g.20gb" as a type, which only a count of 0 gets through.
            if options["type"] == "srun" and size:find("g") then
                entry = entry:gsub(":1$", "") .. (size:find("g%.") and ":0" or "," .. prefix .. "mig:1")
            end
        end
        entries[#entries + 1] = entry
    end
    if asks_for_mig then options["gres"] = table.concat(entries, ",") end
    return slurm.SUCCESS
end
