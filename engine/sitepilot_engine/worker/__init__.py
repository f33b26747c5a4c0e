"""The POSIX sh worker that runs in every job, and the engine's side of its protocol."""
