"""A run on disk: its directory, its lock and `run.db`. No other package contains SQL for `run.db`."""
