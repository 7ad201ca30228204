"""A local fake of Anthropic's API and Vertex AI, which the real SDK calls.

It enforces the request rules that Anthropic documents. A response is a tuple of a status, a body and
optionally headers.
"""

import json
import math
import re
import threading
import zlib
from dataclasses import dataclass, field
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from afterword.clock import SYSTEM_CLOCK

DISCONNECT = (None, None)
"""A response that makes the server close the connection without sending anything."""

_UNSUPPORTED_SCHEMA_KEYWORDS = {
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "maxItems", "uniqueItems"),
}
_VERTEX_PATH_PATTERN = r"/v1/projects/[^/]+/locations/[^/]+/publishers/anthropic/models/(.+):rawPredict"
_BATCHES_PATH = "/v1/messages/batches"
_BATCH_PAGE_SIZE = 2


def build_message_response(text, stop_reason="end_turn"):
    """Return a successful response with `text`, preceded by a thinking block as with current models."""
    content = [{"type": "thinking", "thinking": "", "signature": "x"}, {"type": "text", "text": text}]
    usage = {"input_tokens": 500, "output_tokens": 100}
    body = {"id": "msg_1", "type": "message", "role": "assistant", "model": "claude-haiku-5-5"}
    return 200, body | {"content": content, "stop_reason": stop_reason, "usage": usage}


def build_verdict_response(score):
    """Return a successful response whose text is a valid verdict with `score`."""
    return build_message_response(json.dumps({"rationale": "Because.", "score": score}))


def build_error_response(status, kind="api_error", text="failed", code=None):
    """Return an error response with the error type `kind`, the message `text` and the error code `code`."""
    details = {"details": {"error_code": code}} if code else {}
    return status, {"type": "error", "error": {"type": kind, "message": text} | details}


def _score_by_prompt_hash(request):
    """Return a verdict whose score is a hash of the prompt in `request`."""
    return build_verdict_response(1 + zlib.crc32(request["messages"][0]["content"].encode()) % 5)


class TokenBucket:
    """A rate limit that starts full, and records the time of each accepted and rejected call."""

    def __init__(self, rate_per_s, capacity, clock=SYSTEM_CLOCK):
        self.rate_per_s, self.capacity, self._clock = rate_per_s, capacity, clock
        self.accepted_times_s, self.rejected_times_s = [], []
        self._tokens, self._refill_time_s = capacity, clock.monotonic_s()

    def try_acquire(self):
        """Take a token and return 0, or return the whole seconds until one is available."""
        now_s = self._clock.monotonic_s()
        self._tokens = min(self.capacity, self._tokens + (now_s - self._refill_time_s) * self.rate_per_s)
        self._refill_time_s = now_s
        if self._tokens < 1:
            self.rejected_times_s.append(now_s)
            return math.ceil((1 - self._tokens) / self.rate_per_s)
        self._tokens -= 1
        self.accepted_times_s.append(now_s)
        return 0


@dataclass
class Batch:
    """A Message Batch on the server. `results` is None until it has ended."""

    id: str
    requests: list
    created_at: str = field(default_factory=lambda: datetime.now(UTC).isoformat())
    results: list | None = None


class AnthropicServer(ThreadingHTTPServer):
    """Serves the Messages and Message Batches APIs at `url`, on loopback, from a background thread."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.respond = _score_by_prompt_hash
        """Maps a request body, with `system` as text, to a response, and may block. For a request in a batch
        it may also return "expired" or "canceled"."""
        self.requests = []
        self.paths = []
        self.rate_limit = None
        """An optional `TokenBucket` for the Messages API."""
        self.batches = []
        self.keeps_batches_open = False
        """If false, a batch ends when it is first polled."""
        self.on_create = lambda create_batch: create_batch()
        """Wraps the creation of a batch, so that a test can reject it or drop its response."""
        self._cached_prompts = set()
        self._lock = threading.RLock()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        """Stop serving and close the socket."""
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Ignore the error, because tests kill clients during calls."""

    def get_submitted_ids(self):
        """Return the `custom_id` of every request in every batch."""
        return [request["custom_id"] for batch in self.batches for request in batch.requests]

    def handle_post(self, path, body):
        """Return the response to a POST of `body`, which creates a message or a batch."""
        if path == _BATCHES_PATH:
            return self.on_create(lambda: self._create_batch(body["requests"]))
        if vertex_match := re.fullmatch(_VERTEX_PATH_PATTERN, path):
            if "model" in body or not body.pop("anthropic_version", None):
                return _build_bad_request("Vertex AI requires anthropic_version, and the model in the path")
            body["model"] = vertex_match[1]
        elif path != "/v1/messages":
            return build_error_response(404, "not_found_error")
        with self._lock:
            if self.rate_limit and (retry_after_s := self.rate_limit.try_acquire()):
                return *build_error_response(429, "rate_limit_error"), {"retry-after": str(retry_after_s)}
        return self._create_message(body)

    def handle_get(self, path, query):
        """Return the response to a GET of the list of batches, one batch, or its results."""
        if path == _BATCHES_PATH:
            return self._list_batches(query)
        for batch in self.batches:
            if path == f"{_BATCHES_PATH}/{batch.id}":
                with self._lock:
                    if batch.results is None and not self.keeps_batches_open:
                        batch.results = [self._build_result(request) for request in reversed(batch.requests)]
                return 200, self._serialize_batch(batch)
            if path == f"{_BATCHES_PATH}/{batch.id}/results" and batch.results:
                return 200, "".join(json.dumps(result) + "\n" for result in batch.results).encode()
        return build_error_response(404, "not_found_error")

    def _list_batches(self, query):
        """Return the page of batches, newest first, that follows `after_id` in `query`."""
        batches = self.batches[::-1]
        start = [batch.id for batch in batches].index(query["after_id"][0]) + 1 if "after_id" in query else 0
        end = start + _BATCH_PAGE_SIZE
        page = [self._serialize_batch(batch) for batch in batches[start:end]]
        cursors = {"first_id": page[0]["id"], "last_id": page[-1]["id"]} if page else {}
        return 200, {"data": page, "has_more": end < len(batches)} | cursors

    def _create_message(self, request):
        """Record and validate `request`, and return the response of `respond` with cache usage added."""
        blocks = request.get("system", "")
        system = blocks if isinstance(blocks, str) else "".join(block["text"] for block in blocks)
        self.requests.append(recorded_request := request | {"system": system})
        if violation := next(_find_rule_violations(request), None):
            return _build_bad_request(violation)
        response = self.respond(recorded_request)
        if response[0] == 200 and "usage" in response[1] and _count_cache_breakpoints(blocks):
            usage = self._record_cache_usage(request["model"], system) | response[1]["usage"]
            return 200, response[1] | {"usage": usage}
        return response

    def _record_cache_usage(self, model, system):
        """Cache the prompt `system` if it is long enough, and return the usage field for a write or read."""
        if (token_count := len(system) // 4) < (4096 if "haiku-4-5" in model else 512):
            return {}
        with self._lock:
            operation = "read" if (model, system) in self._cached_prompts else "creation"
            self._cached_prompts.add((model, system))
        return {f"cache_{operation}_input_tokens": token_count}

    def _create_batch(self, requests):
        """Validate `requests`, store them as a new batch, and return the response."""
        custom_ids = [request["custom_id"] for request in requests]
        if not 0 < len(custom_ids) == len(set(custom_ids)) <= 100_000:
            return _build_bad_request("a batch must have 1 to 100,000 requests, each with a unique custom_id")
        if not all(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", custom_id) for custom_id in custom_ids):
            return _build_bad_request("custom_id does not match its pattern")
        with self._lock:
            self.batches.append(batch := Batch(f"msgbatch_{len(self.batches)}", requests))
        return 200, self._serialize_batch(batch)

    def _build_result(self, request):
        """Process one `request` of a batch, and return its line of the results file."""
        response = self._create_message(request["params"])
        if isinstance(response, str):
            result = {"type": response}
        elif response[0] == 200:
            result = {"type": "succeeded", "message": response[1]}
        else:
            result = {"type": "errored", "error": response[1]}
        return {"custom_id": request["custom_id"], "result": result}

    def _serialize_batch(self, batch):
        """Return `batch` as the API's `message_batch` object."""
        if batch.results:
            states = [line["result"]["type"] for line in batch.results]
        else:
            states = ["processing"] * len(batch.requests)
        all_states = ("processing", "succeeded", "errored", "canceled", "expired")
        return {
            "id": batch.id,
            "type": "message_batch",
            "created_at": batch.created_at,
            "processing_status": "ended" if batch.results else "in_progress",
            "request_counts": {state: states.count(state) for state in all_states},
            "results_url": f"{self.url}{_BATCHES_PATH}/{batch.id}/results" if batch.results else None,
        }


def _build_bad_request(reason):
    """Return a 400 response with the message `reason`."""
    return build_error_response(400, "invalid_request_error", reason)


def _iterate_objects(value):
    """Yield every JSON object in `value`, at any depth."""
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _iterate_objects(child)


def _count_cache_breakpoints(value):
    """Return the number of objects in `value` that have `cache_control`."""
    return sum("cache_control" in json_object for json_object in _iterate_objects(value))


def _find_rule_violations(request):
    """Yield a message for each documented rule that `request` violates."""
    output_config = request.get("output_config", {})
    for name in {"temperature", "top_p", "top_k"} & request.keys():
        yield f"{name} is not supported"
    if request["messages"][-1]["role"] == "assistant":
        yield "prefill is not supported"
    if "budget_tokens" in request.get("thinking", {}) and "haiku-5-5" in request["model"]:
        yield "budget_tokens is not supported"
    if "effort" in output_config and ("haiku-4-5" in request["model"] or not output_config["effort"]):
        yield "this effort is not supported"
    if _count_cache_breakpoints(request) > 4:
        yield "at most 4 blocks may have cache_control"
    for schema in _iterate_objects(output_config.get("format", {}).get("schema")):
        if _UNSUPPORTED_SCHEMA_KEYWORDS & schema.keys() or schema.get("minItems", 0) > 1:
            yield "a schema may have no bounds"
        if schema.get("type") == "object" and schema.get("additionalProperties") is not False:
            yield "additionalProperties must be false"


class _RequestHandler(BaseHTTPRequestHandler):
    """Authenticates HTTP requests and dispatches them to the `AnthropicServer`."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self._dispatch_request(lambda url: self.server.handle_post(unquote(url.path), body))

    def do_GET(self):
        self._dispatch_request(lambda url: self.server.handle_get(url.path, parse_qs(url.query)))

    def _dispatch_request(self, handler):
        """Send the response of `handler(url)`, or a 401 unless the API key is `dummy`."""
        self.server.paths.append(self.path)
        if self.headers["authorization"] == "Bearer dummy":
            status, body, *headers = handler(urlsplit(self.path))
        else:
            status, body, *headers = build_error_response(401, "authentication_error")
        if status is None:
            self.close_connection = True
            return
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"content-type": "application/json", **dict(*headers)}.items():
            self.send_header(name, value)
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_args):
        pass
