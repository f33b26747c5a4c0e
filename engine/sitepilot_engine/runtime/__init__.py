"""The engine: a loop that feeds events to the core, commits its changes and sends its commands to the sites."""

import logging

logging.getLogger(__name__).addHandler(logging.NullHandler())  # otherwise warnings would go to stderr
