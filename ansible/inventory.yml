# An example. roles/slurm_miso/defaults/main.yml explains each variable.
all:
  vars:
    slurm_miso_package: /srv/packages/slurm-miso.deb
    slurm_miso_lease_uid: 64990
    slurm_miso_config:
      spool: /shared/slurm-miso
      # With only a spool, jobs are watched. These two keys give them slices.
      # pool: {"gpu[01-02]": [0, 1, 2, 3]}
      # route_partitions: [gpu]
  children:
    slurm_controller:
      hosts:
        head:
    slurm_gpu_nodes:
      hosts:
        gpu[01:04]:
    slurm_login_nodes:
      hosts:
        login:
    # These get no package. They get Slurm's edited files, and their slurmd is restarted.
    slurm_other_nodes:
      hosts:
        cpu[01:16]:
