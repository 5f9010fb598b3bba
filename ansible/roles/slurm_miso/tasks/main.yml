- name: Check the variables
  ansible.builtin.assert:
    quiet: true
    that:
      - slurm_miso_state in ['present', 'absent']
      - slurm_miso_state == 'absent' or 'spool' in slurm_miso_config
      - slurm_miso_controller in ansible_play_hosts
    fail_msg: >-
      slurm_miso_state must be present or absent, slurm_miso_config must have a spool,
      and the play must include the controller.
  run_once: true

# A machine that is down drops out here, and is left for the next run.
- name: Look for an installation
  ansible.builtin.stat:
    path: /etc/slurm-miso/installed.json
    get_checksum: false
  register: slurm_miso_manifest

- name: Go on only while every other machine does
  any_errors_fatal: true
  environment: "{{ slurm_miso_environment }}"
  block:
    - name: Install or upgrade
      ansible.builtin.import_tasks: present.yml
      when: slurm_miso_state == 'present'

    - name: Remove
      ansible.builtin.import_tasks: absent.yml
      when: slurm_miso_state == 'absent'
