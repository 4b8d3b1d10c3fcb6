"""The result of `hp.tune`, and its JSON file format."""

import json
import os
import uuid
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from helion_pallas.config import Config

_FORMAT, _VERSION = "helion_pallas tuning", 1


@dataclass(frozen=True)
class Tuning:
    """The best config for one function on one sample of lengths.

    Attributes:
        target: The target that was tuned, such as `tpu:v6e` or `xla`.
        seconds: One call's time with `config`.
        default_seconds: One call's time with the search's initial config.
    """

    function: str
    target: str
    method: Literal["modelled", "measured"]
    config: Config
    seconds: float
    default_seconds: float

    def __post_init__(self) -> None:
        if self.method not in ("modelled", "measured"):
            raise ValueError(f"method must be 'modelled' or 'measured'; got {self.method!r}")
        for name in ("seconds", "default_seconds"):
            if type(value := getattr(self, name)) not in (int, float) or not value > 0:
                raise ValueError(f"{name} must be a positive number; got {value!r}")

    def __str__(self) -> str:
        return (
            f"{self.function} on {self.target}: {self.seconds * 1e6:,.1f} us ({self.method}), "
            f"from {self.default_seconds * 1e6:,.1f} us, with {self.config}"
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the tuning to `path` as JSON, atomically.

        Raises:
            FileExistsError: `path` exists and is not a tuning that this release can read.
        """
        file = Path(path).resolve()
        if file.exists() and file.stat().st_size:
            try:
                Tuning.load(path)
            except ValueError as error:
                raise FileExistsError(f"{error} It was left as it is.") from None
        fields = {"format": _FORMAT, "version": _VERSION, **asdict(self)}
        temporary_file = file.with_name(f"{file.name}.{uuid.uuid4().hex}.part")
        try:
            with temporary_file.open("x") as stream:
                print(json.dumps(fields, indent=2), file=stream, flush=True)
                os.fsync(stream.fileno())
            temporary_file.replace(file)
        finally:
            temporary_file.unlink(missing_ok=True)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Tuning:
        """Read the tuning at `path`. Raise `ValueError` if the file is not a valid tuning."""
        try:
            return _parse_tuning(json.loads(Path(path).read_bytes()))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path} cannot be read as a tuning: {error}.") from None


def _parse_tuning(fields: Any) -> Tuning:
    if not isinstance(fields, dict) or fields.pop("format", None) != _FORMAT:
        raise ValueError(f'it has no "format": "{_FORMAT}"')
    if (version := fields.pop("version", None)) != _VERSION:
        raise ValueError(f"its version is {version!r}, and this release reads {_VERSION}")
    if not isinstance(fields.get("config"), dict):
        raise ValueError('it has no "config" object')
    return Tuning(config=Config(**fields.pop("config")), **fields)
