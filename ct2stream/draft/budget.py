"""Decides whether one more draft token is worth its place in a step.

The unit of time is what one token adds to a step. A token is worthwhile if it raises the step's
expected output by a larger fraction than its time. So a fuller step needs likelier drafts.
"""

# Every step reads all the weights, which takes about as long as computing this many tokens.
BASE_TIME = 8.0


class Budget:
    def __init__(self, tokens: int) -> None:
        """`tokens` is the size of the step without drafts."""
        self._expected, self._time = float(tokens), BASE_TIME + tokens

    def is_worth(self, chance: float, time: float = 1) -> bool:
        """`chance` is the probability that this token and the draft before it are all accepted."""
        return chance * self._time > time * self._expected

    def take(self, chance: float) -> bool:
        """Add a token to the step if it is worthwhile, and return whether it was."""
        if worth := self.is_worth(chance):
            self._expected += chance
            self._time += 1
        return worth

    def spend(self, time: float) -> None:
        """Count time that was spent on making drafts."""
        self._time += time
