"""What the hooks run on a compute node, as root. It must import quickly: no job starts while an epilog runs."""
