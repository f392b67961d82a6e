"""A toolset whose tools are the operations of an API. Nothing is read before its first use."""

import functools
import importlib
import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict, Unpack

import ciel
from ciel.runtime import ThreadPool, ToolList, read_table
from ciel_http import HttpSettings
from ciel_openapi._config import (
    NetworkConfig,
    OperatorApi,
    OwnApi,
    SuppliedValues,
    is_url,
    settings_model,
)

_importer = ThreadPool(1, name="ciel-openapi-import")


class ApiOptions(TypedDict, total=False):
    spec: str | os.PathLike[str] | Mapping[str, Any]
    base_url: str
    connection: str
    headers: Mapping[str, str]
    fixed: Mapping[str, Any]
    secrets: Sequence[str]
    tags: Sequence[str]
    tools: Sequence[str]
    exclude: Sequence[str]
    prefix: str
    approve_writes: bool
    timeout: float
    proxy: str
    description: str


def openapi_toolset(name: str, *, app: Any = None, **keys: Unpack[ApiOptions]) -> ciel.Toolset:
    """Return the operations of an API as a toolset. The keys are those of `[openapi.NAME]`.

    The description is read on first use. If it is broken, or an operation in it is,
    `Toolbox.faults` says why.

    `spec` and `base_url` are required, unless `app` is given. That is an ASGI app of your own,
    which gets the calls in this process, through its middleware and its authentication. A FastAPI
    app supplies its own description, so add its routes first. Any other app needs a `spec`.

    A tool is named after its `operationId`, or else its method and path. If two arguments share a
    name, the later one is renamed, as in `body_id`. A text field with `format: password`, or whose
    name ends in `password` or `passphrase`, is masked in the inbox and the audit trail. The writes
    of one reply run in order.
    """

    def error(problem: str, *where: str) -> Exception:
        return ciel.DefinitionError(": ".join([f"The API {name!r}", *where, problem]))

    if app is not None:
        if not callable(app):
            raise error(f"give an ASGI app, not {app!r:.100}.", "app")
        if "proxy" in keys or is_url(keys.get("spec")):
            raise error("it is called in this process. Give no proxy, and no URL as spec.", "app")
        if "spec" not in keys:
            if not (describe := getattr(app, "openapi", None)):
                raise error("it has no method openapi(), so give its description as spec=.", "app")
            keys["spec"] = describe()
        keys.setdefault("base_url", "https://localhost")  # An app may redirect plain HTTP away.
    api = read_table(OperatorApi, keys, error)
    if problem := missing_file(api, Path.cwd()):
        raise error(problem, "spec")
    return operator_toolset(name, api, Path.cwd(), NetworkConfig(), app)


def missing_file(api: OperatorApi, folder: Path) -> str | None:
    if isinstance(api.spec, Mapping) or is_url(api.spec):
        return None
    path = folder / os.path.expanduser(api.spec)
    return None if os.path.isfile(path) else f"there is no file {str(path)[:300]!r}."


def operator_toolset(
    name: str,
    api: OperatorApi,
    folder: Path,
    network: NetworkConfig,
    app: Callable[..., Any] | None = None,
) -> ciel.Toolset:
    # The operator wrote these URLs, so they may be private. Where they redirect to may not.
    own = HttpSettings(allow_private=True, proxy=api.proxy)
    elsewhere = HttpSettings(allow_private=network.allow_private, proxy=api.proxy or network.proxy)

    async def open_session(settings: SuppliedValues, context: ciel.Context) -> AsyncIterator[Any]:
        from ciel_openapi._calling.exchange import open_client

        async with open_client(own, elsewhere, app) as client:
            yield api.access(context.tenant_id, settings), client

    @functools.cache
    def source(module: Any) -> Any:
        session = ciel.Resource(open_session)
        return module.OperatorSource(toolset, session, api, folder, (own, elsewhere))

    async def discover(settings: SuppliedValues, context: ciel.Context) -> ToolList:
        access = api.access(context.tenant_id, settings)
        found: ToolList = await source(await _sources()).list_tools(access)
        return found

    description = api.description or f"The operations of the API {name}."
    toolset = ciel.Toolset(
        name, description=description, settings=settings_model(api), discover=discover
    )
    return toolset


def tenant_toolset(name: str, network: NetworkConfig) -> ciel.Toolset:
    """Return the toolset of every tenant that has `openapi.NAME`. That table is its settings."""
    rules = network.rules()

    async def open_session(settings: OwnApi, context: ciel.Context) -> AsyncIterator[Any]:
        from ciel_openapi._calling.exchange import open_client

        async with open_client(rules, rules) as client:
            yield settings.access(context.tenant_id, settings), client

    @functools.cache
    def source(module: Any) -> Any:
        return module.TenantSource(toolset, ciel.Resource(open_session), (rules, rules))

    async def discover(settings: OwnApi, context: ciel.Context) -> ToolList:
        access = settings.access(context.tenant_id, settings)
        found: ToolList = await source(await _sources()).list_tools(
            settings, access, context.tenant_id
        )
        return found

    description = f"The operations of the API {name}."
    toolset = ciel.Toolset(name, description=description, settings=OwnApi, discover=discover)
    return toolset


async def _sources() -> Any:
    """Importing the HTTP client takes a while, and other tenants' calls share this loop."""
    return await _importer.run(importlib.import_module, "ciel_openapi._sources")
