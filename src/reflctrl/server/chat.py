"""`/v1/chat/completions`"""

import json
from collections.abc import AsyncIterator
from typing import Any, Literal

from pydantic import AliasChoices, Field

from .choice import Choice
from .errors import ApiError
from .fields import (
    Body,
    Content,
    Count,
    Echoed,
    Function,
    FunctionCall,
    Message,
    PlainText,
    Strict,
    text_of,
    thoughts,
)
from .generation import Generation
from .settings import MAX_CHOICES


class _ToolCall(Echoed):
    id: str
    function: FunctionCall


class _Message(Echoed):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = Field("", validation_alias=AliasChoices("content", "refusal"))
    reasoning: str = Field("", validation_alias=AliasChoices("reasoning", "reasoning_content"))
    name: str | None = None
    tool_calls: list[_ToolCall] = []
    tool_call_id: str | None = None
    audio: None = None
    function_call: None = None

    def for_template(self) -> Message:
        message = self.model_dump(include={"role", "name", "tool_call_id"}, exclude_none=True)
        if self.tool_calls:
            message["tool_calls"] = [
                call.function.for_template(call.id) for call in self.tool_calls
            ]
        return message | {"content": text_of(self.content)} | thoughts(self.reasoning)


class _Tool(Strict):
    type: Literal["function"]
    function: Function


class ChatBody(Body):
    messages: list[_Message] = Field(min_length=1)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_completion_tokens: Count | None = None
    tools: list[_Tool] = []
    # Only the values that ask for nothing are supported.
    logprobs: Literal[False] = False
    logit_bias: dict[str, float] = Field({}, max_length=0)
    response_format: PlainText = PlainText()
    modalities: list[Literal["text"]] = ["text"]
    verbosity: Literal["medium"] = "medium"

    def model_post_init(self, _context: Any) -> None:
        self.max_tokens = self.max_completion_tokens or self.max_tokens

    @property
    def count(self) -> int:
        return self.n

    def conversation(self) -> list[Message]:
        return [message.for_template() for message in self.messages]

    def functions(self) -> list[Function]:
        return [tool.function for tool in self.tools]

    async def whole(self, generation: Generation) -> dict[str, Any]:
        async for _ in generation.deltas():
            pass
        choices = []
        for index, choice in enumerate(generation.choices):
            content = None if choice.calls and not choice.answer else choice.answer
            message = {"role": "assistant", "content": content, "refusal": None}
            message |= _reasoning(choice.thinking or None) | _calls(choice, numbered=False)
            choices.append({"index": index, "message": message} | self._state(choice, ""))
        return _head(generation, "chat.completion") | {
            "choices": choices,
            "usage": _usage(generation),
        }

    async def events(self, generation: Generation) -> AsyncIterator[str]:
        head = _head(generation, "chat.completion.chunk")
        if self.stream_options.include_usage:
            head["usage"] = None

        def chunk(index: int, delta: dict[str, Any], thinking: str = "") -> str:
            choice = {"index": index, "delta": delta} | self._state(
                generation.choices[index], thinking
            )
            return _event(head | {"choices": [choice]})

        for index in range(self.n):
            yield chunk(index, {"role": "assistant", "content": ""})
        try:
            async for index, (thinking, answer) in generation.deltas():
                choice = generation.choices[index]
                delta = _reasoning(thinking) if thinking else {}
                delta |= ({"content": answer} if answer else {}) | _calls(choice, numbered=True)
                if delta or choice.finish_reason:
                    yield chunk(index, delta, thinking)
        except ApiError as error:
            yield _event(error.body)
            raise
        if self.stream_options.include_usage:
            yield _event(head | {"choices": [], "usage": _usage(generation)})
        yield "data: [DONE]\n\n"

    def _state(self, choice: Choice, new_thinking: str) -> dict[str, Any]:
        state: dict[str, Any] = {"logprobs": None, "finish_reason": choice.finish_reason}
        if choice.finish_reason:
            response = choice.transcript.response()
            state |= {"reflection_steps": response.reflection_steps}
            state |= {"confidence": response.confidence}
        # A step's marks are whole once the next has begun.
        if self.include_steps and (choice.finish_reason or "\n" in new_thinking):
            state["steps"] = choice.steps()
        return state


def _head(generation: Generation, kind: str) -> dict[str, Any]:
    identity = {"id": f"chatcmpl-{generation.id}", "object": kind}
    return identity | {"created": generation.created, "model": generation.model}


def _reasoning(text: str | None) -> dict[str, Any]:
    """Clients differ in which of the two they read."""
    return {"reasoning": text, "reasoning_content": text}


def _calls(choice: Choice, numbered: bool) -> dict[str, Any]:
    calls = [
        {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
        | ({"index": index} if numbered else {})
        for index, (id_, name, arguments) in enumerate(choice.calls)
    ]
    return {"tool_calls": calls} if calls else {}


def _usage(generation: Generation) -> dict[str, Any]:
    prompt, generated, details = generation.usage()
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "completion_tokens_details": details,
    }


def _event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"
