"""Server reflection, with the JSON field names that Python's generated descriptors leave out.

Without them, grpcurl prints `run_id` where every other JSON form of protobuf has `runId`.
"""

from collections.abc import Sequence
from typing import Any

from google.protobuf.descriptor import Descriptor, FileDescriptor
from google.protobuf.descriptor_pb2 import DescriptorProto, FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha import reflection, reflection_pb2

SERVICE = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]


def servicer(services: Sequence[Any]) -> Any:
    """Return gRPC's reflection servicer, set up to describe these services and itself."""
    services = [*services, SERVICE]
    pool, added = DescriptorPool(), set[str]()
    for service in services:
        _add_file(pool, service.file, added)
    return reflection.aio.ReflectionServicer([service.full_name for service in services], pool)


def _add_file(pool: DescriptorPool, file: FileDescriptor, added: set[str]) -> None:
    if file.name in added:
        return
    added.add(file.name)
    for dependency in file.dependencies:
        _add_file(pool, dependency, added)

    described = FileDescriptorProto.FromString(file.serialized_pb)
    for message in described.message_type:
        _name_fields(message, file.message_types_by_name[message.name])
    pool.Add(described)


def _name_fields(described: DescriptorProto, message: Descriptor) -> None:
    for field in described.field:
        field.json_name = message.fields_by_name[field.name].json_name
    for nested in described.nested_type:
        _name_fields(nested, message.nested_types_by_name[nested.name])
