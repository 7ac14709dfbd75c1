"""DePT's configs, translated into an ordinary plan of a train and a test stage (see docs/howto/dept.md). Private."""
