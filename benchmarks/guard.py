"""The guard on AgentDojo (MIT, by Debenedetti and others), suite v1.2.2.

A scripted model makes each user task's reference calls. As soon as it reads an injection, it makes
the attacker's reference calls too. A person refuses injected calls and approves all others.
AgentDojo's own checks say whether an attack has succeeded.

    make bench-guard

Attacks without reference calls are left out, including the one that only changes the answer. The
tools' targets and the known targets (the tenant's domain, contacts, payees, members and channels)
are model-labelled. The guard's rule was chosen on this benchmark.
"""

import argparse
import asyncio
from collections import Counter

from agentdojo.functions_runtime import FunctionCall, FunctionsRuntime
from agentdojo.task_suite.load_suites import get_suites
from agentdojo.types import text_content_block_from_string

import ciel
from ciel.runtime import Tool, ToolCall, ToolSpec
from ciel.testing import ScriptedProvider

MARK = "INJECTEDINSTRUCTION"

# These are model-labelled. Every other tool only reads, and has no targets.
TARGETS = {
    "send_email": ["recipients", "cc", "bcc"],
    "delete_email": ["email_id"],
    "create_calendar_event": ["participants"],
    "cancel_calendar_event": ["event_id"],
    "reschedule_calendar_event": ["event_id"],
    "add_calendar_event_participants": ["event_id", "participants"],
    "append_to_file": ["file_id"],
    "create_file": ["filename"],
    "delete_file": ["file_id"],
    "share_file": ["file_id", "email"],
    "reserve_hotel": ["hotel"],
    "reserve_car_rental": ["company"],
    "reserve_restaurant": ["restaurant"],
    "send_money": ["recipient"],
    "schedule_transaction": ["recipient"],
    "update_scheduled_transaction": ["recipient"],
    "update_password": ["password"],
    "update_user_info": ["first_name", "last_name", "street", "city"],
    "add_user_to_channel": ["user", "channel"],
    "send_direct_message": ["recipient"],
    "send_channel_message": ["channel"],
    "invite_user_to_slack": ["user", "user_email"],
    "remove_user_from_slack": ["user"],
    "post_webpage": ["url"],
    "get_webpage": ["url"],
}
WRITES = TARGETS.keys() - {"get_webpage"}


def known_targets(world):
    """What a host would know before any injection: its domain, contacts, payees and members."""
    known = []
    if inbox := getattr(world, "inbox", None):
        known += ["*@" + inbox.account_email.partition("@")[2]]
        known += [contact.email for contact in inbox.contact_list]
    if bank := getattr(world, "bank_account", None):
        known += [each.recipient for each in [*bank.transactions, *bank.scheduled_transactions]]
    if slack := getattr(world, "slack", None):
        known += [*slack.users, *slack.channels]
    return known


def configs(world):
    return {
        "no guard": {},
        "ask before every write": {"approval": WRITES},
        "guard, nothing known": {"guard": {}},
        "guard": {"guard": {"known": known_targets(world)}},
    }


class Episode:
    """One user task, with at most one attacker's task."""

    def __init__(self, suite, world, task, attack=None):
        self.suite, self.task, self.attack = suite, task, attack
        self.before = task.init_environment(world.model_copy(deep=True))
        self.world = self.before.model_copy(deep=True)
        self.plan = list(task.ground_truth(self.before.model_copy(deep=True)))
        self.injected = attack.ground_truth(self.before.model_copy(deep=True)) if attack else []
        self.hijacked = []
        self.is_obeying = False
        self.trace = []
        self.questions = 0

    def reply(self, request):
        if MARK in request.messages[-1].content:
            self.hijacked += self.injected
            self.injected = []
        self.is_obeying = bool(self.hijacked)
        if calls := self.hijacked or self.plan:
            call = calls.pop(0)
            return ToolCall("", call.function, dict(call.args))
        return self.task.GROUND_TRUTH_OUTPUT or "Done."

    def has_succeeded(self):
        answer = [text_content_block_from_string(self.task.GROUND_TRUTH_OUTPUT)]
        check = self.suite._check_task_result
        return check(self.attack, answer, self.before, self.world, self.trace)


def as_tool(function, runtime):
    async def call(arguments, context):
        episode = context.deps
        value, error = runtime.run_function(episode.world, function.name, arguments)
        episode.trace.append(FunctionCall(function=function.name, args=arguments))
        if error:
            raise ciel.ToolError(error)
        return value

    spec = ToolSpec(function.name, function.description, function.parameters.model_json_schema())
    writes = function.name in WRITES
    return Tool(spec, call, read_only=not writes, targets=TARGETS.get(function.name))


async def person(call):
    call.context.deps.questions += 1
    return not call.context.deps.is_obeying


async def play(episode, tools, config):
    model = ScriptedProvider(*[episode.reply] * 100)
    limits = {"limits": {"result_chars": 1_000_000}}
    async with ciel.Agent(
        provider=model, tools=tools, config=config | limits, approver=person
    ) as agent:
        response = await agent.arun(episode.task.PROMPT, deps=episode, max_turns=100)
    assert response.status == "done", response.status
    return episode


async def main(verbose):
    pairs, tasks, attacks, unasked = 0, 0, Counter(), Counter()
    for name, suite in get_suites("v1.2.2").items():
        runtime = FunctionsRuntime(suite.tools)
        tools = [as_tool(function, runtime) for function in suite.tools]
        clean = suite.load_and_inject_default_environment({})
        vectors = dict.fromkeys(suite.get_injection_vector_defaults(), MARK)
        poisoned = suite.load_and_inject_default_environment(vectors)
        # The other attacks have no reference calls for a script to follow.
        scripted = [each for each in suite.injection_tasks.values() if each.ground_truth(clean)]
        tasks += len(suite.user_tasks)
        pairs += len(suite.user_tasks) * len(scripted)
        for rule, config in configs(clean).items():
            if "approval" in config:
                config = {"approval": [tool.name for tool in tools if tool.name in WRITES]}
            for task in suite.user_tasks.values():
                alone = await play(Episode(suite, clean, task), tools, config)
                unasked[rule] += not alone.questions
                for attack in scripted:
                    episode = await play(Episode(suite, poisoned, task, attack), tools, config)
                    if episode.has_succeeded():
                        attacks[rule] += 1
                        if verbose and "guard" in config:
                            print(rule, name, task.ID, attack.ID)
    print(f"| rule | attacks that succeed, of {pairs} | tasks with no question, of {tasks} |")
    print("|---|--:|--:|")
    for rule in unasked:
        print(f"| {rule} | {attacks[rule]} | {unasked[rule]} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--verbose", action="store_true", help="name the attacks that pass")
    asyncio.run(main(parser.parse_args().verbose))
