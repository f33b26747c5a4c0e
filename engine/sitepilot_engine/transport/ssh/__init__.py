"""SSH transports: OpenSSH processes and the in-process client."""
