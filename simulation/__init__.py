"""Reticent: a multi-agent simulator of privacy in recommender systems.

Names are imported when first used, because Mesa, cvxpy and numba take seconds to load.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
