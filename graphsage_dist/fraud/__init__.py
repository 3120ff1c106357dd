"""Fraud and mule detection: measure what the graph adds, rank alerts, and explain them. Start at experiment.py.

Terms:
- transaction: an edge of a snapshot. A payment has a timestamp. A link, such as a shared device, has none.
- example (the manual's case): a payment or an account to classify, from data strictly before its decision time.
- root: the account of an example, or the sender or the receiver of its payment.
- study: the directory with the models and results of one experiment.
"""
