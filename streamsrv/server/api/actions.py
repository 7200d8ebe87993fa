"""What a user may or may not do, in RBAC's terms."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Action:
    """What a SubjectAccessReview asks about: a resource, or else a bare `path`."""

    verb: str
    resource: str = ""
    subresources: tuple[str, ...] = ("",)  # permission for any one of them is enough
    namespace: str = ""
    name: str = ""
    path: str = ""
    group: str = ""  # the resource's API group
