"""An in-process Pub/Sub server with the behaviours of the real service that Google's emulator lacks.

It delivers in random order, enforces the documented limits, lets an idle pull reach its deadline, and
injects faults.
"""

import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from random import Random

import grpc
from google.iam.v1 import iam_policy_pb2
from google.protobuf.empty_pb2 import Empty
from google.pubsub_v1 import types
from grpc import StatusCode


class _RequestError(Exception):
    """Fails the current request with the status `code`."""

    def __init__(self, code):
        self.code = code


class _Subscription:
    """The configuration and the unacked messages of one subscription."""

    def __init__(self, config):
        self.config = config
        self.available_messages = []
        self.leases = {}
        """The monotonic expiry time and the message, by ack id."""

    def expire_leases(self):
        """Make the messages whose ack deadline has passed available for redelivery."""
        now_s = time.monotonic()
        for ack_id in [ack_id for ack_id, (expiry_s, _) in self.leases.items() if expiry_s <= now_s]:
            _, message = self.leases.pop(ack_id)
            self.available_messages.append(message)


class FakePubSub:
    """Serves the Pub/Sub gRPC API at the loopback address `host`. `seed` determines the delivery order."""

    def __init__(self, seed=0):
        self.faults = {}
        """A status code to return, or seconds of latency, by (method, resource id or "*")."""
        self.call_counts = Counter()
        """By (method, resource id)."""
        self.denied_resource_ids = set()
        """The resources on which `TestIamPermissions` grants nothing."""
        self.max_messages_per_pull = 1000
        self._topics = {}
        self._retained_messages = defaultdict(list)
        self._subscriptions = {}
        self._ids = count(1)
        self._random = Random(seed)
        self._condition = threading.Condition()
        self._server = grpc.server(ThreadPoolExecutor(96), options=[("grpc.max_receive_message_length", -1)])
        self._register_service(
            "google.iam.v1.IAMPolicy",
            TestIamPermissions=(iam_policy_pb2.TestIamPermissionsRequest, self._test_iam_permissions),
        )
        self._register_service(
            "google.pubsub.v1.Publisher",
            CreateTopic=(types.Topic.pb(), self._create_topic),
            GetTopic=(types.GetTopicRequest.pb(), self._get_topic),
            ListTopicSubscriptions=(types.ListTopicSubscriptionsRequest.pb(), self._list_topic_subscriptions),
            Publish=(types.PublishRequest.pb(), self._publish),
        )
        self._register_service(
            "google.pubsub.v1.Subscriber",
            CreateSubscription=(types.Subscription.pb(), self._create_subscription),
            GetSubscription=(types.GetSubscriptionRequest.pb(), self._get_subscription),
            DeleteSubscription=(types.DeleteSubscriptionRequest.pb(), self._delete_subscription),
            Seek=(types.SeekRequest.pb(), self._seek),
            Pull=(types.PullRequest.pb(), self._pull),
            Acknowledge=(types.AcknowledgeRequest.pb(), self._acknowledge),
            ModifyAckDeadline=(types.ModifyAckDeadlineRequest.pb(), self._modify_ack_deadline),
        )
        self.host = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def close(self):
        """Stop the server, cancelling the requests in flight."""
        self._server.stop(0).wait()

    def count_unacked(self, subscription_name):
        """Return the number of available or leased messages of `subscription_name`."""
        with self._condition:
            subscription = self._subscriptions[subscription_name]
            return len(subscription.available_messages) + len(subscription.leases)

    def count_leased(self, subscription_name):
        """Return the number of delivered and unacked messages of `subscription_name`."""
        return len(self._subscriptions[subscription_name].leases)

    def mark_topic_deleted(self, subscription_name):
        """Make `subscription_name` report that its topic was deleted."""
        self._subscriptions[subscription_name].config.topic = "_deleted-topic_"

    def _register_service(self, service, **methods):
        """Serve `methods`, which maps each method name of `service` to its request type and handler."""
        handlers = {
            method: grpc.unary_unary_rpc_method_handler(
                partial(self._handle_request, method, handler),
                request_type.FromString,
                lambda response: response.SerializeToString(),
            )
            for method, (request_type, handler) in methods.items()
        }
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])

    def _handle_request(self, method, handler, request, context):
        """Apply any injected fault, validate the routing header and the resource, and call `handler`."""
        resource_field, resource = request.ListFields()[0]
        resource_id = _get_resource_id(resource)
        self.call_counts[method, resource_id] += 1
        fault = self.faults.get((method, resource_id), self.faults.get((method, "*"), 0))
        try:
            _require(not isinstance(fault, StatusCode), fault)
            time.sleep(fault)
            routing_header = dict(context.invocation_metadata()).get("x-goog-request-params")
            _require(routing_header == f"{resource_field.name}={resource}")
            with self._condition:
                exists = resource in self._topics or resource in self._subscriptions
                if method.startswith("Create"):
                    _require(not exists, StatusCode.ALREADY_EXISTS)
                else:
                    _require(exists, StatusCode.NOT_FOUND)
                return handler(request, context) or Empty()
        except _RequestError as error:
            context.abort(error.code, "rejected")

    def _create_topic(self, request, _context):
        self._topics[request.name] = request
        return request

    def _get_topic(self, request, _context):
        return self._topics[request.topic]

    def _list_topic_subscriptions(self, request, _context):
        names = [
            name
            for name, subscription in self._subscriptions.items()
            if subscription.config.topic == request.topic
        ]
        return types.ListTopicSubscriptionsResponse.pb()(subscriptions=names)

    def _test_iam_permissions(self, request, _context):
        """Grant every requested permission, unless the resource is in `denied_resource_ids`."""
        is_denied = _get_resource_id(request.resource) in self.denied_resource_ids
        return iam_policy_pb2.TestIamPermissionsResponse(permissions=[] if is_denied else request.permissions)

    def _create_subscription(self, request, _context):
        _require(request.topic in self._topics, StatusCode.NOT_FOUND)
        request.ack_deadline_seconds = request.ack_deadline_seconds or 10
        self._subscriptions[request.name] = _Subscription(request)
        return request

    def _get_subscription(self, request, _context):
        return self._subscriptions[request.subscription].config

    def _delete_subscription(self, request, _context):
        del self._subscriptions[request.subscription]

    def _seek(self, request, _context):
        """Replace the available messages with the topic's messages published at or after `request.time`."""
        subscription, start_ms = self._subscriptions[request.subscription], request.time.ToMilliseconds()
        subscription.available_messages = [
            message
            for message in self._retained_messages[subscription.config.topic]
            if message.publish_time.ToMilliseconds() >= start_ms
        ]

    def _publish(self, request, _context):
        """Enforce the publish limits, retain the messages, and add them to the topic's subscriptions."""
        _require(0 < len(request.messages) <= 1000 and request.ByteSize() <= 10_000_000)
        for message in request.messages:
            _require(message.data or message.attributes)
            _require(all(len(value.encode()) <= 1024 for value in message.attributes.values()))
            message.message_id = str(next(self._ids))
            message.publish_time.GetCurrentTime()
        self._retained_messages[request.topic] += request.messages
        for subscription in self._subscriptions.values():
            if subscription.config.topic == request.topic:
                subscription.available_messages += request.messages
        self._condition.notify_all()
        return types.PublishResponse.pb()(message_ids=[message.message_id for message in request.messages])

    def _pull(self, request, context):
        """Lease randomly chosen messages. Unless `return_immediately`, wait for one until the deadline."""
        subscription, response = self._subscriptions[request.subscription], types.PullResponse.pb()()
        available = subscription.available_messages
        subscription.expire_leases()
        while not available and not request.return_immediately and context.is_active():
            self._condition.wait(0.2)
            subscription.expire_leases()
            fault = self.faults.get(("Pull", _get_resource_id(request.subscription)))
            _require(not isinstance(fault, StatusCode), fault)
        expiry_s = time.monotonic() + subscription.config.ack_deadline_seconds
        message_count = min(len(available), request.max_messages, self.max_messages_per_pull)
        for _ in range(message_count if context.is_active() else 0):
            index = self._random.randrange(len(available))
            available[index], available[-1] = available[-1], available[index]
            ack_id, message = f"{next(self._ids):0180}", available.pop()
            subscription.leases[ack_id] = expiry_s, message
            response.received_messages.add(ack_id=ack_id, message=message)
        return response

    def _acknowledge(self, request, _context):
        """Enforce the request size limit, and delete the leased messages. Unknown ack ids are ignored."""
        _require(request.ack_ids and request.ByteSize() <= 512_000)
        for ack_id in request.ack_ids:
            self._subscriptions[request.subscription].leases.pop(ack_id, None)

    def _modify_ack_deadline(self, request, _context):
        """Enforce the size and deadline limits, and reset the expiry of the leases that still exist."""
        _require(request.ack_ids and request.ByteSize() <= 512_000 and request.ack_deadline_seconds <= 600)
        leases = self._subscriptions[request.subscription].leases
        for ack_id in leases.keys() & set(request.ack_ids):
            _, message = leases[ack_id]
            leases[ack_id] = time.monotonic() + request.ack_deadline_seconds, message


def _get_resource_id(resource):
    """Return the last segment of the full name `resource`."""
    return resource.rpartition("/")[2]


def _require(condition, code=StatusCode.INVALID_ARGUMENT):
    """Fail the current request with `code` unless `condition` is true."""
    if not condition:
        raise _RequestError(code)
