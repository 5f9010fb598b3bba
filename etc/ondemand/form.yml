# The form of an Open OnDemand app that runs a notebook on a MIG slice. See docs/operating.md.
---
cluster: "my_cluster"  # as in /etc/ood/config/clusters.d/my_cluster.yml

attributes:
  modules: "python"  # these two are read by the template of OSC's example Jupyter app
  extra_jupyter_args: ""
  gpu:
    widget: select
    label: "GPU"
    help: "A slice usually starts sooner than a whole GPU. Choose the smallest whose memory holds your model."
    value: "mig:1g.10gb"
    # Each value is given to --gres. These are the profiles of an H100 or an A100 of 80 GB.
    # Name profiles: a request such as mig:10gb may get more, and would keep it all day. A slice has no OpenGL.
    options:
      - ["10 GB slice", "mig:1g.10gb"]
      - ["20 GB slice", "mig:2g.20gb"]
      - ["40 GB slice", "mig:3g.40gb"]
      - ["Whole GPU", "gpu:1"]
      - ["No GPU", "none"]
  # Above about a seventh of a GPU's share of the node, cores and memory run out before the slices do.
  cores:
    widget: number_field
    label: "CPU cores"
    value: 2
    min: 1
    max: 8
  memory_gb:
    widget: number_field
    label: "Memory (GB)"
    value: 16
    min: 1
    max: 64
  bc_num_hours:
    value: 4
    max: 12

form:
  - modules
  - extra_jupyter_args
  - gpu
  - cores
  - memory_gb
  - bc_num_hours
