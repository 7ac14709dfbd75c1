"""The mail that tells how a run ended, and its delivery (see docs/mail.md). Private."""
