"""The tags that model families put around their thinking."""

from collections.abc import Container
from dataclasses import dataclass

from ..errors import ReflctrlError


@dataclass(frozen=True)
class Tags:
    """`before_answer` is markup that some families write after the closing tag."""

    open: str
    close: str
    before_answer: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for tag in (self.open, self.close):
            if not 0 < len(tag) <= 64 or tag != tag.strip():
                raise ReflctrlError(
                    f"a thinking tag has 1 to 64 characters and no space at its ends, not {tag!r}"
                )


FAMILIES = (
    Tags("<think>", "</think>"),
    Tags("<seed:think>", "</seed:think>"),
    Tags("[THINK]", "[/THINK]"),
    Tags("<|channel>thought", "<channel|>"),
    Tags(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        before_answer=("<|start|>assistant", "<|channel|>final<|message|>"),
    ),
)


def find_tags(template: str, vocabulary: Container[str]) -> Tags | None:
    """The template is asked first, because a vocabulary may hold tags that the model never uses."""
    in_template = (tags for tags in FAMILIES if tags.open in template)
    in_vocabulary = (t for t in FAMILIES if t.open in vocabulary and t.close in vocabulary)
    return next(in_template, None) or next(in_vocabulary, None)
