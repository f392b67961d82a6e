"""Every endpoint but the console's pages."""

import functools
from typing import Any

from ciel_server._api import (
    account,
    approvals,
    connections,
    events,
    openapi,
    reports,
    runs,
    sessions,
    shapes,
)
from ciel_server._api.shapes import Page
from ciel_server._chat import ag_ui, ai_sdk
from ciel_server._chat.protocol import ChatQuery
from ciel_server._http.endpoints import EVENT_STREAM, Endpoint, Exchange
from ciel_server._http.protection import base_of

_get = functools.partial(Endpoint, "GET")
_post = functools.partial(Endpoint, "POST")
_chat = functools.partial(_post, returns=EVENT_STREAM, query=ChatQuery, takes_messages=True)


async def read_openapi(exchange: Exchange) -> dict[str, Any]:
    """Describe this API."""
    return _description() | {"servers": [{"url": base_of(exchange.request) or "/"}]}


@functools.cache
def _description() -> dict[str, Any]:
    return openapi.describe(ENDPOINTS)


# fmt: off
ENDPOINTS = [
    _chat("/ag-ui", ag_ui.run_ag_ui, body=ag_ui.AgUiRequest),
    _chat("/ai-sdk", ai_sdk.run_ai_sdk, body=ai_sdk.AiSdkRequest),
    _get("/ai-sdk/{session_id}/stream", ai_sdk.replay_ai_sdk,
         query=ChatQuery, returns=EVENT_STREAM),
    _get("/ai-sdk/{session_id}/messages", ai_sdk.read_ai_sdk_messages,
         query=ChatQuery, returns=list[dict[str, Any]]),

    _get("/api/sessions", sessions.list_sessions,
         query=sessions.SessionsQuery, returns=Page[shapes.Session]),
    _get("/api/sessions/{session_id}", sessions.read_session,
         query=sessions.TurnsQuery, returns=Page[shapes.Turn]),
    _post("/api/sessions/{session_id}/messages", sessions.send_message,
          body=sessions.NewMessage, returns=shapes.Turn, status=202, takes_messages=True),
    _get("/api/events", events.follow, query=events.EventsQuery, returns=EVENT_STREAM),

    _get("/api/approvals", approvals.list_approvals,
         query=approvals.ApprovalsQuery, returns=Page[shapes.Approval]),
    _get("/api/approvals/{approval_id}", approvals.read_approval, returns=shapes.ApprovalDetail),
    _post("/api/approvals/{approval_id}/approve", approvals.approve,
          body=approvals.Approve, returns=shapes.Approval),
    _post("/api/approvals/{approval_id}/deny", approvals.deny,
          body=approvals.Deny, returns=shapes.Approval),
    _post("/api/approvals/{approval_id}/complete", approvals.complete,
          body=approvals.Complete, returns=shapes.Approval),

    _get("/api/runs", runs.list_runs, query=runs.RunsQuery, returns=Page[shapes.Run]),
    _get("/api/runs/{run_id}", runs.read_run, returns=shapes.RunDetail),
    _post("/api/runs/{run_id}/cancel", runs.cancel_run, body=account.Nothing, status=204),
    _post("/api/runs/{run_id}/resume", runs.resume_run,
          body=account.Nothing, returns=shapes.Turn, status=202),
    _get("/api/runs/{run_id}/attachments/{number}", runs.read_attachment,
         query=runs.AttachmentQuery, returns="*/*"),

    _get("/api/connections", connections.list_connections, returns=Page[shapes.Connection]),
    _post("/api/connections/{name}/disconnect", connections.disconnect,
          body=account.Nothing, status=204),

    _get("/api/audit", reports.list_audit,
         query=reports.AuditQuery, returns=Page[shapes.AuditRecord]),
    _get("/api/usage", reports.read_usage, query=reports.UsageQuery, returns=shapes.UsageReport),
    _get("/api/tools", account.list_tools, returns=shapes.Tools),
    _get("/api/me", account.me, returns=shapes.Me),
    _get("/api/openapi.json", read_openapi, returns=dict[str, Any]),

    _get("/health", account.health, returns=shapes.Health, is_open=True),
    _get("/sign-in", account.sign_in_by_link, query=account.TokenInLink, status=303, is_open=True),
    _post("/api/sign-in", account.sign_in, body=account.Token, status=204, is_open=True),
    _post("/api/sign-out", account.sign_out, body=account.Nothing, status=204, is_open=True),
]
# fmt: on
