"""A reader never has a chunk twice or misses one, and ends with the same chunks as a reader that begins at the end."""

import json
from collections import defaultdict

from perdure._shared import limits
from perdure_server.core.model.stream_cursor import Cursor
from perdure_server.core.payloads import Payload
from perdure_server.views.reader import ViewReader
from perdure_server.views.streams import pages
from tests.simulation import workload
from tests.simulation.timeline import require


class Copy:
    """The chunks of a run's stream that stand, as one reader has them."""

    def __init__(self, run_id, tally):
        self.run_id, self.cursor, self.chunks = run_id, "", []
        self._tally = tally

    def add(self, page):
        self.cursor = page.cursor
        for chunk in page.chunks:
            if not chunk.is_reset:
                self.chunks.append(chunk)
                continue
            self._tally["streams reset" if chunk.stage else "streams that went back"] += 1
            self.chunks = [
                each
                for each in self.chunks
                if chunk.stage not in ("", each.stage) or each.offset < int(chunk.value_json)
            ]

    def read_to_end(self, connection):
        """Read the rest of a run that has ended."""
        reader = ViewReader(connection, workload.APP, 0, None)
        while True:
            request = pages.PageRequest(self.run_id, limits.DEFAULT_STREAM, Cursor.of(self.cursor, 0), False)
            self.add(page := pages.read_page(reader, request))
            if page.ended:
                return self

    def values_by_stage(self):
        values = defaultdict(list)
        for chunk in self.chunks:
            values[chunk.stage].append(json.loads(chunk.value_json))
        return values


def check(copies, stored, connection, tally):
    for copy in copies:
        if copy.run_id not in stored.runs:
            continue
        fresh = Copy(copy.run_id, tally).read_to_end(connection)
        require(
            copy.read_to_end(connection).chunks == fresh.chunks,
            "two readers disagree:",
            copy.run_id,
            dict(copy.values_by_stage()),
            dict(fresh.values_by_stage()),
        )
        _check_values(copy.run_id, fresh.values_by_stage(), stored, tally)


def _check_values(run_id, values_by_stage, stored, tally):
    for stage in stored.present_stages(run_id).values():
        values = values_by_stage.pop(stage.name, [])
        output = stage.status == "COMPLETED" and stored.payload(run_id, stage.position, Payload.OUTPUT)
        if stage.is_workflow and output:
            labels = [label for label, *_ in json.loads(output)]
            require(values == labels, "a workflow's chunks are not its trace:", run_id, values, labels)
            tally["streams of workflows"] += 1
        elif not stage.is_workflow:
            require(values == list(range(len(values))), "chunks repeat or skip:", run_id, stage.name, values)
            if output and values and not stored.stages[run_id][0].is_workflow:
                require(len(values) == workload.CHUNKS, "chunks are missing:", run_id, stage.name, values)
                tally["streams of retried stages"] += stage.attempt_count > 1
    require(not values_by_stage, "the chunks of a removed stage stand:", run_id, dict(values_by_stage))
