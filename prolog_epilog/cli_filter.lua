-- Lies beside slurm.conf, and runs inside sbatch, srun and salloc. It does two things that the controller cannot.

function slurm_cli_setup_defaults(options, early_pass)
    return slurm.SUCCESS
end

function slurm_cli_pre_submit(options, pack_offset)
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

function slurm_cli_post_submit(pack_offset, job_id, step_id)
    return slurm.SUCCESS
end
