"""DePT's configs, translated into an ordinary plan of a train and a test stage (see docs/dept.md). Private."""

from producers.planning.dept.translation import is_dept, plan_dept

__all__ = ["is_dept", "plan_dept"]
