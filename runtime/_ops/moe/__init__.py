"""The mixture-of-experts layer, its routing and its stages."""

from . import dimensions, experts_gradient, fp8_gradient, route_gradient, stages_gradient  # noqa: F401 (they attach themselves)
