"""What to run when. Pure: events come in, commands go out, and the time is an argument."""
