"""Shortcuts for the core's tests."""

import ciel


def plugin(**answers):
    """A plugin that answers `ciel_NAME` with each value."""

    def hook(answer):
        return ciel.hookimpl(lambda self: answer)

    return type("Plugin", (), {f"ciel_{name}": hook(answer) for name, answer in answers.items()})()
