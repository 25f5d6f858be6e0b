"""Tokenizes each continuation as it would be tokenized when joined to its prompt."""

from dataclasses import replace
from typing import Any, NamedTuple

from ct2stream.chat.messages import check_messages
from ct2stream.errors import PromptError
from ct2stream.prompts.prompts import Chat, Plain, Prompts, common_length, continues
from ct2stream.text.vocabulary import Vocabulary

# How much of a prompt's end is tokenized again. A continuation cannot merge with more than this.
_TAIL_TOKENS, _TAIL_CHARACTERS = 32, 512
_PLACEHOLDER = "a"  # a dummy answer, which reveals what the template puts before an answer


class Continued(NamedTuple):
    """The input of `score` or `classify`. Each continuation is a text or a list of token ids."""

    prompt: Chat | Plain
    continuations: list[Any]
    are_labels: bool


class Tokenized(NamedTuple):
    prompt: list[int]
    continuations: list[list[int]]
    leads: list[int]  # see `Scorer`
    dropped_messages: int = 0
    dropped_tokens: int = 0


class Continuations:
    """Tokenizes for a decoder-only model. `start_id` stands in for an empty prompt."""

    def __init__(self, prompts: Prompts, vocabulary: Vocabulary, start_id: int) -> None:
        self._prompts, self._vocabulary, self._start_id = prompts, vocabulary, start_id
        self._control = {text: i for i, text in vocabulary.added.items() if i in vocabulary.special}

    def tokenize(self, asked: Continued) -> Tokenized:
        prompt, placeholder = asked.prompt, ""
        if asked.are_labels and isinstance(prompt, Chat) and not continues(prompt):
            prompt, placeholder = _answered(prompt), _PLACEHOLDER
        alone = [own_ids(self._prompts, item) for item in asked.continuations]
        if isinstance(prompt, Plain) and prompt.prompt in ("", []):
            ids, dropped = list(self._prompts.encoder.before), [0, 0]
        else:
            # A text can take a token or two more after its prompt than alone.
            spare = 2 if any(isinstance(item, str) for item in asked.continuations) else 0
            longest = spare + max(map(len, alone), default=0)
            ids, *dropped = self._prompts.prepare(prompt, longest, whole=True)

        joined = []  # for each continuation: how many prompt tokens stay, and the tokens after them
        tail = self._tail(prompt, ids, is_cut=any(dropped))
        old, stem = self._prompts.encoder.encode(tail), tail.removesuffix(placeholder)
        for item, own in zip(asked.continuations, alone, strict=True):
            merged, following = 0, own
            if isinstance(item, str):
                found = self._join(ids, old, stem + item)
                merged, following = found or (len(placeholder), own)
                if isinstance(prompt, Chat) and not self._vocabulary.special.isdisjoint(following):
                    literal = self._prompts.encoder.encode_parts([item], self._control)
                    merged, following = len(placeholder), literal
            joined.append((len(ids) - merged, self._prompts.ids(following)))
        shared = min((kept for kept, _ in joined), default=len(ids))
        return Tokenized(
            ids[:shared] or [self._start_id],
            [ids[shared:kept] + following for kept, following in joined],
            [kept - shared for kept, _ in joined],
            *dropped,
        )

    def _tail(self, prompt: Chat | Plain, ids: list[int], is_cut: bool) -> str:
        """Return the text at the prompt's end, with any space that the tokenizer would strip."""
        match prompt:
            case Plain(str(text), truncate) if not (is_cut and truncate == "end"):
                return text[-_TAIL_CHARACTERS:]
        before = self._prompts.encoder.before
        own = ids[len(before) :] if ids[: len(before)] == before else ids
        return self._vocabulary.decode(own[-_TAIL_TOKENS:])

    def _join(self, ids: list[int], old: list[int], longer: str) -> tuple[int, list[int]] | None:
        """Return how many of the last `ids` merge with a continuation, and what replaces them.

        `old` is the tokenized end of the prompt, and `longer` is the text of that end plus the
        continuation. Return None if `ids` were tokenized differently, or if all of them would
        change, which would leave nothing to predict the first token from.
        """
        new = self._prompts.encoder.encode(longer)
        same = common_length(old, new)
        merged = len(old) - same
        if merged and (merged >= len(ids) or old[same:] != ids[-merged:]):
            return None
        return merged, new[same:]


def own_ids(prompts: Prompts, continuation: Any) -> list[int]:
    """Tokenize a continuation by itself, without its prompt."""
    is_text = isinstance(continuation, str)
    return prompts.fragment(continuation) if is_text else prompts.ids(continuation)


def check_distinct(labels: list[str], tokenized: list[list[int]]) -> None:
    first: dict[tuple[int, ...], str] = {}
    for label, ids in zip(labels, tokenized, strict=True):
        if (other := first.setdefault(tuple(ids), label)) != label:
            raise PromptError(
                f"The labels {other!r:.80} and {label!r:.80} are the same tokens to this model, "
                "so it cannot tell them apart. Reword one."
            )


def _answered(chat: Chat) -> Chat:
    """Add a dummy answer, since a template may put a space or empty reasoning before one."""
    answer = {"role": "assistant", "content": _PLACEHOLDER}
    return replace(
        chat,
        messages=[*check_messages(chat.messages), answer],
        template_args={
            **chat.template_args,
            "continue_final_message": True,
            "add_generation_prompt": False,
        },
    )
