import json
import random
from fnmatch import fnmatch

import pytest

DESK = '''
    import ciel

    @ciel.tool
    def whoami(ctx: ciel.Context):
        """Tell who is calling."""
        return [ctx.user, sorted(ctx.roles)]

    @ciel.tool(roles=["manager", "owner"], serial="money")
    def refund():
        return "refunded"

    @ciel.tool(available=lambda ctx: ctx.user == "ana")
    def diary():
        """Read the diary."""
        return "dear diary"
'''


@pytest.fixture
def desk(write):
    return "--tools", write("desk.py", DESK)


@pytest.mark.parametrize(
    ("caller", "names"),
    [
        ([], ["whoami"]),
        (["--role", "clerk", "--role", "owner"], ["whoami", "refund"]),
        (["--user", "ana"], ["whoami", "diary"]),
    ],
)
def test_the_listing_follows_the_user_and_roles(cli, desk, caller, names):
    assert [tool["name"] for tool in cli("tools", *desk, *caller, "--json").data] == names


def test_the_caller_reaches_the_tool_from_every_command(cli, desk, model):
    caller = *desk, "--user", "ana", "--role", "b", "--role", "a"
    script = model('tool_call("whoami"), "Done."')
    assert cli("call", "whoami", *caller, "--json").data["data"] == ["ana", ["a", "b"]]
    for result in cli("run", "Go", *caller, *script), cli("chat", *caller, *script, input="Go\n"):
        assert 'whoami: ["ana",["a","b"]]' in result.stderr.replace(", ", ",")


def test_show_gives_roles_availability_and_the_serial_group(cli, desk):
    def options(*words):
        shown = cli("show", *words, *desk, "--json").data["options"]
        return shown["roles"], shown["available"], shown["serial"]

    assert options("refund", "--role", "owner") == (["manager", "owner"], True, "money")
    assert options("diary", "--user", "ana") == (None, "depends", None)
    assert 'serial = "money"' in cli("show", "refund", *desk, "--role", "owner").stdout


def test_check_lints_tools_whatever_their_roles(cli, desk):
    shown = cli("check", *desk).stdout
    assert "config: 3 tools" in shown
    assert "tool refund: It has no description." in shown


@pytest.mark.parametrize(("roles", "offered"), [("", []), ("--role editor ", ["plain,file_write"])])
def test_completion_follows_the_roles(cli, write, roles, offered):
    write("ciel.toml", 'toolsets = ["file"]\nroles.editor = ["file_write"]')
    line = f"ciel call {roles}file_w"
    env = {"COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
    result = cli(prog_name="ciel", env={"_CIEL_COMPLETE": "bash_complete", **env})
    assert result.stdout.split() == offered


NAMES = ["crm_alpha", "crm_bravo", "pay_charlie", "pay_delta", "zip_echo"]
ROLES = ["clerk", "manager", "owner"]
GENERATED = """
    import ciel

    def make(name, roles, only_for):
        available = only_for and (lambda ctx: ctx.user == only_for)
        rules = {{"roles": roles, "available": available}}
        return ciel.tool(lambda: "ran", name=name, description="Handles records.", **rules)

    def discover():
        raise ciel.ToolError("The server cannot list " + " and ".join(RULES))

    RULES = {rules!r}
    desk = ciel.Toolset("desk", tools=[make(name, *rule) for name, rule in RULES.items()])
    down = ciel.Toolset("down", discover=discover) if {has_outage} else None
"""
# The model asks for each name less its last letter, to draw suggestions, and says what it saw.
CURIOUS = f"""
    [tool_call(name[:-1]) for name in {NAMES}] + [tool_call("nothing")],
    lambda request: heard(request) + " offered: " + " ".join(t.name for t in request.tools)
""".strip().replace("\n", " ")


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.slow
def test_a_hidden_tool_is_never_named(cli, write, model, seed):
    draw = random.Random(seed)

    def some(items, most):
        return draw.sample(items, draw.randint(0, most))

    def layer():
        patterns = [*NAMES, "crm_*", "*_delta"]
        return {"deny": some(NAMES, 1), "roles": {r: some(patterns, 1) for r in some(ROLES, 2)}}

    def as_toml(layer):
        roles = [f"roles.{role} = {json.dumps(names)}" for role, names in layer["roles"].items()]
        return "\n".join([f"deny = {json.dumps(layer['deny'])}", *roles, ""])

    rules = {n: (some(ROLES, 1) or None, draw.choice([None, None, "ana", "bo"])) for n in NAMES}
    common, tenants = layer(), {"acme": layer(), "globex": layer()}
    tenant, user, roles = draw.choice([*tenants]), draw.choice(["ana", "bo"]), set(some(ROLES, 3))
    has_outage = draw.random() < 0.4

    def is_visible(name):
        own_roles, only_for = rules[name]
        listed_under = set()
        for each in common, tenants[tenant]:
            if name in each["deny"]:
                return False
            for role, patterns in each["roles"].items():
                if any(fnmatch(name, pattern) for pattern in patterns):
                    listed_under.add(role)
        has_own_role = own_roles is None or roles & set(own_roles)
        has_listed_role = not listed_under or roles & listed_under
        return has_own_role and has_listed_role and only_for in (None, user)

    tables = [f"[tenants.{name}]\n{as_toml(each)}" for name, each in tenants.items()]
    write("ciel.toml", as_toml(common) + "".join(tables))
    source = write("desk.py", GENERATED.format(rules=rules, has_outage=has_outage))
    caller = ["--tools", source, "--tenant", tenant, "--user", user]
    caller += [word for role in roles for word in ("--role", role)]
    visible = [name for name in NAMES if is_visible(name)]
    hidden = [name for name in NAMES if name not in visible]
    unknown = 1 if has_outage else 2

    listing = cli("tools", *caller, "--json")
    assert [tool["name"] for tool in listing.data] == visible
    run = cli("run", "Go", *caller, *model(CURIOUS))
    assert run.stdout.partition("offered:")[2].split() == visible
    results = [listing, run, cli("tools", *caller), cli("tools", *caller, "--search", "records")]
    for name in hidden[:2]:
        for command in ["show"], ["call"], ["call", "--json"]:
            results.append(cli(*command, name[:-1], *caller, code=unknown))
            # Only the user's own word comes back, just as for a name that no tool has.
            asked = cli(*command, name, *caller, code=unknown)
            assert "There is no tool" in asked.output
            assert not [other for other in hidden if other != name and other in asked.output]
    for name in visible[:1]:
        results += [cli("show", name, *caller), cli("call", name, *caller)]
    for result in results:
        assert not [name for name in hidden if name in result.output], result.output
