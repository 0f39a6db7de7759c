"""The folder that a followed child process gets on its PYTHONPATH."""
