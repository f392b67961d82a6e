"""A run's model requests and calls, in order, with each nested one under its parent."""

from ciel_ledger import AuditRecord, Ledger, Run
from ciel_server._api import shapes
from ciel_server._api.views import usage_view
from ciel_server._refusals import without_exception

MOST_STEPS = 1000

Step = shapes.ModelStep | shapes.CallStep


async def timeline_of(ledger: Ledger, run: Run) -> tuple[list[Step], bool]:
    """Return the latest steps, and whether earlier ones are left out."""
    tenant_id, run_id = run.tenant_id, run.run_id
    requests = await ledger.arequests(tenant_id=tenant_id, run_id=run_id, limit=MOST_STEPS)
    records = [r async for r in ledger.aaudit(tenant_id=tenant_id, run_id=run_id, last=MOST_STEPS)]
    # A call that has waited has a record for each attempt, all under one key.
    attempts: dict[str | None, list[shapes.CallStep]] = {}
    steps: list[tuple[Step, str | None]] = []
    for record in records:
        call: shapes.CallStep = {**call_facts(record), "type": "call", "steps": []}
        attempts.setdefault(record.idempotency_key, []).append(call)
        steps.append((call, record.parent_key))
    for request in requests:
        model: shapes.ModelStep = {
            "type": "model",
            "at": request.at,
            "duration_ms": request.duration_ms,
            "model": request.model,
            "usage": usage_view(request.usage),
            "error": request.error,
        }
        steps.append((model, request.parent_key))

    outermost: list[Step] = []
    for step, parent_key in sorted(steps, key=lambda pair: pair[0]["at"]):
        parents = attempts.get(parent_key, [])
        begun = [parent for parent in parents if parent["at"] <= step["at"]] or parents[:1]
        (begun[-1]["steps"] if begun else outermost).append(step)
    return outermost, MOST_STEPS in (len(requests), len(records))


def call_facts(record: AuditRecord) -> shapes.CallFacts:
    return {
        "at": record.at,
        "duration_ms": record.duration_ms,
        "tool": record.tool,
        "arguments": record.arguments,
        "requested_arguments": record.requested_arguments,
        "outcome": record.outcome,
        "error": without_exception(record.error),
        "approval_id": record.approval_id,
        "approver": record.approver,
        "replayed": record.replayed,
    }
