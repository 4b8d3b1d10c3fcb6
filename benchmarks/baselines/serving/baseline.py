"""The base class of the serving baselines."""

from benchmarks.baselines.baseline import Baseline, Setting
from helion_pallas.chips import Chip

_SMALL_BLOCK_SETTING = {"pages": 4, "batch": 1, "buffers": 2}


class ServingBaseline(Baseline):
    """A kernel that reads a paged cache."""

    def get_initial_settings(self, case: str, chip: Chip) -> list[Setting]:
        """Return the default, and a setting with small blocks, which need less padding."""
        default = frozendict(self.get_default_setting(case, chip))
        small_blocks = {name: x for name, x in _SMALL_BLOCK_SETTING.items() if name in default}
        return [default, default | small_blocks]
