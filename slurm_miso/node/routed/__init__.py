"""What a node does for a job that asked for one whole GPU. Only a process of the job's owner reads the job's files."""
