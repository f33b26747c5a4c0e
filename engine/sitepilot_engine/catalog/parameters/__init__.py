"""Parameter sweeps and tables."""
