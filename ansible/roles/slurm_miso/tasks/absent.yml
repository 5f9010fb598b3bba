- name: Take slurm-miso out of Slurm
  ansible.builtin.include_tasks: leave_slurm.yml
  when: slurm_miso_on_controller.slurm_miso_manifest.stat.exists and not ansible_check_mode

- name: Remove the hooks and the units
  ansible.builtin.command: /usr/bin/slurm-miso uninstall --json
  when: slurm_miso_manifest.stat.exists and not slurm_miso_is_controller
  register: slurm_miso_removed
  changed_when: true
  failed_when: >-
    not ansible_check_mode
    and (slurm_miso_removed.rc != 0 or (slurm_miso_removed.stdout | from_json).waits_for != 'nothing')

- name: Remove the package
  ansible.builtin.package:
    name: slurm-miso
    state: absent
  when: slurm_miso_roles | length > 0

- name: Remove the package's file
  ansible.builtin.file:
    path: /var/cache/slurm-miso.{{ item }}
    state: absent
  loop: [deb, rpm]
  when: slurm_miso_roles | length > 0
