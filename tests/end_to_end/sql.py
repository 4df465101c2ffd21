"""Answers each line of SQL with a line. `close` closes the database until the next."""

import sqlite3
import sys

database = None
for line in sys.stdin:
    database = database or sqlite3.connect("app.db", timeout=0, isolation_level=None)
    try:
        if line == "close\n":
            database = database.close()
            print("closed")
        else:
            print(database.execute(line).fetchall())
    except sqlite3.Error as error:
        print(error)
