"""Serves ListVersions: counts the open runs of each version of each workflow."""

from collections import Counter

import sqlalchemy as sa

from perdure._shared import run_requests
from perdure._shared.enums import RunStatus
from perdure.v1 import run_service_pb2 as wire
from perdure_server.store import tables
from perdure_server.views.reader import ViewReader
from perdure_server.views.replies import page_by_index

_MOST_ON_A_PAGE = 200
_run, _stage = tables.runs.c, tables.stages.c
_OPEN_RUNS = sa.select(_run.id).where(
    _run.app == sa.bindparam("app"),
    _run.status.in_([each.value for each in RunStatus if not each.is_terminal]),
)
_COUNTS = (
    sa.select(_stage.handler, _stage.workflow_version, sa.func.count(_stage.run_id.distinct()))
    .where(_stage.run_id.in_(_OPEN_RUNS), _stage.workflow_version.is_not(None))
    .group_by(_stage.handler, _stage.workflow_version)
)


def list_versions(reader: ViewReader, request: wire.ListVersionsRequest) -> wire.ListVersionsResponse:
    views, next_token = page_by_index(_versions(reader), lambda view: view, request.page_token)
    return wire.ListVersionsResponse(versions=views, next_page_token=next_token)


def of_versioned_workflows(reader: ViewReader, _request: None) -> list[wire.VersionView]:
    """Return the versions of the workflows that a worker has in a version above 1. Usually that takes no query."""
    names = {
        name
        for each in reader.workers
        for name, versions in each.abilities.versions.items()
        if max(versions) > 1
    }
    return [each for each in _versions(reader) if each.workflow in names][:_MOST_ON_A_PAGE] if names else []


def _versions(reader: ViewReader) -> list[wire.VersionView]:
    rows = reader.connection.execute(_COUNTS, {"app": reader.app})
    open_runs = Counter({(name, version): count for name, version, count in rows})
    offered = [each for worker in reader.abilities for each in worker.versions.items()]
    workers = Counter((name, version) for name, versions in offered for version in versions)
    highest = {(name, max(versions)) for name, versions in offered}
    return [
        wire.VersionView(
            workflow=name,
            version=version,
            open_runs=open_runs[name, version],
            workers=workers[name, version],
            can_be_deleted=not open_runs[name, version] and (name, version) not in highest,
        )
        for name, version in sorted({*open_runs, *workers})
        if not name.startswith(run_requests.entity_handler(""))
    ]
