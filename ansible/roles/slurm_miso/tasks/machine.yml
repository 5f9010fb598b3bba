# Installs or upgrades one machine. It touches none of Slurm's files.
- name: Install the package from a file
  when: slurm_miso_package | length > 0
  vars:
    slurm_miso_copy: /var/cache/slurm-miso.{{ slurm_miso_package | splitext | last | replace('.', '') }}
  block:
    - name: Copy the package
      ansible.builtin.copy:
        src: "{{ slurm_miso_package }}"
        dest: "{{ slurm_miso_copy }}"
        mode: "0644"

    - name: Install the deb
      ansible.builtin.apt:
        deb: "{{ slurm_miso_copy }}"
      when: slurm_miso_copy.endswith('.deb') and not ansible_check_mode
      register: slurm_miso_deb

    - name: Install the RPM
      ansible.builtin.dnf:
        name: "{{ slurm_miso_copy }}"
        disable_gpg_check: true # the site has just built it
      when: slurm_miso_copy.endswith('.rpm') and not ansible_check_mode
      register: slurm_miso_rpm

- name: Install the package from a repository
  ansible.builtin.package:
    name: slurm-miso
    state: latest
  when: slurm_miso_package | length == 0
  register: slurm_miso_from_repository

- name: Create the leases' user
  ansible.builtin.user:
    name: "{{ slurm_miso_settings.lease_user }}"
    uid: "{{ slurm_miso_lease_uid }}"
    group: "65534" # Slurm needs one gid on all machines, and this one owns nothing on any
    system: true
    home: /
    create_home: false
    shell: /usr/sbin/nologin
  when:
    - slurm_miso_has_pool and slurm_miso_lease_uid | string | length > 0
    - slurm_miso_is_controller or slurm_miso_is_gpu_node

- name: Make the configuration's folder
  ansible.builtin.file:
    path: /etc/slurm-miso
    state: directory
    mode: "0755"
  when: not slurm_miso_manifest.stat.exists

# A dry run reads the new file, so that a wrong key never replaces a working configuration.
- name: Write the configuration
  ansible.builtin.template:
    src: slurm-miso.toml.j2
    dest: /etc/slurm-miso/slurm-miso.toml
    mode: "0644"
    validate: /usr/bin/slurm-miso install --dry-run --role=login --prefix=/nonexistent --config=%s
  register: slurm_miso_configuration

- name: Install the hooks and the units
  ansible.builtin.command:
    argv: "{{ slurm_miso_install + (['--dry-run'] if ansible_check_mode else []) }}"
  check_mode: false
  when: slurm_miso_manifest.stat.exists or not ansible_check_mode
  register: slurm_miso_installed
  # The status is also 1 while Slurm's files need a repair, which is the next step.
  failed_when: not slurm_miso_installed.stdout.startswith('{')
  changed_when: slurm_miso_installed.stdout.startswith('{') and (slurm_miso_installed.stdout | from_json).changed

- name: Note what this machine has
  ansible.builtin.set_fact:
    slurm_miso_gpus: "{{ (slurm_miso_installed.stdout | default('{}') | from_json).gpus | default([]) }}"
    slurm_miso_has_changed: >-
      {{ slurm_miso_deb is changed or slurm_miso_rpm is changed or slurm_miso_from_repository is changed
         or slurm_miso_configuration is changed or slurm_miso_installed is changed }}

- name: Restart the services that run
  ansible.builtin.shell: systemctl daemon-reload && systemctl try-restart 'slurm-miso.servic[e]' 'slurm-miso-watch.servic[e]'
  when: slurm_miso_has_changed
  changed_when: true

- name: Start the watcher
  ansible.builtin.systemd:
    name: slurm-miso-watch
    enabled: true
    state: started
  when: slurm_miso_is_gpu_node and slurm_miso_installed is not skipped
