"""What `streamsrv install` has done to a host, for the next run and for `uninstall`."""

from pathlib import Path

import msgspec

from streamsrv.common.errors import ConfigError
from .paths import RECORD

FORMAT = 1


class Record(msgspec.Struct, frozen=True, kw_only=True):
    """The file `RECORD`. New fields need a default."""

    format: int = FORMAT
    flags: list[str]  # the operator's own, for `streamsrv serve`
    state_dir: str
    has_bypass: bool
    runtime_endpoint: str
    kubelet_unit: str
    kubelet_file: str  # the one file that points the kubelet at streamsrv
    owns_kubelet_folder: bool  # whether the folder of that file was made for it

    def encode(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"


def read_record(path: Path = RECORD) -> Record | None:
    try:
        record = msgspec.json.decode(path.read_bytes(), type=Record)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError as error:
        raise ConfigError(f"{path} is damaged: {error}") from None
    if record.format != FORMAT:
        raise ConfigError(f"{path} has format {record.format}; use the release that wrote it")
    return record
