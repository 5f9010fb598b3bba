# A release reads the files of older ones and not of newer ones, so the controller goes first.
- name: Install on the controller
  ansible.builtin.include_tasks: machine.yml
  when: slurm_miso_is_controller

- name: Install on the GPU nodes and the login nodes
  ansible.builtin.include_tasks: machine.yml
  when: slurm_miso_roles | length > 0 and not slurm_miso_is_controller

- name: Give jobs slices
  ansible.builtin.include_tasks: slices.yml
  when: slurm_miso_manages_gpus and (slurm_miso_on_controller.slurm_miso_manifest.stat.exists or not ansible_check_mode)

- name: Ask the doctor
  ansible.builtin.command: /usr/bin/slurm-miso doctor --no-job
  when: slurm_miso_is_controller and not ansible_check_mode
  register: slurm_miso_doctor
  changed_when: false
  until: slurm_miso_doctor is succeeded # the daemon and the nodes need a moment to report
  retries: 12
  delay: 10
