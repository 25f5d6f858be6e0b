"""An engine that checks and decodes requests as usual, but takes their tokens from a script."""

import math
import threading
import time
from collections.abc import Iterable
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from ct2stream.backend.opening import Engines
from ct2stream.batched.runner import BatchedRunner
from ct2stream.config import ModelConfig
from ct2stream.constraints.matcher import GrammarMatcher
from ct2stream.core.bounds import Bounds
from ct2stream.core.engine import Engine
from ct2stream.core.input_processor import InputProcessor
from ct2stream.core.request import Request
from ct2stream.errors import Error, GenerationError
from ct2stream.scoring.continuations import Continued
from ct2stream.scoring.scorer import ScoredToken
from ct2stream.testing.script import ScriptLine
from ct2stream.testing.tokenizer import WordTokenizer
from ct2stream.text.vocabulary import Vocabulary

# A stand-in for a Generator. The runner reads these attributes, and never calls it.
_IDLE = SimpleNamespace(num_generators=1, num_active_batches=0)


class Cue(NamedTuple):
    prompt: Any
    line: ScriptLine


class _Inputs(InputProcessor):
    """Keeps each request's grammar apart, so that it checks the script but forces no tokens."""

    last_matcher: GrammarMatcher | None = None

    def _matcher(self, *arguments: Any) -> None:
        self.last_matcher = super()._matcher(*arguments)


class ScriptedEngine(Engine):
    _takes_memory = False

    def __init__(self, texts: Iterable[str], delay: float, context_length: int) -> None:
        tokenizer = WordTokenizer(texts)
        tokens = tokenizer.convert_ids_to_tokens(
            range(tokenizer.backend_tokenizer.get_vocab_size())
        )
        ends = frozenset([tokenizer.eos_token_id])
        config = ModelConfig(tokens, context_length, ends, "decoder", caches_prefixes=False)
        self._inputs, self._delay = _Inputs(tokenizer, config, None, None), delay
        super().__init__(
            BatchedRunner(Engines([_IDLE]), config, Bounds()), self._inputs, "with a script"
        )

    def enqueue(self, requests: list[tuple[Request, Any]], *_: Any, **__: Any) -> None:
        for request, cue in requests:
            self._compiler.post(partial(self._prepare, request, *cue))

    def _prepare(self, request: Request, prompt: Any, line: ScriptLine) -> None:
        if line.error is not None and not line.text:
            request.fail(line.error)
        elif self._inputs.prepare(request, prompt, compiles=True) is None:
            return
        elif isinstance(prompt, Continued):
            self._score(request, prompt, line)
        else:
            speak = partial(self._speak, request, line, self._inputs.last_matcher)
            if self._delay:
                threading.Thread(target=speak, name="ct2stream-script", daemon=True).start()
            else:
                speak()

    def _score(self, request: Request, asked: Continued, line: ScriptLine) -> None:
        """Give probability 1 to the scripted reply, and for `score`, to any prefix of it."""
        scorer, decode = request.scorer, self.inputs.vocabulary.decode
        assert scorer is not None
        for index, given in enumerate(asked.continuations):
            text = given if isinstance(given, str) else decode(given)
            said = line.text == text if asked.are_labels else line.text.startswith(text)
            token = ScoredToken(0, 1, {}) if said else ScoredToken(-math.inf, 2, {})
            scorer.scored[index] = [token] * len(scorer.continuations[index])
        if line.error is not None:
            request.fail(line.error)
        elif asked.are_labels and line.text not in asked.continuations:
            message = f"The scripted reply {line.text[:200]!r} is none of this request's labels."
            request.fail(GenerationError(f"{message} Change the script."))
        else:
            request.finish("stop")

    def _speak(self, request: Request, line: ScriptLine, matcher: GrammarMatcher | None) -> None:
        self.runner.started.add(request)
        try:
            request.start()
            self.totals.add(prompt_tokens=request.prompt_tokens)
            if line.calls and not request.settings.toolset:
                raise GenerationError("The script calls a tool, but this request offers none.")
            ids = self.inputs.prompts.encoder.encode(line.text)
            for token in [*ids, *(() if line.error else self.config.end_ids)]:
                if self._delay:
                    time.sleep(self._delay)
                if matcher is not None:
                    _follow(matcher, token, self.inputs.vocabulary, line)
                if request.commit(token, 0.0, {token: 0.0}):
                    return
                request.announce()
            if line.error is not None:
                raise line.error
            request.finish("stop")
        except Error as error:
            request.fail(error)
        finally:
            self.runner.started.discard(request)


def _follow(matcher: GrammarMatcher, token: int, vocabulary: Vocabulary, line: ScriptLine) -> None:
    """Advance the grammar by a token. It may need smaller ones, as when a word holds a quote."""
    if matcher.allows(token):
        return matcher.commit(token)
    rest = b"" if token in vocabulary.special else vocabulary.bytes(token)
    while starts := {
        piece: i
        for i in np.flatnonzero(matcher.mask()).tolist()
        if (piece := vocabulary.bytes(i)) and rest.startswith(piece)
    }:
        matcher.commit(starts[longest := max(starts, key=len)])
        if not (rest := rest.removeprefix(longest)):
            return None
    raise GenerationError(
        f"No model could give the scripted reply {line.text[:200]!r}: this request's "
        "constraint or tool_choice forbids it. Change the script; its keys must be in "
        "their schema's order."
    )
