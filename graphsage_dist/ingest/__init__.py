"""Stage, validate and deduplicate a source's rows before they are written to Neo4j.

`staging` reads each file into a *load*, which is the unit that the ledger records and that `unload` removes. `plan`
then finds duplicate rows, by transaction id (`id_duplicates`) or by endpoints, amount and time (`content_duplicates`).
"""
