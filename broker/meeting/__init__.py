"""Where the workers of one host meet, whoever runs them, and with no daemon in common (see docs/howto/lab.md). Private.

Who has a card is a lock in the kernel (locks.py), which every release takes in the same way. Who waits, and who has
used how much, is a note in a file (notes.py). A lost or false note can cost fairness, but never lets two book one card.
workers/turns/ decides by them whose turn it is.
"""
