"""Puts slurm-miso's settings and Lua into the site's Slurm files, and takes them out again."""
