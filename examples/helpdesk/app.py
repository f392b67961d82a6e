"""The helpdesk: a REST API with an assistant. Serve it with `uvicorn --factory app:create_app`."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, Literal

import accounts
import api
import tools
from database import Shop, connect, new_session
from fastapi import FastAPI
from pydantic import BaseModel

import ciel
import ciel_server
from ciel.providers import ChatProvider
from ciel.runtime import TokenRequest
from ciel_openapi import openapi_toolset


class Triage(BaseModel):
    team: Literal["billing", "shipping", "other"]
    urgent: bool


class Shops:
    """Tells Ciel each shop's settings, and each user's token for the REST API."""

    @ciel.hookimpl
    def ciel_tenant_source(self) -> Callable[[str], dict[str, Any] | None]:
        return self.settings_of

    @ciel.hookimpl
    def ciel_connection_source(self) -> Callable[[TokenRequest], str | None]:
        return self.token_of

    def settings_of(self, shop_id: str) -> dict[str, Any] | None:
        with new_session() as db:
            shop = db.get(Shop, shop_id)
        if shop is None:
            return None
        return {
            "instructions": shop.prompt,
            "model": {"api_key": shop.model_key},
            "limits": {"usd_per_month": shop.usd_per_month},
            "guard": {"known": [f"*@{shop.mail_domain}"]},
            "mcp": {"faq": {"url": shop.faq_url, "prefix": "faq_"}} if shop.faq_url else {},
        }

    def token_of(self, request: TokenRequest) -> str | None:
        if request.connection.name != "helpdesk":
            return None
        return accounts.token_for(request.context.tenant_id, request.context.user)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with app.state.assistant, app.state.triager, app.state.chat.lifespan():
        yield


def create_app(provider: ChatProvider | None = None) -> FastAPI:
    """Build the app. A test passes a scripted `provider` in place of the shops' models."""
    connect()
    app = FastAPI(title="Helpdesk", lifespan=lifespan)
    app.include_router(api.router)

    researcher = ciel.Agent(
        allowed_tools=["faq_*"],  # It borrows these, and the shop's model, from the assistant.
        instructions="Answer from the shop's FAQ.",
        options={"tool_choice": "required"},  # It must look the answer up first.
    )
    ask_faq = researcher.as_tool(name="ask_faq", description="Ask about the shop's policies.")
    app.state.assistant = assistant = ciel.Agent(
        provider=provider,
        tools=[tools.refund_order, tools.send_email, ask_faq],
        toolsets=[openapi_toolset("shop", app=app, tags=["assistant"], connection="helpdesk")],
        allowed_tools=[
            "get_order",
            "refund_order",
            "list_tickets",
            "send_email",
            "shipping_price",
            "ask_faq",
        ],
        open_deps=lambda caller: new_session(),  # Ciel closes it when the run ends or waits.
        context_tokens=12_000,
        config=Path(__file__).with_name("ciel.toml"),
        plugins=[Shops()],
    )
    app.state.triager = ciel.Agent(
        provider=provider,
        toolbox=assistant.toolbox,
        allowed_tools=[],
        instructions="Choose the team for the customer's message, and say whether it is urgent.",
        output=Triage,
    )
    app.state.chat = ciel_server.app(
        assistant, authenticate=accounts.authenticate, restore=accounts.with_current_roles
    )
    app.mount("/assistant", app.state.chat)
    return app
