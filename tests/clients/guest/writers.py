"""Two processes write to one SQLite database in WAL mode, and end without closing it."""

import os
import sqlite3

ROWS = 40


def connect():
    return sqlite3.connect("log.db", timeout=600, isolation_level=None)


def write(name, to_other, from_other):
    database = connect()
    database.execute("PRAGMA wal_autocheckpoint = 16")
    for _ in range(ROWS):
        os.write(to_other, b".")
        assert os.read(from_other, 1), "the other writer failed"
        # Both go for the lock at once. If both got it, they would choose the same number.
        database.execute("BEGIN IMMEDIATE")
        [[count]] = database.execute("SELECT count(*) FROM log")
        database.execute("INSERT INTO log VALUES (?, ?, randomblob(3000))", (count + 1, name))
        database.execute("COMMIT")
    return database


database = connect()
print(*database.execute("PRAGMA journal_mode = WAL").fetchone(), flush=True)
database.execute("CREATE TABLE log (number INTEGER PRIMARY KEY, writer TEXT, filler BLOB)")
database.execute("CREATE INDEX by_writer ON log (writer)")
database.close()

(from_child, to_parent), (from_parent, to_child) = os.pipe(), os.pipe()
if os.fork():
    os.close(to_parent)
    database = write("parent", to_child, from_child)
    assert os.wait()[1] == 0
else:
    os.close(to_child)
    database = write("child", to_parent, from_parent)
# Closing would make a checkpoint. Without it, the host has to recover the WAL.
os._exit(0)
