"""A byte stream to a local or remote POSIX sh, and the framed protocol that runs scripts over it."""

import logging

logging.getLogger(__name__).addHandler(logging.NullHandler())  # otherwise warnings would go to stderr
