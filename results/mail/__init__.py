"""The mail that tells how a run ended, and its delivery (see docs/howto/mail.md). Private."""
