# "present" installs or upgrades. "absent" removes, and keeps the configuration, the spool and the leases' user.
slurm_miso_state: present

# The file from `make deb` or `make rpm`, on the machine that runs Ansible. If this is empty, the package
# slurm-miso comes from the machines' own repositories.
slurm_miso_package: ""

# The keys of slurm-miso.toml. Only `spool` is required. Without `pool` or `gpus`, jobs are only watched.
slurm_miso_config: {}

# The Unix user whose jobs borrow the pool's GPUs. Give a free uid, and the role creates that user on the controller and
# the GPU nodes. Leave the uid empty if your directory has the user.
slurm_miso_lease_user: slurm-miso
slurm_miso_lease_uid: ""

# Set this where Slurm's files come from your own templates. The role then never edits them. It writes the two fragments
# that they include, and stops to show the lines that they still need.
slurm_miso_fragments: false

# How long a removal waits for running MIG jobs. After that the role stops, and can be run again.
slurm_miso_wait_s: 3600

# The play must cover every machine that has a slurm.conf or runs slurmd.
slurm_miso_controller: "{{ groups['slurm_controller'] | first }}"
slurm_miso_gpu_nodes: "{{ groups['slurm_gpu_nodes'] | default([]) }}"
slurm_miso_login_nodes: "{{ groups['slurm_login_nodes'] | default([]) }}"

# This machine's name in Slurm, if that is not its short host name.
slurm_miso_node_name: ""
# More options for `slurm-miso install`, such as ["--slurm-conf", "/opt/slurm/etc/slurm.conf"].
slurm_miso_install_options: []
# Where Slurm's commands are, if root's PATH does not have them.
slurm_miso_slurm_bin: ""
