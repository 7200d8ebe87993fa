"""The types of a kubeconfig's fields. As in kubectl, any may be null, and unknown ones are fine."""

from typing import Any

import msgspec

from streamsrv.common.errors import ConfigError

_Text = str | None


class _Fields(msgspec.Struct, rename="kebab"):
    """The base of the records below, whose keys have hyphens."""


class _Named(_Fields):
    """An entry of a plugin's `env`."""

    name: str
    value: _Text = None


class _Extension(_Fields):
    """An entry of a cluster's `extensions`."""

    name: str


class _ClusterFields(_Fields):
    """A `cluster`."""

    server: _Text = None
    tls_server_name: _Text = None
    insecure_skip_tls_verify: bool | None = None
    certificate_authority: _Text = None
    certificate_authority_data: _Text = None
    proxy_url: _Text = None
    extensions: list[_Extension] | None = None


class _Plugin(_Fields):
    """A user's `exec`."""

    command: _Text = None
    args: list[str] | None = None
    env: list[_Named] | None = None


class _AuthProvider(_Fields):
    """A user's `auth-provider`."""

    config: dict[str, _Text] | None = None


class _UserFields(_Fields):
    """A `user`."""

    client_certificate: _Text = None
    client_certificate_data: _Text = None
    client_key: _Text = None
    client_key_data: _Text = None
    token_file: _Text = msgspec.field(default=None, name="tokenFile")
    as_: _Text = msgspec.field(default=None, name="as")
    as_uid: _Text = None
    as_groups: list[str] | None = None
    as_user_extra: dict[str, list[str] | None] | None = None
    auth_provider: _AuthProvider | None = None
    exec: _Plugin | None = None


class _SectionFields(_Fields):
    """An entry of `clusters`, `users` or `contexts`."""

    cluster: _ClusterFields | None = None
    user: _UserFields | None = None
    context: dict[str, Any] | None = None


class _Config(_Fields):
    """The whole file."""

    clusters: list[_SectionFields | None] | None = None
    users: list[_SectionFields | None] | None = None
    contexts: list[_SectionFields | None] | None = None


def check_types(config: object) -> None:
    """Raises `ConfigError`, which names the field and never quotes its value."""
    try:
        msgspec.convert(config, _Config)
    except msgspec.ValidationError as error:
        why, _, field = str(error).partition(" - at `$.")
        raise ConfigError(f"{field.rstrip('`')}: {why}" if field else why) from None
