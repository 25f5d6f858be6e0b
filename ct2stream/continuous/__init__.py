"""The runner for decoders with the accelerator: each call is one step, for every request."""
