"""The runner for decoders with the accelerator. Each call is one step, shared by all requests."""
