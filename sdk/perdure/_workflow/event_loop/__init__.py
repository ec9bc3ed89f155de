"""A deterministic asyncio event loop. It knows nothing of steps, and reports what the code does to a listener."""
