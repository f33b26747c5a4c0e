"""The adapter for the nodes of the Slurm or PBS job that the engine runs in."""
