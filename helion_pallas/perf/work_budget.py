"""A deterministic limit on the work of one analysis, which bounds its time and its memory."""

# One unit is about one scalar statement in Python. The limit is about 15 s on an idle core.
SIMULATION_WORK_LIMIT = 400_000_000
_NUMPY_CALL_WORK = 300
_ELEMENTS_PER_UNIT = 16


class WorkLimitError(ValueError):
    """An analysis needs more work than its `WorkBudget` allows.

    Attributes:
        progress: If it occurs in a kernel's counted loops, the estimated fraction of that kernel's
            work that was done. Otherwise None.
    """

    progress: float | None = None

    def __str__(self) -> str:
        return (
            "the call has too many loop iterations and DMAs to simulate. Pass a part of the batch, "
            "such as fewer sequences, heads or indices, and scale the result."
        )


class WorkBudget:
    """The units of work that an analysis may still do. They do not depend on the machine's load."""

    __slots__ = ("remaining",)

    def __init__(self, limit: int | None = None) -> None:
        self.remaining = SIMULATION_WORK_LIMIT if limit is None else limit

    def consume_work(self, work: int) -> None:
        """Subtract `work` units, and raise `WorkLimitError` if that exceeds the limit."""
        self.remaining -= work
        if self.remaining < 0:
            raise WorkLimitError

    def consume_array_operation(self, element_count: int) -> None:
        """Consume the work of one NumPy operation on `element_count` elements."""
        self.consume_work(_NUMPY_CALL_WORK + element_count // _ELEMENTS_PER_UNIT)
