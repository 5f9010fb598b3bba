# An account of their own with no shares, so that leases change nobody's fair share.
- name: Ask Slurm for its settings
  ansible.builtin.command: scontrol show config
  register: slurm_miso_slurm_settings
  changed_when: false

- name: Add the account and its user to slurmdbd
  ansible.builtin.shell: |
    set -e
    users=$(sacctmgr -nP show assoc cluster="$CLUSTER" account=slurm-miso format=Account,User)
    if [ -z "$users" ]; then
        sacctmgr -i add account slurm-miso cluster="$CLUSTER" parent=root fairshare=0
    fi
    if ! echo "$users" | grep -qxF "slurm-miso|$LEASE_USER"; then
        sacctmgr -i add user "$LEASE_USER" cluster="$CLUSTER" account=slurm-miso
    fi
  environment:
    CLUSTER: "{{ slurm_miso_slurm_settings.stdout | regex_findall('(?m)^ClusterName +=\\s*(\\S+)') | first }}"
    LEASE_USER: "{{ slurm_miso_settings.lease_user }}"
  when: slurm_miso_slurm_settings.stdout is search('(?m)^AccountingStorageType +=.*slurmdbd')
  register: slurm_miso_account
  changed_when: slurm_miso_account.stdout | length > 0
