"""Small traces of each format."""

TIMES = "2020-01-01 00:00:00,2020-01-01 00:00:10,2020-01-01 00:01:10"
SAMPLES = {  # each has one job of 60 s on 2 GPUs
    "philly": "timestamp,duration,num_gpus,gpu_time,cluster\n2017-01-01 00:00:00,60.0,2,120.0,a\n",
    "helios": f"job_id,vc,gpu_num,submit_time,start_time,end_time\n1,a,2,{TIMES}\n2,a,0,{TIMES}\n",
    "acme": f"job_id,type,gpu_num,submit_time,start_time,end_time,duration\nab,Other,2,{TIMES},70\n",
    "tiresias": "job_id,num_gpu,submit_time,iterations,model_name,duration\n0,2,0,5,vgg11,60.9\n",
    "deepboot": "name,time,application,num_replicas,batch_size,duration\na,0,bert,2,8,60\n",
}
HEADER = "JobID|JobName|Submit|Start|End|State|AllocTRES"


def at(minute):
    return minute if isinstance(minute, str) else f"2025-03-01T10:{minute:02}:00"


def row(job="1", name="x", submit=0, start=1, end=2, state="COMPLETED", tres="cpu=2,gres/gpu=1"):
    return "|".join([job, name, at(submit), at(start), at(end), state, tres])
