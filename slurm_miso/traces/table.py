"""The earlier name of `slurm_miso.tables.rows`, kept for programs that import it."""

from slurm_miso.tables.rows import Row, read_rows, save_rows, write_rows

__all__ = ["Row", "read_rows", "save_rows", "write_rows"]
