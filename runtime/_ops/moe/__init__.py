"""The mixture-of-experts layer, its routing and its stages."""

from . import experts_gradient, route_gradient, stages_gradient  # noqa: F401 (they attach the gradients)
