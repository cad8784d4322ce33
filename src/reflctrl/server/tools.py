"""Finding tool calls in an answer, with transformers' response parser."""

import json
import secrets
from typing import Any, NamedTuple

from ..reasoning.chat import ChatFormat
from .errors import ApiError

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
# For tokenizers that describe no format, but whose chat template asks for JSON between these tags.
_JSON_SIGN = "<args-json-object>"
_JSON_CALLS = {
    "start_anchor": "\0",
    "fields": {
        "content": {"content": "text"},
        "tool_calls": {
            "open": _OPEN,
            "close": _CLOSE,
            "repeats": True,
            "content": "json",
            "transform": {"function": "{content}"},
        },
    },
}


class Call(NamedTuple):
    id: str
    name: str
    arguments: str  # JSON


def in_history(chat: ChatFormat, message: dict[str, Any]) -> dict[str, Any]:
    """A template that asks for calls but cannot write them gets earlier ones as text."""
    if "tool_calls" in chat.template or not message.get("tool_calls"):
        return message
    if _JSON_SIGN not in chat.template:
        raise ApiError(400, "this model's chat template has no tool calls", "messages")
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in message["tool_calls"])
    texts = [message["content"], *(f"{_OPEN}\n{call}\n{_CLOSE}" for call in calls)]
    return message | {"content": "\n".join(filter(None, texts))}


class CallFinder:
    """Is fed the answer as it grows. `before` is the text that is sure to be no part of a call."""

    def __init__(self, chat: ChatFormat, tools: list[dict[str, Any]]) -> None:
        own = getattr(chat.tokenizer, "response_template", None)
        if not own and _JSON_SIGN not in chat.template:
            raise ApiError(400, "the format of this model's tool calls is not known", "tools")
        self._parser = chat.tokenizer.get_response_parser(
            own or _JSON_CALLS, prefix="", tools=tools
        )
        self.before = self._after = ""
        self._calls: list[Call] = []
        self._fed, self._calling, self._broken = 0, False, False

    def read(self, answer: str, final: bool) -> None:
        text, self._fed = answer[self._fed :], len(answer)
        try:
            if not self._broken:
                self._take(self._parser.feed(text) + (self._parser.finalize()[1] if final else []))
        except (ValueError, KeyError, TypeError):
            self._broken = True

    def result(self, answer: str) -> tuple[str, list[Call]]:
        """The text and the calls. What does not parse is left as text, so that none is lost."""
        if self._broken or not self._calls:
            return answer, []
        return self.before + self._after, self._calls

    def _take(self, events: list[dict[str, Any]]) -> None:
        for event in events:
            self._calling |= event["field"] == "tool_calls"
            if (event["field"], event["type"]) == ("content", "region_chunk"):
                if self._calling:
                    self._after += event["text"]
                else:
                    self.before += event["text"]
            elif (event["field"], event["type"]) == ("tool_calls", "region_close"):
                found = event["value"]
                self._calls += map(_call, found if isinstance(found, list) else [found])


def _call(found: dict[str, Any]) -> Call:
    name, arguments = found["function"]["name"], found["function"].get("arguments", {})
    if not isinstance(name, str):
        raise TypeError("a tool's name is a string")
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return Call(f"call_{secrets.token_hex(12)}", name, text)
