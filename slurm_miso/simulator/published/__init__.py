"""Published schedulers of whole GPUs, on one event loop."""
