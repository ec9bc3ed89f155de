"""The order in which an attempt's chunks, progress and result leave the worker."""

from perdure._context.outbox import Outbox
from perdure.v1 import worker_service_pb2 as wire

CHUNK = '"' + "x" * 100_000 + '"'


def test_a_handler_that_stays_ahead_of_the_server_still_saves_progress_in_its_place_among_the_chunks():
    outbox, emitted, saved = Outbox("token", lambda: None), 0, []

    def send():
        message = outbox.take()
        if message.notes.progress_json:
            assert int(message.notes.progress_json) == message.notes.chunks_before + len(message.notes.chunks)
            saved.append(int(message.notes.progress_json))
        return message

    taken = 0
    for _ in range(60):
        while emitted < taken + 35:
            outbox.emit("output", CHUNK, len(CHUNK), lambda: None)
            outbox.save_progress(str(emitted := emitted + 1))
        taken += len(send().notes.chunks)
    assert len(saved) >= 3

    outbox.close(wire.Result())
    while not isinstance(send(), wire.Result):
        pass
    assert saved == sorted(set(saved))
    assert saved[-1] == emitted
