"""The command line with an injected fault: each message is acked when it is polled, before the commit."""

from msgspec.structs import replace

from afterword.cli.app import main
from afterword.transports.pubsub.subscriber import PubSubSubscriber


def wrap_with_early_ack(poll):
    """Return a replacement for a subscriber's method `poll` that acks the messages before it returns them."""

    def poll_and_ack(subscriber):
        result = poll(subscriber)
        result.acknowledge()
        return replace(result, acknowledge=lambda: None)

    return poll_and_ack


if __name__ == "__main__":
    PubSubSubscriber.poll = wrap_with_early_ack(PubSubSubscriber.poll)
    main()
