"""All that involves more than one run: keys, limits on runs, entities, and a workflow's requests to other runs.

Every other rule of the core changes one run, under that run's lock. When such a change has consequences elsewhere, it
only sets the run's `follow_up_at`, which is stored with it. The engine then does the run's *follow-up*, usually in the
same transaction. A follow-up consists of steps that each leave everything consistent, so it can stop between any two of
them, as when another server has locked a row, and go on in a later transaction.
"""
