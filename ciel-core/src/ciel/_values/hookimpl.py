"""The marker of a plugin's hooks."""

import pluggy

hookimpl = pluggy.HookimplMarker("ciel")
