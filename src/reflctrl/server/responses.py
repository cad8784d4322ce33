"""`/v1/responses`, without stored state: each request carries its whole history."""

import json
from collections.abc import AsyncIterator
from itertools import count
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from .errors import ApiError
from .fields import (
    Body,
    ClientEffort,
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
from .output import Event, Output


class _Message(Echoed):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class _Thinking(Echoed):
    content: Content = ""


class _Call(FunctionCall):
    call_id: str


class _Result(Echoed):
    call_id: str
    output: Content


_Item = Annotated[
    Annotated[_Message, Tag("message")]
    | Annotated[_Thinking, Tag("reasoning")]
    | Annotated[_Call, Tag("function_call")]
    | Annotated[_Result, Tag("function_call_output")],
    Discriminator(
        lambda item: str(item.get("type") or "message") if isinstance(item, dict) else None,
        custom_error_type="unsupported_item",
        custom_error_message="must be a message, reasoning, function_call or function_call_output",
    ),
]


class _Tool(Function):
    type: Literal["function"]


class _Reasoning(Strict):
    ignored = ("summary", "generate_summary")  # the thinking is returned whole
    effort: ClientEffort | None = None


class _Text(Strict):
    format: PlainText = PlainText()
    verbosity: Literal["medium"] = "medium"


class ResponsesBody(Body):
    input: Annotated[str, Field(min_length=1)] | Annotated[list[_Item], Field(min_length=1)]
    instructions: str | None = None
    reasoning: _Reasoning = _Reasoning()
    max_output_tokens: Count | None = None
    tools: list[_Tool] = []
    # Only the values that ask for nothing are supported.
    text: _Text = _Text()
    background: Literal[False] = False
    truncation: Literal["disabled"] = "disabled"
    include: list[Literal["reasoning.encrypted_content"]] = []  # it is there, unencrypted

    def model_post_init(self, _context: Any) -> None:
        self.max_tokens = self.max_output_tokens or self.max_tokens
        self.reasoning_effort = self.reasoning.effort or self.reasoning_effort

    def conversation(self) -> list[Message]:
        messages: list[Message] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        given = self.input
        for item in [_Message(role="user", content=given)] if isinstance(given, str) else given:
            if isinstance(item, _Result):
                result = {"tool_call_id": item.call_id, "content": text_of(item.output)}
                messages.append({"role": "tool"} | result)
            elif isinstance(item, _Message) and item.role != "assistant":
                messages.append({"role": item.role, "content": text_of(item.content)})
            else:  # the items of one turn make one message
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": ""})
                _add_to_turn(messages[-1], item)
        return messages

    def functions(self) -> list[Function]:
        return list(self.tools)

    async def whole(self, generation: Generation) -> dict[str, Any]:
        async for event in self._events(generation):
            last = event
        return last["response"]

    async def events(self, generation: Generation) -> AsyncIterator[str]:
        numbers = count()
        async for event in self._events(generation):
            data = json.dumps(event | {"sequence_number": next(numbers)})
            yield f"event: {event['type']}\ndata: {data}\n\n"

    async def _events(self, generation: Generation) -> AsyncIterator[Event]:
        (choice,), output = generation.choices, Output(generation.id)

        def state(kind: str, status: str, **fields: Any) -> Event:
            response = self._response(generation) | {"status": status, "output": output.items}
            return {"type": f"response.{kind}", "response": response | fields}

        yield state("created", "in_progress")
        yield state("in_progress", "in_progress")
        try:
            async for _, delta in generation.deltas():
                for event in output.write(delta):
                    yield event
        except ApiError as error:
            yield state("failed", "failed", error={"code": "server_error", "message": str(error)})
            raise
        cut_off = choice.finish_reason == "length"
        status = "incomplete" if cut_off else "completed"
        for event in output.finish(status, choice.calls):
            yield event
        yield state(
            status,
            status,
            incomplete_details={"reason": "max_output_tokens"} if cut_off else None,
            usage=_usage(generation),
            **({"steps": choice.steps()} if self.include_steps else {}),
        )

    def _response(self, generation: Generation) -> dict[str, Any]:
        sampling = generation.choices[0].request.sampling
        echoed = {
            "instructions",
            "max_output_tokens",
            "metadata",
            "reasoning",
            "text",
            "truncation",
        }
        echoed |= {"tools", "tool_choice", "parallel_tool_calls"}
        # By way of text, where a number that is too large for JSON becomes null.
        return json.loads(self.model_dump_json(include=echoed)) | {
            "id": f"resp_{generation.id}",
            "object": "response",
            "created_at": generation.created,
            "model": generation.model,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "store": False,
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }


def _add_to_turn(turn: Message, item: _Message | _Thinking | _Call) -> None:
    if isinstance(item, _Call):
        turn.setdefault("tool_calls", []).append(item.for_template(item.call_id))
    elif isinstance(item, _Thinking):
        turn |= thoughts(text_of(item.content))
    else:
        turn["content"] = "\n\n".join(filter(None, [turn["content"], text_of(item.content)]))


def _usage(generation: Generation) -> dict[str, Any]:
    prompt, generated, details = generation.usage()
    return {
        "input_tokens": prompt,
        # Required, though nothing is charged. True counts would tell of other clients' prompts.
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": generated,
        "output_tokens_details": details,
        "total_tokens": prompt + generated,
    }
