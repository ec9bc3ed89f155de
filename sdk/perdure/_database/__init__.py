"""The application's own database: transaction handlers, the outbox, and the tables that they keep there.

`import perdure` must not load SQLAlchemy. So `handler`, `outbox`, `outbox_requests` and `schema` import it, and the
modules that need it, only inside functions. What a worker does with these tables is in `_worker/database`.
"""
