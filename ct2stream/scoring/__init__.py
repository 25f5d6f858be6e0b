"""The log-probs of given text, for `score` and `classify`. Pure."""
