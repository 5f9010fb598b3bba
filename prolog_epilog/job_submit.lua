-- Lies beside slurm.conf. A site that has its own job_submit.lua adds these three statements to it.
local slurm_miso = dofile("@HOOKS@/slurm_miso.lua")

function slurm_job_submit(job_desc, part_list, submit_uid)
    return slurm_miso.submit(job_desc)
end

function slurm_job_modify(job_desc, job_rec, part_list, modify_uid)
    return slurm_miso.modify(job_desc, job_rec, modify_uid)
end
