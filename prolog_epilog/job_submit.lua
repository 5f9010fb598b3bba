-- slurm-miso's job_submit plugin. The last line of the job_submit.lua next to slurm.conf loads it.
-- The site's own functions run first: a job that they reject stays rejected, and slurm_miso.lua sees their changes.
local gate = dofile("@HOOKS@/slurm_miso.lua")
local site_submit, site_modify = slurm_job_submit, slurm_job_modify

-- `slurm-miso uninstall` creates this file when it starts.
local function is_closed()
    local mark = io.open("@HOOKS@/closed")
    return mark and mark:close()
end

function slurm_job_submit(job_desc, part_list, submit_uid)
    gate.restore(job_desc)
    local status = site_submit and site_submit(job_desc, part_list, submit_uid) or slurm.SUCCESS
    if status ~= slurm.SUCCESS then return status end
    status = gate.submit(job_desc, part_list, not is_closed())
    if (job_desc.admin_comment or ""):find("miso[v=", 1, true) and is_closed() then
        slurm.log_user("slurm-miso: MIG jobs are rejected, because slurm-miso is being removed from this cluster.")
        return slurm.ERROR
    end
    return status
end

function slurm_job_modify(job_desc, job_rec, part_list, modify_uid)
    local status = site_modify and site_modify(job_desc, job_rec, part_list, modify_uid) or slurm.SUCCESS
    if status ~= slurm.SUCCESS then return status end
    return gate.modify(job_desc, job_rec, modify_uid)
end
