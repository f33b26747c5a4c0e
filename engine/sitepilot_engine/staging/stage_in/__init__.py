"""Transfer of input files to a site."""
