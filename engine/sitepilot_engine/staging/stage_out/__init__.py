"""Transfer of output files and logs from a site."""
