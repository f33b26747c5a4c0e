from tests.support.catalogs import project

__all__ = ["project"]
