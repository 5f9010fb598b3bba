galaxy_info:
  author: The slurm-miso developers
  description: Installs, upgrades and removes slurm-miso on a running Slurm cluster
  license: MIT
  min_ansible_version: "2.14"
