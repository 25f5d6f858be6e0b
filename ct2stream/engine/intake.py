"""From a caller's prompt to a request, off the caller's thread."""

import logging
import queue
import threading
from collections.abc import Callable
from typing import Any

from ct2stream.draft.corpus import NgramCorpus
from ct2stream.draft.drafter import Drafter, Record
from ct2stream.engine.channel import Channel
from ct2stream.engine.request import Request
from ct2stream.errors import PromptError
from ct2stream.facts import Facts
from ct2stream.options import Settings
from ct2stream.text.decoder import TextDecoder
from ct2stream.text.prompts import Chat, Prompts
from ct2stream.text.vocabulary import Vocabulary


class Lane:
    """A thread that runs functions in turn. Unlike an executor's, it does not hold up exit."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self.post = self._jobs.put  # safe even in a finalizer
        self._working = self._stopping = False
        self._thread = threading.Thread(target=self._loop, name=name, daemon=True)
        self._thread.start()

    @property
    def busy(self) -> bool:
        return self._working or not self._jobs.empty()

    def _loop(self) -> None:
        while (job := self._jobs.get()) is not None and not self._stopping:
            self._working = True
            try:
                job()
            except Exception:
                logging.getLogger("ct2stream").exception("A background job failed")
            self._working = False
            del job

    def stop(self) -> None:
        self._stopping = True
        self.post(None)
        self._thread.join()


class Intake:
    def __init__(self, tokenizer: Any, facts: Facts, corpus: NgramCorpus | None) -> None:
        self.vocabulary = Vocabulary(tokenizer, facts.end_ids)
        self.prompts = Prompts(
            tokenizer, self.vocabulary, facts.tokens, facts.context_length, facts.encoder_decoder
        )
        self.vocabulary.special |= self.prompts.language_ids
        self.corpus = corpus
        self._facts = facts
        self._record = Record()

    def check(self, settings: Settings) -> None:
        """Refuse the options that this model cannot honour."""
        for name in ("target_prefix", "source_lang", "target_lang"):
            value = getattr(settings, name)
            if value is not None and not self._facts.encoder_decoder:
                raise ValueError(f"{name} is for encoder-decoder models, and this is not one.")
            if value is not None and name != "target_prefix":
                self.prompts.check_language(name, value)

    def prepare(self, channel: Channel, prompt: Any, bulk: bool = False) -> Request | None:
        """Open the channel and return its request, or end the channel with the reason why not."""
        try:
            return None if channel.done else self._prepare(channel, prompt, bulk)
        except PromptError as error:
            channel.fail(error)
        except Exception as error:
            failure = PromptError(f"The prompt could not be tokenized: {error!r}")
            failure.__cause__ = error
            channel.fail(failure)
        return None

    def _prepare(self, channel: Channel, prompt: Any, bulk: bool) -> Request:
        settings, facts = channel.settings, self._facts
        # The default reply must not push out the whole history of a model with a short context.
        reserved = settings.max_tokens
        if reserved >= facts.context_length:
            reserved = facts.context_length // 2
        ids = self.prompts.encode(prompt, reserved, settings.source_lang, settings.target_lang)
        request = Request(channel, ids, bulk=bulk)
        if facts.encoder_decoder:
            language = self.prompts.target_language(settings.target_lang)
            request.hidden = language or list(facts.forced_start)
            request.target_prefix = self.prompts.fragment(settings.target_prefix or "")
            room = facts.context_length - len(request.hidden) - 1
            if len(request.target_prefix) > min(room, settings.max_tokens):
                raise PromptError(
                    f"target_prefix takes {len(request.target_prefix)} tokens, more than the "
                    f"{min(room, settings.max_tokens)} of the reply. Shorten it, or allow more."
                )
        else:
            room = facts.context_length - len(ids)
            request.drafter = self._drafter(settings, ids)
        decoder = TextDecoder(
            self.vocabulary,
            prompt_ids=() if facts.encoder_decoder or isinstance(prompt, Chat) else ids,
            stop=settings.stop,
            boundary=settings.boundary,
            skip_special_tokens=settings.skip_special_tokens,
        )
        end_ids = facts.end_ids | settings.stop_token_ids
        channel.accept(decoder, len(ids), min(settings.max_tokens, room), end_ids)
        return request

    def _drafter(self, settings: Settings, ids: list[int]) -> Drafter | None:
        if not settings.sampling.greedy or settings.sampling.penalized:
            return None
        # No reply can follow a prediction past the end of the context.
        text = (settings.prediction or "")[: 16 * self._facts.context_length]
        prediction = self.prompts.fragment(text) if text else []
        if not prediction and self.corpus is None:
            return None
        usable = self.corpus is not None and len(ids) < self._facts.longest_check
        return Drafter(self._record, prediction, ids if usable else [], self.corpus)
