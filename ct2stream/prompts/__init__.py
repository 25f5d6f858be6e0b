"""From whatever a caller gives as a prompt to token ids that fit the context. Pure."""
