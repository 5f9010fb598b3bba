"""DeepBoot (Chen et al., TPDS 2023): elastic training borrows the GPUs that inference is not using."""
