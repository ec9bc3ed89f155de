"""The code of `tools/chaos`, which checks Perdure's guarantees on real processes while faults are injected.

`experiment` is the place to start. It runs `callers` against a `deployment`, while the `injector` applies
`faults`. Handlers and callers record what they see in the `ledger`, and `checks` compares the ledger with what
the servers stored.
"""
