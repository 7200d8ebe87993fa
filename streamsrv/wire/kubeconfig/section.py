"""One entry of a kubeconfig."""

import base64
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from streamsrv.certs.contexts import CertificateError
from streamsrv.common.errors import ConfigError, describe


@dataclass(frozen=True)
class Section:
    """A cluster, user or context entry. Its relative paths start from the folder of `source`."""

    fields: dict[str, Any]
    source: Path

    def path(self, name: str) -> Path | None:
        """The file that the field `name` points to."""
        path = self.fields.get(name)
        return self.source.parent / path if path else None

    def pem(self, name: str) -> bytes | None:
        """The decoded field `NAME-data`, else the contents of the file that `NAME` points to."""
        if data := self.fields.get(f"{name}-data"):
            try:
                return base64.b64decode("".join(data.split()), validate=True)
            except ValueError:
                raise ValueError(f"{name}-data: it is not base64") from None
        path = self.path(name)
        return path.read_bytes() if path else None

    @contextmanager
    def naming_errors(self) -> Iterator[None]:
        """What is wrong with a field in the block becomes a `ConfigError` that names the file."""
        try:
            yield
        except (OSError, ValueError, CertificateError) as error:
            raise ConfigError(f"{self.source}: {describe(error)}") from None


def required(fields: dict[str, Any], name: str) -> str:
    if not fields.get(name):
        raise ValueError(f"{name!r} is missing")
    return str(fields[name])
