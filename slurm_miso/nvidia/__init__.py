"""The one layer that knows NVIDIA's driver."""
