"""Which languages a model knows, and how BCP 47 codes map to its own tokens or prefixes."""

import re
from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

from ct2stream.core.engine import Engine

_CODE = re.compile(r"([a-z]{2,3})(?:[-_]([a-z]{4}))?(?:[-_]([a-z]{2}|\d{3}))?", re.IGNORECASE)
# T5 and Flan-T5 list only these targets. Asked for another, they write one of these, or English.
_T5_TARGETS = {"de": "German", "fr": "French", "ro": "Romanian"}


class _Tag(NamedTuple):
    language: str  # the usual code, such as "zh" for Mandarin
    exact: str  # the code that was given, such as "cmn"
    macrolanguage: str | None  # such as Pashto, for Southern Pashto
    script: str | None  # None unless the code names one, or its region has an unusual one
    usual_script: str | None  # None for a group of languages
    region: str | None


@lru_cache(4096)
def _tag(code: str) -> _Tag | None:
    from langcodes import Language, data_dicts  # It is slow to import.

    def script_of(name: str) -> str | None:
        return Language.get(data_dicts.LIKELY_SUBTAGS.get(name, "und")).script

    found = _CODE.fullmatch(code)
    if not found or not (exact := Language.get(found[1])).is_valid():
        return None
    # Models use "no" for the usual written Norwegian.
    language = str(exact.prefer_macrolanguage().language)
    language = "nb" if language == "no" else language
    macrolanguage = data_dicts.MACROLANGUAGES.get(language) if len(language) > 2 else None
    region, usual = found[3].upper() if found[3] else exact.territory, script_of(language)
    script = found[2].title() if found[2] else exact.script or script_of(f"{language}-{region}")
    return _Tag(language, str(exact.language), macrolanguage, script, usual, region)


class Side(NamedTuple):
    """The languages that a model has on one side: as its source, or as its target."""

    option: str
    codes: Collection[str]  # the model's own
    is_open: bool = False  # True if the model also reads languages that it does not list.

    def find(self, code: str) -> str | None:
        """The model's nearest code for the same language. A target must be in the same script."""
        if code in self.codes or not (wanted := _tag(code)):
            return code if code in self.codes else None
        script, ranks = wanted.script or wanted.usual_script, {}
        for own in self.codes:
            if (tag := _tag(own)) and wanted.language in (tag.language, tag.macrolanguage):
                is_written_so = (tag.script or tag.usual_script) == script
                if is_written_so or not wanted.script or self.option == "source_lang":
                    ranks[own] = (
                        tag.language == wanted.language,
                        is_written_so,
                        tag.region == wanted.region,
                        not tag.region,
                        bool(tag.script),
                        tag.exact == wanted.exact,
                    )
        return max(ranks, key=ranks.__getitem__, default=code if self.is_open else None)

    def listed(self) -> list[str]:
        """For each of the model's codes, the shortest BCP 47 code that `find` maps to it."""

        def shortest(own: str) -> str:
            if not (tag := _tag(own)):
                return own
            parts = (tag.macrolanguage,), (tag.language,), (tag.language, tag.script)
            names = ("-".join(filter(None, part)) for part in (*parts, (tag.language, tag.region)))
            return next((name for name in names if self.find(name) == own), own)

        return sorted(map(shortest, self.codes))

    def choose(self, code: str, hint: str) -> str:
        if not self.codes:
            raise ValueError(
                f"This model does not say what languages it knows. Omit {self.option}."
            )
        if own := self.find(code):
            return own
        raise ValueError(
            f"{self.option} {code!r} is not one of this model's languages. Give one of: "
            f"{', '.join(self.listed())}.{hint}"
        )


class Languages:
    """T5 and MADLAD take a text prefix. Other models have language tokens, or only one pair."""

    def __init__(self, engine: Engine) -> None:
        inputs = engine.inputs
        self._prompts, self._forced = inputs.prompts, engine.config.forced_start
        prefixes = self._prompts.target_prefixes
        self._is_t5 = "<extra_id_0>" in inputs.vocabulary.added.values() and not (
            prefixes or self._prompts.language_ids
        )

        def codes(option: str) -> Collection[str]:
            only = getattr(inputs.tokenizer, option, None)
            return self._prompts.language_codes(option) or ([only] if only else [])

        sources, targets = codes("source_lang"), prefixes or codes("target_lang")
        if self._is_t5:
            sources, targets = ["en"], _T5_TARGETS
        # Marian may name a group, such as "mul" or "ROMANCE".
        is_open = not any(tag and tag.usual_script for tag in map(_tag, sources))
        self._source = Side("source_lang", sources or targets, is_open)
        self._target = Side("target_lang", targets)

    def pairs(self) -> dict[str, list[str]]:
        sources, targets = self._source.listed(), self._target.listed()
        return {one: [other for other in targets if other != one] for one in sources}

    def resolve(
        self, source: str | None, target: str | None, prefix: str | None
    ) -> tuple[str, dict[str, str]]:
        """The text to put before each sentence, and the options for its request."""
        prompts, by_prefix = self._prompts, self._is_t5 or bool(self._prompts.target_prefixes)
        if by_prefix and prefix is not None:
            if source or target:
                raise ValueError(
                    "Give either prefix, or source_lang and target_lang, but not both."
                )
            return prefix, {}
        hint = " Or give a prefix that names the task, or prefix='' for none." if by_prefix else ""
        chosen = {
            side.option: side.choose(code, hint)
            for side, code in ((self._source, source), (self._target, target))
            if code is not None
        }
        start = prompts.encoder.encode((prefix or "")[:99])  # It may hold Marian's target token.
        if target is None and len(self._target.codes) == 1:
            (chosen["target_lang"],) = self._target.codes
        elif target is None and (by_prefix or prompts.lacks_target(start, self._forced)):
            known = ", ".join(self._target.listed())
            raise ValueError(f"This model needs target_lang. Give one of: {known}.{hint}")
        if self._is_t5:
            return f"translate English to {_T5_TARGETS[chosen['target_lang']]}: ", {}
        if prompts.target_prefixes:
            return f"<2{chosen['target_lang']}> ", {}
        return prefix or "", {k: code for k, code in chosen.items() if prompts.language_codes(k)}
