"""The in-process SSH client, built on paramiko."""
