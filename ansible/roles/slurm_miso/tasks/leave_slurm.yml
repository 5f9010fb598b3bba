- name: Reject new MIG jobs, and wait for the running ones
  ansible.builtin.command: /usr/bin/slurm-miso uninstall --json
  when: slurm_miso_is_controller
  register: slurm_miso_emptied
  changed_when: true
  until: slurm_miso_emptied.rc != 0 or (slurm_miso_emptied.stdout | from_json).waits_for != 'jobs'
  retries: "{{ (slurm_miso_wait_s | int) // 10 }}"
  delay: 10

- name: List this node's GPUs
  ansible.builtin.command: /usr/bin/slurm-miso install --dry-run --json
  when: slurm_miso_is_gpu_node and slurm_miso_manifest.stat.exists and slurm_miso_config.gpus | default({}) | length > 0
  register: slurm_miso_surveyed
  changed_when: false
  failed_when: not slurm_miso_surveyed.stdout.startswith('{')

- name: Turn MIG mode off for the dedicated GPUs
  ansible.builtin.command: /usr/bin/slurm-miso node disable-mig
  when:
    - slurm_miso_surveyed is not skipped
    - (slurm_miso_surveyed.stdout | from_json).gpus | selectattr('dedicated') | selectattr('mig_mode') | list | length > 0
  changed_when: true

- name: Give the GPUs back
  ansible.builtin.command: /usr/bin/slurm-miso uninstall --json
  when: slurm_miso_is_controller and (slurm_miso_emptied.stdout | from_json).waits_for == 'administrator'
  register: slurm_miso_returned
  changed_when: true

- name: Restart Slurm with the site's own files
  vars:
    slurm_miso_report: >-
      {{ slurm_miso_on_controller.slurm_miso_returned.stdout
         | default(slurm_miso_on_controller.slurm_miso_emptied.stdout) | from_json }}
  block:
    - name: Hand Slurm's files out
      ansible.builtin.import_tasks: share.yml

    - name: Stop if something is left for the administrator
      ansible.builtin.fail:
        msg: "{{ (slurm_miso_report.messages | join('\n')).splitlines() }}"
      when: slurm_miso_is_controller and slurm_miso_report.waits_for == 'administrator'

    - name: Restart Slurm
      ansible.builtin.include_tasks: restart.yml
      when: slurm_miso_report.waits_for == 'restart_slurm'

    - name: Resume the nodes, and remove the controller's hooks and units
      ansible.builtin.command: /usr/bin/slurm-miso uninstall --json
      when: slurm_miso_is_controller and slurm_miso_report.waits_for == 'restart_slurm'
      register: slurm_miso_finished
      changed_when: true
      until: slurm_miso_finished.rc == 0 and (slurm_miso_finished.stdout | from_json).waits_for != 'restart_slurm'
      retries: 40
      delay: 5
      failed_when: >-
        slurm_miso_finished.rc != 0 or (slurm_miso_finished.stdout | from_json).waits_for == 'administrator'

- name: Remove the other machines' fragments
  ansible.builtin.include_tasks: share.yml
  vars:
    slurm_miso_report: "{{ slurm_miso_on_controller.slurm_miso_finished.stdout | from_json }}"
  when: slurm_miso_fragments and slurm_miso_on_controller.slurm_miso_finished is not skipped
