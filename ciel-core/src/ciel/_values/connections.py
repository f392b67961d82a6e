"""A user's account at another service, as tools and token sources see it."""

import attrs

from ciel._values.context import Context
from ciel._values.errors import DefinitionError
from ciel._values.markers import public


@public("ciel")
@attrs.frozen
class Connection:
    """Marks a parameter as the user's access token: `Annotated[str, Connection("gitea")]`.

    The token is fresh and masked. If the user has none, the call waits for a sign-in.

    Args:
        name: As in `[connections.NAME]`, or as a token source knows it.
        resource: The URL of an MCP server that says itself where its users sign in.
    """

    name: str = attrs.field()
    resource: str | None = attrs.field(default=None, kw_only=True, repr=False)

    @name.validator
    def _check_name(self, _: object, name: object) -> None:
        if not isinstance(name, str) or not name.strip():
            raise DefinitionError(f'Name a connection with text, such as "gitea", not {name!r}.')


@public("ciel.runtime")
@attrs.frozen
class TokenRequest:
    """What a token source is asked. `context` has the tenant and the user.

    Attributes:
        rejected: The token that the service has just refused, if it has.
        challenge: The `WWW-Authenticate` header of that refusal.
    """

    connection: Connection
    context: Context
    rejected: str | None = attrs.field(default=None, kw_only=True, repr=False)
    challenge: str | None = attrs.field(default=None, kw_only=True, repr=False)
