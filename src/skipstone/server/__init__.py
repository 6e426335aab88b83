"""The server: Flight SQL for programs, and a web console for people.

Start with `service.py`, which logs users in, and `session.py`, which runs each login's requests.
`flight/` and `console/` are the two front ends over them, and `listeners.py` opens their ports.
`relay/` is a separate process that guards Flight's port against oversized messages.
"""
