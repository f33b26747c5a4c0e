"""The HTML report and the CSV export of `sitepilot report`."""
