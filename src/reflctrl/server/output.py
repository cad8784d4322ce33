"""The Responses API's output items, and the events that build them."""

from collections.abc import Iterator
from typing import Any

from .choice import Delta
from .tools import Call

Event = dict[str, Any]  # it refers to items that change, so it must be sent before the next

# For each kind of text: its item's prefix and fields, its part's fields, and its events' fields.
_TEXTS: dict[str, tuple[str, dict[str, Any], dict[str, Any], dict[str, Any]]] = {
    "reasoning_text": ("rs", {"type": "reasoning", "summary": []}, {}, {}),
    "output_text": (
        "msg",
        {"type": "message", "role": "assistant"},
        {"annotations": [], "logprobs": []},
        {"logprobs": []},
    ),
}


class Output:
    def __init__(self, identifier: str) -> None:
        self.items: list[dict[str, Any]] = []
        self._identifier = identifier
        self._part: dict[str, Any] | None = None  # the text that is being written

    def write(self, delta: Delta) -> Iterator[Event]:
        for kind, text in zip(_TEXTS, delta, strict=True):
            if text:
                if not self._part or self._part["type"] != kind:
                    yield from self._close_text("completed")
                    yield from self._open_text(kind)
                assert self._part
                self._part["text"] += text
                yield self._of_part(f"{kind}.delta", delta=text, **_TEXTS[kind][3])

    def finish(self, status: str, calls: list[Call]) -> Iterator[Event]:
        yield from self._close_text(status)
        for call in calls:
            fields = {"type": "function_call", "call_id": call.id, "name": call.name}
            yield self._open("fc", fields | {"arguments": ""})
            self.items[-1]["arguments"] = call.arguments
            yield self._of_item("function_call_arguments.delta", delta=call.arguments)
            yield self._of_item(
                "function_call_arguments.done", name=call.name, arguments=call.arguments
            )
            yield self._close("completed")

    def _open_text(self, kind: str) -> Iterator[Event]:
        prefix, item, part, _ = _TEXTS[kind]
        yield self._open(prefix, item | {"content": []})
        self._part = {"type": kind, "text": ""} | part
        self.items[-1]["content"].append(self._part)
        yield self._of_part("content_part.added", part=self._part)

    def _close_text(self, status: str) -> Iterator[Event]:
        if part := self._part:
            kind, self._part = part["type"], None
            yield self._of_part(f"{kind}.done", text=part["text"], **_TEXTS[kind][3])
            yield self._of_part("content_part.done", part=part)
            yield self._close(status)

    def _open(self, prefix: str, fields: dict[str, Any]) -> Event:
        identifier = f"{prefix}_{self._identifier}{len(self.items)}"
        self.items.append({"id": identifier, "status": "in_progress"} | fields)
        return self._event("output_item.added", item=self.items[-1])

    def _close(self, status: str) -> Event:
        self.items[-1]["status"] = status
        return self._event("output_item.done", item=self.items[-1])

    def _of_part(self, kind: str, **fields: Any) -> Event:
        return self._of_item(kind, content_index=0, **fields)

    def _of_item(self, kind: str, **fields: Any) -> Event:
        return self._event(kind, item_id=self.items[-1]["id"], **fields)

    def _event(self, kind: str, **fields: Any) -> Event:
        return {"type": f"response.{kind}", "output_index": len(self.items) - 1, **fields}
