"""What a model outside Ciel's own loop reads of a result."""

import ciel


def text_of(result: ciel.ToolResult) -> str:
    """The result's text. No stored run names a pending approval here, so the text does."""
    approval_id = result.metadata.get("approval_id")
    if result.error_kind == "approval_pending" and approval_id:
        return f"{result.text} Its approval id is {approval_id}."
    return result.text
