# Example Prometheus rules. The scrape job is taken to be named slurm-miso.
groups:
  - name: slurm-miso
    rules:
      - alert: SlurmMisoDown
        expr: up{job="slurm-miso"} == 0 or time() - slurm_miso_last_tick_timestamp_seconds > 120
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The daemon is not ticking. Running jobs run on, and new MIG jobs wait.
      - alert: SlurmMisoSliceStuck
        expr: slurm_miso_stuck_slices > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The driver will not remove a slice. `slurm-miso status` names it and its likely holder.
      - alert: SlurmMisoGpuUnusable
        expr: slurm_miso_gpu_usable == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.node }} cannot be used. Run `slurm-miso doctor` there."
      - alert: SlurmMisoLongWait
        expr: slurm_miso_longest_wait_seconds > 6 * 3600
        labels: {severity: warning}
        annotations:
          summary: A job has waited well past the default max_wait_s.
      - alert: SlurmMisoSavesFail
        expr: increase(slurm_miso_saves_called_off_total[1h]) > 0.5 * increase(slurm_miso_moves_total[1h]) + 2
        labels: {severity: warning}
        annotations:
          summary: Many moves are called off. Checkpoints may need longer than save_timeout_s.
      - alert: SlurmMisoLeftPaused
        expr: slurm_miso_paused == 1
        for: 12h
        labels: {severity: info}
        annotations:
          summary: Moves are still paused. `slurm-miso resume` allows them again.
