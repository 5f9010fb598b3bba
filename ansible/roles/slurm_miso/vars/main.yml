slurm_miso_is_controller: "{{ inventory_hostname == slurm_miso_controller }}"
slurm_miso_is_gpu_node: "{{ inventory_hostname in slurm_miso_gpu_nodes }}"
slurm_miso_roles: >-
  {{ (['controller'] if slurm_miso_is_controller else [])
     + (['node'] if slurm_miso_is_gpu_node else [])
     + (['login'] if inventory_hostname in slurm_miso_login_nodes else []) }}
slurm_miso_has_pool: "{{ slurm_miso_config.pool | default({}) | length > 0 }}"
slurm_miso_manages_gpus: "{{ slurm_miso_has_pool or slurm_miso_config.gpus | default({}) | length > 0 }}"
slurm_miso_settings: "{{ {'lease_user': slurm_miso_lease_user} | combine(slurm_miso_config) if slurm_miso_has_pool else slurm_miso_config }}"

slurm_miso_install: >-
  {{ ['/usr/bin/slurm-miso', 'install', '--json']
     + slurm_miso_roles | map('regex_replace', '^', '--role=') | list
     + slurm_miso_install_options }}
slurm_miso_edit: "{{ slurm_miso_install + ['--fragments' if slurm_miso_fragments else '--edit-slurm'] }}"
slurm_miso_environment:
  SLURM_MISO_NODE: "{{ slurm_miso_node_name }}"
  PATH: "{{ [slurm_miso_slurm_bin, '/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin'] | select | join(':') }}"
slurm_miso_on_controller: "{{ hostvars[slurm_miso_controller] }}"
