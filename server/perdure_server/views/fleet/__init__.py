"""Views across all of an application's runs: workers, queues, policies, schedules and what needs a person."""
