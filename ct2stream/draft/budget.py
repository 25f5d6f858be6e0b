"""Whether one more draft token pays for its place in a step.

Time is counted in what one token adds to a step. A token pays if it raises the step's expected
tokens by a larger share than it raises its time. So the fuller a step, the surer a draft must be.
"""

# Reading the weights, which a step does however few its tokens, takes about as long as this many.
BASE_TIME = 8.0


class Budget:
    def __init__(self, tokens: int) -> None:
        """`tokens` are those that the step has without drafts."""
        self._expected, self._time = float(tokens), BASE_TIME + tokens

    def is_worth(self, chance: float, time: float = 1) -> bool:
        """`chance` is that of the token and of all before it in its draft being accepted."""
        return chance * self._time > time * self._expected

    def take(self, chance: float) -> bool:
        """Give a token its place, if it is worth it."""
        if worth := self.is_worth(chance):
            self._expected += chance
            self._time += 1
        return worth

    def spend(self, time: float) -> None:
        """On making drafts."""
        self._time += time
