"""All access to NVIDIA's driver and to MPS goes through this package."""
