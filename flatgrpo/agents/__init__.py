"""Train an agent as it is written. It runs in a process of its own, and calls the model over HTTP.

agent.py               plays an episode: starts the process, and reads its result as rewards
process.py             what runs in that process
endpoint.py            the HTTP server: keys, limits, keep-alives and retries
protocol.py            the one form of a request and a reply, into which the three APIs are translated
session.py             an episode's requests: from messages to exact tokens, and back
"""
