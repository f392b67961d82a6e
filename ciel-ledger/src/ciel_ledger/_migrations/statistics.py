"""Fixed statistics for SQLite's query planner.

SQLite gathers none by itself, and then assumes that a tenant has ten rows in each table. So it
would read a tenant's whole history in order, rather than sort the few rows of one run. With
figures that describe a large ledger, every ledger gets the plans that suit one.
"""

from __future__ import annotations

import sqlalchemy as sa

from ciel_ledger._tables import metadata

_ROWS, _ROWS_IF_PARTIAL = 1_000_000, 100_000
# How many values a column has. Any other column is an id or a time, which matches few rows.
_VALUES = {"tenant_id": 10, "status": 20, "kind": 2, "user_id": 1000, "account": 1000}
_FEW = 5


def write_statistics(connection: sa.Connection) -> None:
    sql = connection.exec_driver_sql
    sql("ANALYZE sqlite_master")  # It creates the table of statistics, and later loads it.
    for table in metadata.tables:
        sql("DELETE FROM sqlite_stat1 WHERE tbl = ?", (table,))
        for index in sql("SELECT * FROM pragma_index_list(?)", (table,)).all():
            figures = [_ROWS_IF_PARTIAL if index.partial else _ROWS]
            for column in sql("SELECT name FROM pragma_index_info(?)", (index.name,)).scalars():
                rows = figures[-1]
                figures.append(rows // _VALUES[column] if column in _VALUES else min(rows, _FEW))
            if index.unique:
                figures[-1] = 1
            stat = " ".join(str(max(figure, 1)) for figure in figures)
            sql("INSERT INTO sqlite_stat1 VALUES (?, ?, ?)", (table, index.name, stat))
    sql("ANALYZE sqlite_master")
