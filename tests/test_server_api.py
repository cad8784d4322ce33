"""Both APIs through OpenAI's own client, whose types are generated from the published spec."""

import json
from dataclasses import replace

import openai
import pytest
import tiny
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from serving import QUESTION, serving

from reflctrl.steering.direction import Probe

# The closing tag comes in two tokens, and the euro sign in three.
PIECES = ("So a", ".\n\n", "Wait, b", "\n</th", "ink>\n\n", "It is 5 ", "€", " EN", "D now", " \n")
THINKING, ANSWER = "So a.\n\nWait, b", "It is 5 € END now"
CALLS = ("Hm", "</think>", "Let me. <tool", '_call>\n{"name": "add", ', '"arguments": {"a": "é"}}')
CALLS += ("\n</tool_call>\n", '<tool_call>{"name": "two", "arguments": {}}</tool_call>')
TOOL = {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": TOOL}]
VERBOSE = tiny.OPENED.replace("m.content", "m.reasoning_content | default('') + m.content").replace(
    "{{ bos_token }}",
    "{{ bos_token }}{{ mood }}{% if tools %}{{ tools }}<args-json-object>{% endif %}",
)


def reciting(pieces, template=VERBOSE):
    direction = replace(tiny.tuned(), probe=Probe((0.0,) * 8, 0.0))
    return serving(tiny.reasoner(*tiny.reciter(pieces, template), steering=direction))


@pytest.fixture(scope="module")
def recital():
    with reciting(PIECES) as served:
        yield served


@pytest.fixture(scope="module")
def talk():
    with serving(tiny.reasoner(tiny.talker(), steering=tiny.tuned()), max_tokens=40) as served:
        yield served


def joined(chunks, index=0):
    choices = [choice for chunk in chunks for choice in chunk.choices if choice.index == index]
    names = "reasoning", "reasoning_content", "content"
    texts = ("".join(getattr(choice.delta, name, "") or "" for choice in choices) for name in names)
    assert [bool(choice.finish_reason) for choice in choices].index(True) == len(choices) - 1
    return *texts, choices[-1].finish_reason


def parts(choice):
    message = choice.message
    return message.reasoning, message.reasoning_content, message.content, choice.finish_reason


def prompt_of(served, call):
    """The text that the engine is given for a request."""
    engine, seen = served.reasoner.engine, []
    submit = engine.submit
    engine.submit = lambda request, deliver: seen.append(request) or submit(request, deliver)
    call()
    del engine.submit
    return served.reasoner.chat.decode(list(seen[0].prompt))


def events_of(text):
    lines = [
        line.removeprefix("data: ") for line in text.splitlines() if line.startswith("data: {")
    ]
    return list(map(json.loads, lines))


@pytest.mark.parametrize(
    ("fields", "thinking", "answer", "reason", "tokens"),
    [
        ({}, THINKING, ANSWER, "stop", 13),
        ({"max_completion_tokens": 3}, THINKING, "", "length", 3),
        ({"stop": ["Wait", "END"]}, THINKING, "It is 5 €", "stop", 11),
        ({"stop": "ENDING"}, THINKING, ANSWER, "stop", 13),
        ({"stop": "END", "max_tokens": 10}, THINKING, "It is 5 € EN", "length", 10),
    ],
)
def test_a_stream_joins_up_to_the_whole(recital, fields, thinking, answer, reason, tokens):
    whole = recital.chat(**fields)
    chunks = list(recital.chat(stream=True, stream_options={"include_usage": True}, **fields))
    assert parts(whole.choices[0]) == joined(chunks) == (thinking, thinking, answer, reason)
    assert whole.usage == chunks[-1].usage and whole.usage.completion_tokens == tokens
    details = whole.usage.completion_tokens_details
    assert (details.reasoning_tokens, details.reflection_steps) == (min(tokens, 5), 1)
    assert details.confidence == (0.5 if answer else None)


def test_everything_sent_has_the_published_shape(recital):
    with reciting(CALLS) as calling:
        for served, tools in ((recital, []), (calling, [TOOL])):
            chat = {
                "messages": QUESTION,
                "tools": [{"type": "function", "function": t} for t in tools],
            }
            response = {"input": "Why?", "tools": [{"type": "function"} | t for t in tools]}
            for path, body, whole, event in (
                ("/v1/chat/completions", chat, ChatCompletion, ChatCompletionChunk),
                ("/v1/responses", response, Response, ResponseStreamEvent),
            ):
                whole.model_validate_json(served.send(path, body)[1], strict=True)
                events = events_of(served.send(path, body | {"stream": True})[1])
                assert len(events) > 3
                TypeAdapter(list[event]).validate_python(events)
    assert [model.id for model in recital.client.models.list()] == ["tiny"]
    assert "low" in recital.client.models.retrieve("tiny").efforts


def test_the_responses_api(recital):
    whole = recital.client.responses.create(model="tiny", input="Why?")
    with recital.client.responses.stream(model="tiny", input="Why?") as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    for kind, text in (("reasoning_text", THINKING), ("output_text", ANSWER)):
        assert "".join(e.delta for e in events if e.type == f"response.{kind}.delta") == text
    for response in (whole, stream.get_final_response()):
        assert (response.output[0].content[0].text, response.output_text) == (THINKING, ANSWER)
        assert response.usage.output_tokens_details.reasoning_tokens == 5
    cut = recital.client.responses.create(model="tiny", input="Why?", max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [(item.type, item.status) for item in cut.output] == [("reasoning", "incomplete")]


def test_each_effort_thinks_more_than_the_last(talk):
    def thinking(**fields):
        return talk.chat(seed=0, **fields).usage.completion_tokens_details.reasoning_tokens

    amounts = [thinking(reasoning_effort=e) for e in ("none", "minimal", "low", "medium", "high")]
    assert amounts == sorted(set(amounts)) and amounts[0] == 0
    assert thinking(reasoning_effort="max") == thinking(reasoning_effort="xhigh")
    assert thinking(chat_template_kwargs={"enable_thinking": False}) == 0
    assert thinking(thinking_budget=7) in (8, 9)
    response = talk.client.responses.create(
        model="tiny", input=QUESTION, reasoning={"effort": "minimal"}, extra_body={"seed": 0}
    )
    assert response.usage.output_tokens_details.reasoning_tokens == amounts[1]


def test_choices_equal_the_librarys_responses(talk):
    fields = {"n": 3, "seed": 5, "temperature": 0.9, "reflection_strength": -30}
    own = talk.reasoner.generate([QUESTION] * 3, -30, seed=5, temperature=0.9, max_tokens=40)
    texts = [response.thinking for response in own]
    chunks = list(talk.chat(stream=True, **fields))
    assert [choice.message.reasoning for choice in talk.chat(**fields).choices] == texts
    assert [joined(chunks, index)[0] for index in range(3)] == texts
    assert (
        len({*texts, talk.chat(**fields | {"reflection_strength": 0}).choices[0].message.reasoning})
        == 4
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"top_p": 0.3},
        {"top_k": 1},
        {"min_p": 0.99},
        {"repetition_penalty": 2},
        {"presence_penalty": 2},
        {"frequency_penalty": 2},
    ],
)
def test_sampling_fields_act(talk, fields):
    assert parts(talk.chat(seed=1, **fields).choices[0]) != parts(talk.chat(seed=1).choices[0])


def test_history_reaches_the_template(recital):
    texts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [
        {"role": "developer", "content": "D"},
        {"role": "system", "content": texts},
        {"role": "user", "content": "U"},
        {"role": "assistant", "content": "A", "reasoning": "R", "annotations": [], "refusal": None},
        {"role": "assistant", "content": "B", "reasoning_content": "S"},
    ]
    prompt = prompt_of(recital, lambda: recital.chat(messages, chat_template_kwargs={"mood": "M"}))
    turns = "<|system|>\nD\n\na\nb", "<|user|>\nU", "<|assistant|>\nRA", "<|assistant|>\nSB"
    assert prompt == "<s>M" + "<|stop|>".join([*turns, "<|assistant|>\n<think>\n"])

    create = recital.client.responses.create
    history = [*QUESTION, *create(model="tiny", input="Why?").output, *QUESTION]
    prompt = prompt_of(recital, lambda: create(model="tiny", input=history, instructions="I"))
    assert prompt.startswith("<s><|system|>\nI") and f"<|assistant|>\n{THINKING}{ANSWER}<" in prompt


def test_tool_calls():
    with reciting(CALLS) as served:
        (choice,) = served.chat(tools=TOOLS).choices
        with served.client.chat.completions.stream(
            model="tiny", messages=QUESTION, tools=TOOLS
        ) as stream:
            (streamed,) = stream.get_final_completion().choices
        for each in (choice, streamed):
            calls = [(c.function.name, c.function.arguments) for c in each.message.tool_calls]
            assert calls == [("add", '{"a": "é"}'), ("two", "{}")]
            assert (each.message.content, each.finish_reason) == ("Let me.", "tool_calls")
        assert (
            len(served.chat(tools=TOOLS, parallel_tool_calls=False).choices[0].message.tool_calls)
            == 1
        )
        assert not served.chat(tools=TOOLS, tool_choice="none").choices[0].message.tool_calls

        result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "7"}
        by_chat = prompt_of(
            served, lambda: served.chat([*QUESTION, choice.message, result], tools=TOOLS)
        )
        assert "Adds." in by_chat and '{"name": "add", "arguments": {"a": "é"}}' in by_chat

        asked = {"model": "tiny", "tools": [{"type": "function"} | TOOL]}
        output = served.client.responses.create(input="Why?", **asked).output
        result = {"type": "function_call_output", "call_id": output[2].call_id, "output": "7"}
        history = [*QUESTION, *output, result]
        assert (
            prompt_of(served, lambda: served.client.responses.create(input=history, **asked))
            == by_chat
        )


@pytest.mark.parametrize("call", ['{"name": "add", oops}', '{"arguments": {}}', "[1]"])
def test_a_broken_call_stays_text(call):
    with reciting(("Hm", "</think>", "So <tool_call>", call, "</tool_call> and more")) as served:
        whole, chunks = served.chat(tools=TOOLS), list(served.chat(tools=TOOLS, stream=True))
    text = f"So <tool_call>{call}</tool_call> and more"
    assert parts(whole.choices[0]) == joined(chunks) == ("Hm", "Hm", text, "stop")


def test_a_tokenizers_own_format_of_calls_is_used():
    model, tokenizer = tiny.reciter(("Hm", "</think>", "[add]", '{"a": 1}', "[/]"))
    call = {
        "open_pattern": r"\[(?P<name>\w+)\]",
        "close": "[/]",
        "content": "json",
        "repeats": True,
    }
    call["transform"] = {"function": {"name": "{name}", "arguments": "{content}"}}
    tokenizer.response_template = {"start_anchor": "<|assistant|>", "fields": {"tool_calls": call}}
    with serving(tiny.reasoner(model, tokenizer)) as served:
        message = served.chat(tools=TOOLS).choices[0].message
    assert (message.content, message.tool_calls[0].function.arguments) == (None, '{"a": 1}')


def test_what_a_template_would_drop_is_refused():
    forgetful = tiny.OPENED.replace("in messages", "in messages if loop_ok(m)").replace(
        "loop_ok(m)", "m.role != 'system'"
    )
    call = {"id": "1", "function": {"name": "add", "arguments": "{}"}}
    with reciting(PIECES, forgetful) as served:
        for messages, fields, reason in (
            ([*QUESTION, {"role": "system", "content": "Late"}], {}, "only at the start"),
            ([*QUESTION, {"role": "assistant", "tool_calls": [call]}], {}, "has no tool calls"),
            (QUESTION, {"tools": TOOLS}, "format of this model's tool calls"),
        ):
            with pytest.raises(openai.BadRequestError, match=reason):
                served.chat(messages, **fields)
