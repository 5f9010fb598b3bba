# Example Prometheus rules. They assume that the scrape job is named slurm-miso.
groups:
  - name: slurm-miso
    rules:
      - alert: SlurmMisoDown
        expr: up{job="slurm-miso"} == 0 or time() - slurm_miso_last_tick_timestamp_seconds > 120
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The daemon is down or stalled. Running jobs continue, but new MIG jobs will not start.
      - alert: SlurmMisoGateMissing
        expr: slurm_miso_gate_shut == 0 or slurm_miso_gres_offered == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Slurm's configuration has lost the licence, its reservation or the GRES mig. Run `slurm-miso install --edit-slurm`.
      - alert: SlurmMisoSubmitPluginMissing
        expr: slurm_miso_submit_plugin_loaded == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Slurm no longer runs slurm-miso's job_submit.lua. Run `slurm-miso install --edit-slurm`.
      - alert: SlurmMisoHooksMissing
        expr: slurm_miso_hooks_loaded == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "slurmd on {{ $labels.node }} has not loaded the SPANK plugin, as after an upgrade of Slurm. Run `slurm-miso doctor` there."
      - alert: SlurmMisoWatcherDown
        expr: slurm_miso_watcher_alive == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The watcher of {{ $labels.node }} is silent, so no job is routed there. Restart slurm-miso-watch."
      # For a site that scrapes the watchers too, as one without a daemon must, in a job named slurm-miso-watch.
      - alert: SlurmMisoWatcherStalled
        expr: up{job="slurm-miso-watch"} == 0 or time() - slurm_miso_watch_last_look_timestamp_seconds > 600
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The watcher at {{ $labels.instance }} is down or stalled. Restart slurm-miso-watch."
      - alert: SlurmMisoJobsLost
        expr: increase(slurm_miso_lost_jobs_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: Slurm showed jobs as running that had no process. The daemon requeues them, and its log names them.
      - alert: SlurmMisoNoGain
        expr: increase(slurm_miso_gpu_seconds_total[7d]) > 86400 + increase(slurm_miso_job_seconds_total[7d])
        labels: {severity: info}
        annotations:
          summary: This week, slices have run less than one job for each GPU that they took from whole-GPU jobs.
      - alert: SlurmMisoPlansRefused
        expr: increase(slurm_miso_refused_plans_total[2m]) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The policy's plans are being refused, so jobs may not start. `slurm-miso status` shows why.
      - alert: SlurmMisoSliceStuck
        expr: slurm_miso_stuck_slices > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The driver refuses to destroy a slice. `slurm-miso status` names the slice and what is probably using it.
      - alert: SlurmMisoGpuUnusable
        expr: slurm_miso_gpu_usable == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.node }} cannot be used. Run `slurm-miso doctor` on that node."
      - alert: SlurmMisoGpuFailing
        expr: slurm_miso_gpu_resting == 1 or slurm_miso_gpu_recent_failures >= 3
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.node }} keeps failing to make slices. `slurm-miso status` shows the error."
      - alert: SlurmMisoEditsRefused
        expr: slurm_miso_jobs_with_refused_edits > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Slurm refuses the daemon's edits, so some MIG jobs cannot start. `slurm-miso doctor` shows the message.
      - alert: SlurmMisoLeaseStuck
        expr: slurm_miso_stuck_leases > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A borrowed GPU cannot be given back to Slurm. `slurm-miso status` names it and the cause.
      - alert: SlurmMisoCannotBorrow
        expr: max_over_time(slurm_miso_borrowing_failures[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Slurm refuses leases, or a GPU will not enter MIG mode. `slurm-miso status` shows the message.
      - alert: SlurmMisoLongWait
        expr: slurm_miso_longest_wait_seconds > 6 * 3600
        labels: {severity: warning}
        annotations:
          summary: A job has waited more than 6 hours for a slice. The default max_wait_s is 4 hours.
      - alert: SlurmMisoSavesFail
        expr: increase(slurm_miso_saves_called_off_total[1h]) > 0.5 * increase(slurm_miso_moves_total[1h]) + 2
        labels: {severity: warning}
        annotations:
          summary: Many moves are being called off. Checkpoints may be taking longer than save_timeout_s.
      - alert: SlurmMisoLeftPaused
        expr: slurm_miso_paused == 1
        for: 12h
        labels: {severity: info}
        annotations:
          summary: Moves have been paused for 12 hours. `slurm-miso resume` allows them again.
