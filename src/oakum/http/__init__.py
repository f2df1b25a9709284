"""A service over HTTP, as an ASGI app. It needs the ``http`` extra.

app         the routes
access      tokens, and keeping web pages out
exchange    one request and its response, in ASGI's terms
bodies      /call: a body to arguments, and a result to a body
inference   /v2: the Open Inference Protocol
openapi     /openapi.json and /docs
errors      the status for each error
"""

try:
    from oakum.http.app import App
    from oakum.http.errors import handle_error
except ModuleNotFoundError as error:
    advice = f"HTTP needs {error.name}. Install it with: pip install 'oakum[http]'"
    raise ModuleNotFoundError(advice, name=error.name) from None

__all__ = ["App", "handle_error"]
