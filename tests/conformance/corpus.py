"""Every `Case` that the modules in `kernels/` define, by name."""

import importlib
import pkgutil

from tests.conformance import kernels
from tests.conformance.case import Case

CASES_BY_MODULE = {
    module.name: [
        x
        for x in vars(importlib.import_module(f"{kernels.__name__}.{module.name}")).values()
        if isinstance(x, Case)
    ]
    for module in pkgutil.iter_modules(kernels.__path__)
}
CASES = {x.name: x for cases in CASES_BY_MODULE.values() for x in cases}
assert len(CASES) == sum(map(len, CASES_BY_MODULE.values())), "two kernels share a name"
EXTRAS = {x.name for x in CASES_BY_MODULE["extras"]}
