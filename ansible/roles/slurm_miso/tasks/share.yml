# Needs slurm_miso_report, the controller's answer to `install` or `uninstall`.
- name: Read Slurm's files on the controller
  ansible.builtin.shell: |
    for path in {{ slurm_miso_report.shared_files | map(attribute='path') | map('quote') | join(' ') }}; do
        [ ! -e "$path" ] || printf '"%s": "%s"\n' "$path" "$(base64 -w0 "$path")"
    done
  when: slurm_miso_is_controller
  register: slurm_miso_contents
  changed_when: false

- name: Update the other machines' copies
  slurm_miso_copies:
    files: "{{ slurm_miso_report.shared_files }}"
    contents: "{{ slurm_miso_on_controller.slurm_miso_contents.stdout | from_yaml }}"
    has_managed_gpus: "{{ slurm_miso_gpus | default([]) | length > 0 }}"
  when: not slurm_miso_is_controller
  register: slurm_miso_copies
