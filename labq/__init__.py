"""What a job's own code may use. All of it is optional, and harmless outside a job (see docs/jobs.md)."""

from labq.injob import Context, context, log, should_stop

__all__ = ["Context", "context", "log", "should_stop"]
__version__ = "0.1.0"
