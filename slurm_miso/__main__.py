from slurm_miso.cli import main

main()
