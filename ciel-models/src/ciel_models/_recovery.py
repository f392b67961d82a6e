"""The attempts at one request: the first, and another after each refusal that has a remedy."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator

import attrs

from ciel.providers import ProviderError
from ciel.runtime import ChatRequest, ChatResponse
from ciel_models import _adjustments
from ciel_models._adjustments import NONE, Adjustments
from ciel_models._messages import Json
from ciel_models._remedies import Refusal, remedies, says_unknown, token_cap
from ciel_models._repair import Repaired, Rules, repair

MAX_ATTEMPTS = 8
MAX_MODELS = 256
# These concern the server alone, so what one conversation learns of them holds for the others.
_SERVER_FEATURES = frozenset(
    {"cache_control", "deferral", "include", "stream_options", "max_tokens", "stream", "system"}
    | {"output", "summary"}
)

_log = logging.getLogger("ciel")


class Recovery:
    """Holds the request to send next, as `sent` and `body`.

    `learned` belongs to the provider: it holds what each model refuses in every conversation.
    """

    def __init__(
        self,
        request: ChatRequest,
        rules: Rules,
        encode: Callable[[Repaired], Json],
        learned: dict[str, Adjustments],
    ) -> None:
        self._request, self._rules, self._encode, self._learned = request, rules, encode, learned
        self._model = request.model or ""
        self._known = start = _adjustments.remembered(request.messages, rules.api, self._model)
        if common := learned.get(self._model):
            start = attrs.evolve(
                start,
                without=start.without | common.without,
                max_tokens=start.max_tokens or common.max_tokens,
            )
        self._refusals: list[Refusal] = []
        self._attempts = 1
        self._remedies: Iterator[Adjustments] = iter(())
        self.sent = repair(request, rules, start)
        self.body = encode(self.sent)

    def adjust(self, error: ProviderError, said: str) -> bool:
        """Change the request after an error, and return whether it is worth sending again."""
        if self._attempts == MAX_ATTEMPTS:
            return False
        if not self._refusals or self._refusals[-1].said != said:
            self._refusals.append(Refusal(self.sent, self.body, error, said))
            # The last attempts are kept for remedies that cover all the media at once.
            one_by_one = self._attempts <= MAX_ATTEMPTS // 2
            messages = self._request.messages
            self._remedies = remedies(self._refusals[-1], messages, one_by_one=one_by_one)
        for adjustments in self._remedies:
            sent = repair(self._request, self._rules, adjustments)
            body = self._encode(sent)
            if body not in (self.body, self._refusals[-1].body):
                _log.info("%s refused a request, which is adjusted: %s", self._model, error)
                self.sent, self.body = sent, body
                self._attempts += 1
                return True
        return False

    def remember(self, reply: ChatResponse) -> ChatResponse:
        """Return the reply with a record of the adjustments that led to it."""
        used = self.sent.adjustments
        if used is self._known:
            return reply
        if self._refusals:
            self._learn(used)
        record = _adjustments.record(used, self._known, self._rules.api, self._model)
        message = attrs.evolve(reply.choice.message, extra={**reply.choice.message.extra, **record})
        return attrs.evolve(reply, choice=attrs.evolve(reply.choice, message=message))

    def _learn(self, used: Adjustments) -> None:
        common = self._learned.get(self._model, NONE)
        outcomes = [*(refusal.sent.adjustments for refusal in self._refusals[1:]), used]
        for refusal, remedy in zip(self._refusals, outcomes, strict=True):
            if says_unknown(refusal.said):
                dropped = (remedy.without - refusal.sent.adjustments.without) & _SERVER_FEATURES
                common = attrs.evolve(common, without=common.without | dropped)
            if remedy.max_tokens and remedy.max_tokens == token_cap(refusal.said):
                common = attrs.evolve(common, max_tokens=remedy.max_tokens)
        if common != NONE:
            if len(self._learned) >= MAX_MODELS:
                self._learned.clear()
            self._learned[self._model] = common
