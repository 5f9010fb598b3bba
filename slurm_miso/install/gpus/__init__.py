"""What an administrator's commands do on a GPU node: report its GPUs, and switch their MIG mode."""
