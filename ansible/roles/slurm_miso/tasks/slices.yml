- name: Work out the edits of Slurm's files
  ansible.builtin.command:
    argv: "{{ slurm_miso_edit + ['--dry-run'] }}"
  check_mode: false
  when: slurm_miso_is_controller
  register: slurm_miso_planned
  failed_when: not slurm_miso_planned.stdout.startswith('{')
  changed_when: >-
    ansible_check_mode and slurm_miso_planned.stdout.startswith('{')
    and not (slurm_miso_planned.stdout | from_json).up_to_date

- name: Check that every machine can take those edits
  slurm_miso_copies:
    files: "{{ slurm_miso_plan.shared_files }}"
    contents: {}
    has_managed_gpus: "{{ slurm_miso_gpus | default([]) | length > 0 }}"
    to_be_edited: "{{ slurm_miso_plan.slurm_edits | map(attribute='path') | list }}"
  vars:
    slurm_miso_plan: "{{ slurm_miso_on_controller.slurm_miso_planned.stdout | from_json }}"
  when: slurm_miso_plan.slurm_edits | length > 0 and not slurm_miso_is_controller

- name: Change the cluster
  when: not ansible_check_mode
  vars:
    slurm_miso_report: "{{ slurm_miso_on_controller.slurm_miso_edited.stdout | from_json }}"
  block:
    - name: Give the leases an account
      ansible.builtin.import_tasks: lease_account.yml
      when: slurm_miso_is_controller and slurm_miso_has_pool and 'lease_account' not in slurm_miso_config

    - name: Edit Slurm's files, and drain the nodes whose GRES change
      ansible.builtin.command:
        argv: "{{ slurm_miso_edit }}"
      when: slurm_miso_is_controller
      register: slurm_miso_edited
      changed_when: slurm_miso_edited is succeeded and (slurm_miso_edited.stdout | from_json).changed

    - name: Hand Slurm's files out
      ansible.builtin.import_tasks: share.yml

    - name: Stop until the site's own files have their lines
      ansible.builtin.fail:
        msg: "{{ ['Make these edits in your templates, apply them, and run this again.']
          + (slurm_miso_report.site_edits | map(attribute='diff') | join).splitlines() }}"
      when: slurm_miso_is_controller and slurm_miso_report.site_edits | length > 0

    - name: Restart Slurm
      ansible.builtin.include_tasks: restart.yml
      when: slurm_miso_report.restart_slurm

    - name: Restart a slurmd whose own files were repaired
      ansible.builtin.command: systemctl try-restart 'slurmd.servic[e]'
      when: slurm_miso_copies is changed and not slurm_miso_report.restart_slurm
      changed_when: true

    - name: Resume the nodes once they run with their new GRES
      ansible.builtin.command:
        argv: "{{ slurm_miso_edit }}"
      when: slurm_miso_is_controller and slurm_miso_report.restart_slurm
      register: slurm_miso_resumed
      changed_when: true
      until: >-
        slurm_miso_resumed is succeeded and not (slurm_miso_resumed.stdout | from_json).restart_slurm
        and (slurm_miso_resumed.stdout | from_json).obstacles | length <= slurm_miso_report.obstacles | length
      retries: 40
      delay: 5

    - name: Start the daemon
      ansible.builtin.systemd:
        name: slurm-miso
        enabled: true
        state: started
      when: slurm_miso_is_controller

    - name: Stop if a node had to be left as it is
      ansible.builtin.fail:
        msg: "{{ slurm_miso_report.obstacles }}"
      when: slurm_miso_is_controller and slurm_miso_report.obstacles | length > 0

    - name: Turn MIG mode on for the dedicated GPUs
      ansible.builtin.command: /usr/bin/slurm-miso node enable-mig
      when: slurm_miso_gpus | default([]) | selectattr('dedicated') | rejectattr('mig_mode') | list | length > 0
      changed_when: true

    - name: Turn it on at each boot
      ansible.builtin.systemd:
        name: slurm-miso-mig
        enabled: true
      when: slurm_miso_gpus | default([]) | selectattr('dedicated') | list | length > 0
