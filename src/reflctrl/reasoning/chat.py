"""How one model's conversations are written: its template, its tags and its tokens' texts."""

import datetime
import inspect
import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

from jinja2 import TemplateError

from ..errors import ReflctrlError, first_line
from .tags import Tags, find_tags

Conversation = str | Sequence[Mapping[str, Any]]

_PROBE = "reflctrl probe"
_CLOCK = re.compile(r"""strftime_now\((["'])(?P<format>.*?)\1\)""")


class ChatFormat:
    def __init__(self, tokenizer: Any, tags: Tags | None = None) -> None:
        self.tokenizer = tokenizer
        self.template = template = tokenizer.get_chat_template() if tokenizer.chat_template else ""
        asked, prompt = (self._render(_PROBE, ask) if template else "" for ask in (False, True))
        found = tags or find_tags(prompt, ()) or find_tags(template, tokenizer.get_added_vocab())
        if found is None:
            raise ReflctrlError(
                f"{tokenizer.name_or_path or 'this model'} does not seem to think: its chat "
                "template and vocabulary hold no known thinking tags. If it has tags of its own, "
                "name them with --tags OPEN CLOSE (in Python, tags=Tags(open, close))"
            )
        self.tags = found

        # The header announces the assistant's turn. Templates without a generation prompt
        # (Magistral) announce it by ending the user's.
        added = prompt[len(asked) :] if prompt.startswith(asked) else ""
        header, tag, rest = (added or prompt.rpartition(_PROBE)[2]).partition(found.open)
        self._header_tokens = self.encode(header.removesuffix(found.close))
        empty_block = rf"\s*(?:{re.escape(found.open)}\s*)?{re.escape(found.close)}\s*"
        self._written_by_template = re.compile(f"{empty_block}|{re.escape(tag + rest)}|")

    def encode(self, text: str) -> list[int]:
        # Templates write their own BOS; the tokenizer must not add a second.
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    def prompt(
        self,
        conversation: Conversation,
        think: bool = True,
        date: datetime.date | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The tokens that ask for the next turn. `date` replaces today's where templates use it.

        `variables` go to the template, `tools` among them.
        """
        for name in variables or ():
            if name in self._reserved or name.endswith("_token"):
                raise ReflctrlError(f"{name} cannot be set as a variable of the chat template")
        text = self._render(conversation, True, think, date, variables)
        closed = text.rstrip().endswith(self.tags.close)  # as a system message may ask for
        if not (think or closed) and text == self._render(
            conversation, True, True, date, variables
        ):
            # The template has no switch, so the turn starts with an empty block.
            opened = text.rstrip().endswith(self.tags.open)
            text += ("" if opened else self.tags.open + "\n") + "\n" + self.tags.close
            text += "".join(self.tags.before_answer) or "\n\n"
        return self.encode(text)

    @cached_property
    def _reserved(self) -> set[str]:
        """As options of the renderer, these could replace the template with the caller's code."""
        options = set(inspect.signature(self.tokenizer.apply_chat_template).parameters)
        return options - {"tools", "documents"} | {"messages", "enable_thinking"}

    @cached_property
    def texts(self) -> list[str]:
        """Each token's text in mid-sentence, where decoders keep its leading space."""
        anchor = self.encode("a")[-1:]
        skip = len(self.decode(anchor))
        pairs = [[*anchor, token] for token in range(len(self.tokenizer))]
        decoded = self.tokenizer.backend_tokenizer.decode_batch(pairs, skip_special_tokens=False)
        texts = [text[skip:] for text in decoded]
        if (padding := self.tokenizer.pad_token_id) is not None:
            texts[padding] = ""
        return texts

    def find_turn(self, tokens: Sequence[int]) -> tuple[int, int]:
        """Where the assistant's latest turn starts, and where the template's part of it ends."""
        pieces = [self.texts[token] if token < len(self.texts) else "" for token in tokens]
        text = "".join(pieces)
        spaced = "".join(self.texts[token] for token in self._header_tokens).lstrip()
        header = spaced.rstrip()
        opened, closed = text.rfind(self.tags.open), text.rfind(self.tags.close)
        if header and (found := text.rfind(header)) >= 0:
            start = found + len(header)
            spacing = spaced[len(header) :]
            start += len(spacing) if text.startswith(spacing, start) else 0
        else:  # a prompt made without the template: only an open block can be this turn's
            start = opened if opened > closed else len(text)
        written = self._written_by_template.match(text, start)
        assert written  # the pattern's last branch is empty
        offsets = list(accumulate(map(len, pieces), initial=0))
        first = bisect_left(offsets, start)
        first -= offsets[first] > start  # a token that straddles the start belongs to the turn
        return first, bisect_left(offsets, written.end())

    def _render(
        self,
        conversation: Conversation,
        ask: bool = True,
        think: bool = True,
        date: datetime.date | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        template = self.template
        if not template:
            raise ReflctrlError(f"{self.tokenizer.name_or_path} has no chat template")
        if date:  # templates take only plain data, so the clock cannot be passed in
            template = _CLOCK.sub(lambda call: repr(date.strftime(call["format"])), template)
        if isinstance(conversation, str):
            conversation = [{"role": "user", "content": conversation}]
        try:
            return self.tokenizer.apply_chat_template(
                list(conversation),
                tokenize=False,
                add_generation_prompt=ask,
                enable_thinking=think,
                chat_template=template,
                **(variables or {}),
            )
        except (TemplateError, ValueError, TypeError, RecursionError) as error:
            raise ReflctrlError(f"the chat template failed: {first_line(error)}") from error
