"""Threads and clocks: it joins the policy, the rules and the backend, and feeds each queue."""
