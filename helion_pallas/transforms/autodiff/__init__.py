"""Reverse-mode automatic differentiation of a traced program, before it is scheduled."""

from helion_pallas.transforms.autodiff.analysis import TargetOptions
from helion_pallas.transforms.autodiff.program import Differentiation

__all__ = ["Differentiation", "TargetOptions"]
