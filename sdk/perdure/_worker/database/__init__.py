"""A worker's work in the application's own database. It is imported only for an app that uses one."""
