"""The session, clients and threads that perform I/O for one site."""

import logging

logging.getLogger(__name__).addHandler(logging.NullHandler())  # otherwise warnings would go to stderr
