"""Rules on tokens: constraints, bias and penalties, applied to an engine that has no hook."""
