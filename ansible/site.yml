# ansible-playbook -i INVENTORY site.yml. See inventory.yml for an example, and docs/install.md for the steps.
- name: Install, upgrade or remove slurm-miso
  hosts: slurm_controller:slurm_gpu_nodes:slurm_login_nodes:slurm_other_nodes
  become: true
  gather_facts: false
  roles:
    - slurm_miso
