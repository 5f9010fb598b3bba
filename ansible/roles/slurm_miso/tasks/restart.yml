# Running jobs are not interrupted. slurmctld is down meanwhile, so that it never meets a slurmd with other GRES.
# A pattern in place of a unit's name makes systemctl pass over a machine that does not run that unit.
- name: Stop slurmctld
  ansible.builtin.systemd:
    name: slurmctld
    state: stopped
  when: slurm_miso_is_controller

- name: Restart each slurmd that has its own files
  ansible.builtin.command: systemctl try-restart 'slurmd.servic[e]'
  when: not slurm_miso_copies.is_configless | default(false)
  changed_when: true
  ignore_unreachable: true
  ignore_errors: true # slurmctld must start in any case
  register: slurm_miso_restarted

- name: Start slurmctld
  ansible.builtin.systemd:
    name: slurmctld
    state: started
  when: slurm_miso_is_controller

- name: Restart each slurmd and sackd that fetches its files
  ansible.builtin.command: systemctl try-restart 'slurmd.servic[e]' 'sackd.servic[e]'
  when: slurm_miso_copies.is_configless | default(false)
  changed_when: true

- name: Stop if a slurmd did not start
  ansible.builtin.fail:
    msg: "{{ slurm_miso_restarted.stderr | default(slurm_miso_restarted.msg) }}"
  when: slurm_miso_restarted is failed
