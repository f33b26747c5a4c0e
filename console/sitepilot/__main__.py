"""`python -m sitepilot`."""

from sitepilot.cli.main import main

main(prog_name="sitepilot")
