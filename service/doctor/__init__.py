"""`dedup doctor`: follows a request's path through a running server, and says what to do where it breaks.

    client.py     talks to the server as its admin, and keeps the key out of all output
    facts.py      finds out what kind of server it is, and what it knows of itself
    steps.py      judges each step from those facts
    trial.py      the last step: a real request, which must hit a published opening from a cold private cache
    results.py    a step's result
    runner.py     runs the steps in order

It never imports torch.
"""
