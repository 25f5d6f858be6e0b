"""Rules without an engine: their draws and their corrections, against plain references."""

import numpy as np
import pytest

from ct2stream.options import Sampling
from ct2stream.sampling.distribution import distribution
from ct2stream.sampling.logits_processor import LogitsProcessor
from ct2stream.sampling.settings import Settings

LOGITS = np.array([2.0, 1.8, 1.1, 0.9, 0.2, -0.3, -1.0, -2.5], np.float32)
LOGITS.flags.writeable = False
DRAWS = 3000


class Allowed:
    """A matcher that always allows the same tokens."""

    def __init__(self, *tokens):
        self.finished, self.commit = False, lambda _: None
        self.allows = tokens.__contains__
        self.mask = lambda: np.isin(np.arange(len(LOGITS)), tokens)


def processor(sampling, matcher=None, **options):
    return LogitsProcessor(Settings(sampling, **options), matcher)


def probabilities(scores, sampling, min_p=0):
    """One token at a time, from the likeliest down."""
    weights = np.exp(np.float64(scores) / sampling.temperature)
    ranked = [i for i in np.argsort(-weights) if weights[i] >= min_p * weights.max()]
    ranked = ranked[: sampling.top_k or None]
    kept = np.zeros_like(weights)
    for i in ranked:
        if kept.sum() < sampling.top_p * weights[ranked].sum():
            kept[i] = weights[i]
    return kept / kept.sum()


@pytest.mark.parametrize(
    "sampling", [Sampling(0.7, 1, 0), Sampling(1.5, 1, 3), Sampling(1, 0.7, 0), Sampling(2, 0.8, 5)]
)
@pytest.mark.parametrize(
    "options",
    [
        {"matcher": Allowed(1, 2, 4, 5, 7)},
        {"matcher": Allowed(6, 7)},
        {"min_p": 0.45},
        {"logit_bias": {0: -1.5, 6: 3}, "matcher": Allowed(0, 1, 3, 6), "min_p": 0.1},
    ],
    ids=["mask", "tail", "min_p", "all"],
)
def test_draws_are_exact_and_corrected_as_seldom_as_can_be(sampling, options):
    scores = LOGITS + [options.get("logit_bias", {}).get(i, 0) for i in range(len(LOGITS))]
    if "matcher" in options:
        scores[~options["matcher"].mask()] = -np.inf
    wanted = probabilities(scores, sampling, options.get("min_p", 0))
    engine = probabilities(LOGITS, sampling)
    rules = processor(sampling, seed=1, **options)
    drawn = np.random.default_rng(0).choice(len(LOGITS), DRAWS, p=engine)
    chosen = np.array([rules.correct(int(token), LOGITS).token for token in drawn])

    for tokens in (chosen, [rules.draw(LOGITS).token for _ in range(DRAWS)]):
        shares = np.bincount(tokens, minlength=len(LOGITS)) / DRAWS
        assert not shares[wanted == 0].any()
        assert shares == pytest.approx(wanted, abs=0.035)
    assert (chosen != drawn).mean() == pytest.approx(abs(wanted - engine).sum() / 2, abs=0.035)


@pytest.mark.parametrize("top_k", [1, 2, 50, 400, 4999])
def test_the_top_k_of_a_large_vocabulary(top_k):
    scores, sampling = np.random.default_rng(0).normal(size=5000), Sampling(1.5, 0.9, top_k)
    found = distribution(scores.astype(np.float32), sampling).probabilities(len(scores))
    np.testing.assert_allclose(found, probabilities(scores, sampling), 1e-4)


def test_options_that_change_nothing_need_no_logits():
    rules = processor(Sampling(), min_p=0.5, logit_bias={3: 0}, logprobs=True)
    assert not rules.needs_logits and not rules.suppressed


def test_the_engine_bans_tokens_by_itself_unless_logprobs_would_change():
    rules = processor(Sampling(), logit_bias={5: -100, 0: -100})
    assert not rules.needs_logits
    assert rules.suppressed == (0, 5) and rules.draw(LOGITS).token == 1
    rules = processor(Sampling(), logit_bias={0: -100}, logprobs=True)
    assert not rules.suppressed
    choice = rules.correct(0, LOGITS)
    assert choice == (
        1,
        pytest.approx(LOGITS[1] - np.log(np.exp(LOGITS).sum())),
        None,
        False,
        False,
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("lowest", [np.finfo(np.float32).min, -np.inf])
@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.01, 0.9, 4, 5.0)])
def test_a_grammar_outranks_the_engines_bans(sampling, lowest):
    logits = LOGITS.copy()
    logits[[3, 4]] = lowest
    rules = processor(sampling, matcher=Allowed(3, 4), top_logprobs=20)
    choices = [rules.correct(0, logits) for _ in range(20)]
    assert {choice.token for choice in choices} <= {3, 4}
    assert np.isfinite(list(choices[0].top.values())).all()
