"""The gRPC services, and the gRPC options of clients and servers. Each option replaces a default that would do harm."""

from perdure._shared import limits
from perdure.v1 import (
    batch_service_pb2,
    blob_service_pb2,
    entity_service_pb2,
    key_service_pb2,
    log_service_pb2,
    outline_service_pb2,
    policy_service_pb2,
    run_service_pb2,
    schedule_service_pb2,
    stream_service_pb2,
    transaction_service_pb2,
    web_service_pb2,
    worker_service_pb2,
)

SERVICES = [
    worker_service_pb2.DESCRIPTOR.services_by_name["WorkerService"],
    run_service_pb2.DESCRIPTOR.services_by_name["RunService"],
    entity_service_pb2.DESCRIPTOR.services_by_name["EntityService"],
    outline_service_pb2.DESCRIPTOR.services_by_name["OutlineService"],
    log_service_pb2.DESCRIPTOR.services_by_name["LogService"],
    stream_service_pb2.DESCRIPTOR.services_by_name["StreamService"],
    blob_service_pb2.DESCRIPTOR.services_by_name["BlobService"],
    schedule_service_pb2.DESCRIPTOR.services_by_name["ScheduleService"],
    policy_service_pb2.DESCRIPTOR.services_by_name["PolicyService"],
    web_service_pb2.DESCRIPTOR.services_by_name["WebService"],
    key_service_pb2.DESCRIPTOR.services_by_name["KeyService"],
    transaction_service_pb2.DESCRIPTOR.services_by_name["TransactionService"],
]

BATCH_SERVICE = batch_service_pb2.DESCRIPTOR.services_by_name["BatchService"]

_KEEPALIVE = [
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
]

CHANNEL_OPTIONS: list[tuple[str, int | str]] = [
    *_KEEPALIVE,
    # With the next three options, a client reconnects to a restarted server within half a second.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.dns_min_time_between_resolutions_ms", 1_000),
    # Each new channel begins at a random one of a name's addresses, which spreads callers over them.
    ("grpc.service_config", '{"loadBalancingConfig": [{"pick_first": {"shuffleAddressList": true}}]}'),
    # Otherwise the https_proxy variable would redirect even the calls to localhost.
    ("grpc.enable_http_proxy", 0),
    # Otherwise a forked child shares its parent's socket.
    ("grpc.use_local_subchannel_pool", 1),
]

SERVER_OPTIONS = [
    *_KEEPALIVE,
    # Otherwise a second server could bind the same port with no error.
    ("grpc.so_reuseport", 0),
    # The extra KiB is for the framing of a request that arrives on a stream.
    ("grpc.max_receive_message_length", limits.REQUEST_BYTES + limits.KIB),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.keepalive_permit_without_calls", 1),
    # A connection's calls beyond this number wait in the client, where they delay no other client.
    ("grpc.max_concurrent_streams", 512),
    # Otherwise calls that have ended count against `max_concurrent_streams` until they are freed, and valid
    # calls are refused.
    ("grpc.http.overload_protection", 0),
    # Otherwise gRPC takes in megabytes of each call before the server has asked for them.
    ("grpc.http2.bdp_probe", 0),
    # This allows no compression. A few compressed kilobytes could otherwise expand to the largest request.
    ("grpc.compression_enabled_algorithms_bitset", 1),
    # Otherwise a burst of more than 1,000 calls has some of them cancelled.
    ("grpc.server.max_pending_requests", 20_000),
    ("grpc.server.max_pending_requests_hard_limit", 30_000),
]
