"""What both APIs' requests have in common, and how it becomes the engine's requests."""

from dataclasses import fields, replace
from itertools import takewhile
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, model_validator
from pydantic_core import from_json

from ..engine.protocol import Sampling
from ..options import Effort
from ..reasoner import Reasoner
from ..steering.control import Control
from . import tools
from .choice import Choice
from .errors import ApiError
from .settings import Settings

Message = dict[str, Any]  # as chat templates take it
ClientEffort = Literal[Effort, "max"]
Count = Annotated[int, Field(ge=1, le=2**31)]
Stop = Annotated[str, Field(min_length=1, max_length=256)]


class Strict(BaseModel):
    """An unknown field might change the result, so it is refused. A null counts as absent."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    ignored: ClassVar[tuple[str, ...]] = ()  # known to change nothing

    @model_validator(mode="before")
    @classmethod
    def _drop_idle_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {
            k: value for k, value in given.items() if value is not None and k not in cls.ignored
        }


class Echoed(Strict):
    """A part of the history. Clients send these back with all that any server put in them."""

    model_config = ConfigDict(extra="ignore")


class TextPart(Echoed):
    type: Literal["text", "input_text", "output_text", "reasoning_text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


Content = str | list[TextPart]


def text_of(content: Content) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


def thoughts(text: str) -> Message:
    """Under each name that templates look for."""
    return dict.fromkeys(("reasoning_content", "reasoning", "thinking"), text) if text else {}


class Function(Strict):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: Literal[False] = False  # nothing holds the arguments to the schema

    def for_template(self) -> dict[str, Any]:
        described = self.model_dump(
            include={"name", "description", "parameters"}, exclude_none=True
        )
        return {"type": "function", "function": described}


class FunctionCall(Echoed):
    name: str
    arguments: str

    def for_template(self, call_id: str) -> dict[str, Any]:
        try:
            arguments = from_json(self.arguments or "{}")  # templates want the object
        except ValueError as error:
            raise ApiError(400, f"the arguments of the call {call_id[:64]} are not JSON") from error
        function = {"name": self.name, "arguments": arguments}
        return {"id": call_id, "type": "function", "function": function}


class PlainText(Strict):
    type: Literal["text"] = "text"


class StreamOptions(Strict):
    ignored = ("include_obfuscation",)
    include_usage: bool = False


class Body(Strict):
    """Each API adds its own fields, and says where the conversation and the effort are."""

    ignored = (
        *("user", "safety_identifier", "store", "service_tier"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    )

    model: str | None = None
    metadata: dict[str, str] = {}
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    reasoning_effort: ClientEffort | None = None
    reflection_strength: float | None = None
    thinking_budget: int | None = Field(
        None, ge=0, validation_alias=AliasChoices("thinking_budget", "thinking_token_budget")
    )
    max_tokens: Count | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = Field(None, ge=-1, le=2**31)
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=8)] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    top_logprobs: Literal[0] = 0
    chat_template_kwargs: dict[str, Any] = {}
    include_steps: bool = False

    @property
    def count(self) -> int:
        return 1

    def conversation(self) -> list[Message]:
        raise NotImplementedError

    def functions(self) -> list[Function]:
        raise NotImplementedError

    def choices(self, reasoner: Reasoner, settings: Settings) -> list[Choice]:
        chat, variables = reasoner.chat, dict(self.chat_template_kwargs)
        control = self._control(reasoner, settings, variables.pop("enable_thinking", None))
        offered = [f.for_template() for f in self.functions()] * (self.tool_choice == "auto")
        messages = [tools.in_history(chat, each) for each in _one_system(self.conversation())]
        requests = reasoner.requests(
            [messages] * self.count,
            control=control,
            max_tokens=self.max_tokens or settings.max_tokens,
            seed=self.seed,
            temperature=settings.temperature,
            variables=variables | ({"tools": offered} if offered else {}),
        )
        later = [each["content"].strip() for each in messages[1:] if each["role"] == "system"]
        if later and not all(map(chat.decode(list(requests[0].prompt)).__contains__, later)):
            raise ApiError(400, "this model takes system messages only at the start", "messages")

        given = self.model_dump(
            include={field.name for field in fields(Sampling)}, exclude_none=True
        )
        given |= {"top_k": 0} if self.top_k == -1 else {}  # the usual way to write "no limit"
        return [
            Choice(
                reasoner,
                replace(request, sampling=replace(request.sampling, **given)),
                [self.stop] if isinstance(self.stop, str) else self.stop,
                tools.CallFinder(chat, offered) if offered else None,
                None if self.parallel_tool_calls else 1,
            )
            for request in requests
        ]

    def _control(self, reasoner: Reasoner, settings: Settings, think: object) -> Control:
        effort = "xhigh" if self.reasoning_effort == "max" else self.reasoning_effort
        if think is not None and not isinstance(think, bool):
            raise ApiError(400, "enable_thinking must be true or false", "chat_template_kwargs")
        if effort is not None or self.reflection_strength is not None:
            control = reasoner.control_for(effort, self.reflection_strength)
            if think not in (None, control.think):
                raise ApiError(400, "enable_thinking contradicts the effort or the strength")
        else:
            control = reasoner.control_for(settings.effort, settings.strength)
            if think not in (None, control.think):
                control = Control(think=bool(think))
        if (
            self.include_steps
            and not control.gated
            and reasoner.direction
            and reasoner.direction.gate
        ):
            control = replace(control, exit_above=1)  # which reads the gate, and never exits
        return control.overridden(budget=self.thinking_budget)


def _one_system(messages: list[Message]) -> list[Message]:
    """Templates know no developer, and most read only the first message as the system's."""
    messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
    leading = [m["content"] for m in takewhile(lambda m: m["role"] == "system", messages)]
    first = [{"role": "system", "content": "\n\n".join(leading)}] if leading else []
    return first + messages[len(leading) :]
